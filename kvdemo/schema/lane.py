"""A lane: one strategy at one ratio, budget or size."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import field, replace
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.schema import strategy as strategies
from kvdemo.schema.plugins import pending_plugins
from kvdemo.schema.storage import UNQUANTISED, Storage
from kvdemo.validation import Ratio, Record, Share, build, option, record

DEFAULT_RATIO = 0.5
_STORAGE = (*strategies.STORAGE_OPTIONS, "bits")


@record()
class Lane(Record):
    strategy: str
    ratio: Ratio | None = None
    budget: int | None = option(None, low=1)
    options: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False  # ratio changes leave this lane alone
    size: Share | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("ratio", "budget", "size") if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"A lane takes either a {given[0]} or a {given[1]}, not both.")
        if isinstance(path := self.options.get("profile"), os.PathLike):
            object.__setattr__(self, "options", {**self.options, "profile": os.fspath(path)})
        if settings := self.settings:
            object.__setattr__(self, "strategy", settings.name)
            if self.budget and not settings.takes_budget:
                raise RequestError(f"{settings.title} removes no entries, so it takes a ratio or a size, not a budget.")
            if settings.name == "full" and (storage := settings.storage).quantised:
                self._name_by_format(storage)
        if self.follows_ratio and not given:
            size = settings and settings.default_size
            object.__setattr__(self, *(("size", size) if size else ("ratio", DEFAULT_RATIO)))

    def _name_by_format(self, storage: Storage) -> None:
        """So that `full` always means the cache that the others are measured against."""
        object.__setattr__(self, "strategy", storage.values if storage.keys == UNQUANTISED else storage.keys)
        object.__setattr__(self, "options", {**self.options, "keys": storage.keys, "values": storage.values})

    @property
    def settings(self) -> strategies.Strategy | None:
        """The strategy with its options checked. None if a plug-in that is not loaded yet may bring it."""
        if not strategies.find(self.strategy) and pending_plugins():
            return None
        return strategies.create(self.strategy, self.options)

    @property
    def title(self) -> str:
        if not (settings := self.settings):
            return self.strategy
        storage, own = settings.storage, settings.own_format
        return str(replace(storage, rotate=None)) if own and {storage.keys, storage.values} != {own} else settings.title

    @property
    def follows_ratio(self) -> bool:
        """Whether its ratio, budget or size decides what stays, as it does for every plug-in."""
        return settings.follows_ratio if (settings := self.settings) else True

    @property
    def movable(self) -> bool:
        """Whether the slider and `ratio_changes` move it."""
        return self.follows_ratio and self.budget is None and not self.pinned

    @property
    def slider(self) -> float | None:
        """Where it stands on the slider: its ratio, or for a lane with a size, the share of the memory removed."""
        return self.ratio if self.size is None else round(1 - self.size, 12)

    def at_ratio(self, ratio: float) -> "Lane":
        """With the slider at `ratio`."""
        if not self.movable:
            return self
        return replace(self, ratio=ratio) if self.size is None else replace(self, size=round(1 - ratio, 12))

    @property
    def storage(self) -> Storage:
        if settings := self.settings:
            return settings.storage
        with contextlib.suppress(RequestError):  # an absent plug-in may have options of its own by these names
            return strategies.create("random", {k: v for k, v in self.options.items() if k in _STORAGE}).storage
        return Storage()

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
        raise type(error)(f"Lane {index + 1}{which}: {error}") from None
