"""Strategies that build on another one's scores."""

from typing import Any

from kvdemo.parts import Allocator, Evicting, RequestError, Scorer, available, option, recipe, record
from kvdemo.strategies.snapkv import SnapKV


@record(kw_only=True)
class Wrapper(SnapKV):
    """SnapKV's options apply if the scores are its own."""

    lends_scores = False

    scorer: str = option("snapkv", "The strategy whose scores it takes")

    @classmethod
    def choices(cls) -> dict[str, list[Any]]:
        lenders = [name for name, other in available().items() if issubclass(other, Evicting) and other.lends_scores]
        return super().choices() | {"scorer": [name for name in lenders if name != cls.name]}

    def inner(self) -> tuple[Scorer, Allocator]:
        lender, lenders = recipe(self.scorer), self.choices()["scorer"]
        name = next((name for name in lenders if available()[name].is_named(self.scorer)), None)
        if not name:
            raise RequestError(f"scorer must name a strategy with scores of its own: {', '.join(lenders)}.")
        if issubclass(available()[name], SnapKV):
            lender = recipe(name, window=self.window, kernel=self.kernel)
        assert lender.scorer
        return lender.scorer, lender.allocator
