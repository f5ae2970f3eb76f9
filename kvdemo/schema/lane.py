"""A lane: one strategy at one ratio or budget."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.schema import strategy as strategies
from kvdemo.schema.plugins import pending_plugins
from kvdemo.validation import Ratio, Record, build, option, record

DEFAULT_RATIO = 0.5


@record()
class Lane(Record):
    strategy: str
    ratio: Ratio | None = None
    budget: int | None = option(None, low=1)
    options: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False  # ratio changes leave this lane alone

    def __post_init__(self) -> None:
        if self.ratio is not None and self.budget is not None:
            raise RequestError("A lane takes either a ratio or a budget, not both.")
        if isinstance(path := self.options.get("profile"), os.PathLike):
            object.__setattr__(self, "options", {**self.options, "profile": os.fspath(path)})
        if settings := self.settings:
            object.__setattr__(self, "strategy", settings.name)
        if self.follows_ratio and self.ratio is None and self.budget is None:
            object.__setattr__(self, "ratio", DEFAULT_RATIO)

    @property
    def settings(self) -> strategies.Strategy | None:
        """The strategy with its options checked. None if a plug-in that is not loaded yet may bring it."""
        if pending_plugins() and not strategies.find(self.strategy):
            return None
        return strategies.create(self.strategy, self.options)

    @property
    def title(self) -> str:
        return settings.title if (settings := self.settings) else self.strategy

    @property
    def follows_ratio(self) -> bool:
        """Whether its ratio or budget decides what stays, as it does for every plug-in."""
        return settings.follows_ratio if (settings := self.settings) else True

    @property
    def movable(self) -> bool:
        """Whether the slider and `ratio_changes` set its ratio."""
        return self.follows_ratio and self.ratio is not None and not self.pinned

    @property
    def bits(self) -> int | None:
        return settings.storage_bits if (settings := self.settings) else self.options.get("bits")


class ForeignLane(Lane):
    """A report's lane whose plug-in is absent or has changed. It can be shown and judged all the same."""

    @property
    def settings(self) -> None:
        return None


def read_lane(data: Any, index: int, saved: bool = False) -> Lane:
    """The request's lane number `index`. One that is `saved` in a report opens without its plug-in."""
    if isinstance(data, Lane):
        return data
    name = data.get("strategy") if isinstance(data, Mapping) else None
    known = strategies.find(name) if isinstance(name, str) else None
    with naming_lane(index, known.title if known else name):
        if not saved or (known and not strategies.is_plugin(known)):
            return build(Lane, data, "lane")
        if known:
            with contextlib.suppress(RequestError):
                return build(Lane, data, "lane")
        return build(ForeignLane, data, "lane")


@contextlib.contextmanager
def naming_lane(index: int, name: object) -> Iterator[None]:
    """Say which lane a refusal is about."""
    try:
        yield
    except RequestError as error:
        which = f" ({name[:40]})" if isinstance(name, str) and name.isprintable() else ""
        raise RequestError(f"Lane {index + 1}{which}: {error}") from None
