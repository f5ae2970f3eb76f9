"""Any scorer again while the model writes, after kvpress's DecodingPress."""

from kvdemo.parts import Recipe, Rescoring, option, register
from kvdemo.strategies.common.wrapper import Wrapper


@register
class Decoding(Wrapper):
    name = "decoding"
    title = "Decoding"
    idea = "Score again while writing"
    paper = "https://github.com/NVIDIA/kvpress"
    summary = "Prunes by another strategy's scores, and scores again every so often, so that its budget holds."

    interval: int = option(32, "Entries over the budget at which it scores again", low=1, high=4096)

    def recipe(self) -> Recipe:
        scorer, _ = self.inner()
        return Recipe(scorer, policy=Rescoring(scorer=scorer, interval=self.interval, queries=max(1, scorer.newest)))
