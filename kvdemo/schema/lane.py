"""A lane: one strategy at one ratio, budget or size."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import field, fields, replace
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.schema import registry
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.storage import UNQUANTISED, Storage
from kvdemo.validation import Ratio, Record, Share, build, option, record

DEFAULT_RATIO = 0.5
_STORAGE = (*registry.STORAGE_OPTIONS, "bits")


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
            if self.is_full and (storage := settings.storage).quantised:
                self._name_by_format(storage)
        if self.follows_ratio and not given:
            size = settings and settings.default_size
            object.__setattr__(self, *(("size", size) if size else ("ratio", DEFAULT_RATIO)))
            vars(self)["_default_size"] = bool(size)

    @property
    def has_default_size(self) -> bool:
        return bool(vars(self).get("_default_size"))

    def _name_by_format(self, storage: Storage) -> None:
        """So that `full` always means the cache that the others are measured against."""
        object.__setattr__(self, "strategy", storage.values if storage.keys == UNQUANTISED else storage.keys)
        object.__setattr__(self, "options", {**self.options, "keys": storage.keys, "values": storage.values})

    @property
    def settings(self) -> registry.Strategy | None:
        """The strategy with its options checked. It is made again only if a notebook has defined it again."""
        settings = vars(self).get("_settings")
        if type(settings) is not registry.find(self.strategy):
            settings = vars(self)["_settings"] = registry.create(self.strategy, self.options)
        return settings

    def __getstate__(self) -> dict[str, Any]:
        """A class from a plug-in's file cannot be pickled."""
        return {one.name: getattr(self, one.name) for one in fields(self)}

    @property
    def is_full(self) -> bool:
        return self.strategy == registry.FULL

    @property
    def title(self) -> str:
        if not (settings := self.settings):
            return self.strategy
        storage, usual = settings.storage, settings.own_format
        return (
            str(replace(storage, rotate=None))
            if usual and {storage.keys, storage.values} != {usual}
            else settings.title
        )

    @property
    def setting(self) -> str:
        """Its title, with the options that it was given."""
        given = ", ".join(f"{name}={_briefly(value)}" for name, value in self.options.items())
        return f"{self.title} ({given})" if given else self.title

    @property
    def label(self) -> str:
        """What tells it from any other lane, such as "SnapKV (window=8) at 50% removed"."""
        return f"{self.setting} at {self.amount}" if self.amount else self.setting

    @property
    def amount(self) -> str:
        if not self.follows_ratio:
            return ""
        if self.size is not None:
            return f"size {100 * self.size:.3g}%"
        return f"budget {self.budget}" if self.ratio is None else f"{100 * self.ratio:.3g}% removed"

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
        return self.ratio if self.size is None else complement(self.size)

    def at_ratio(self, ratio: float) -> "Lane":
        """With the slider at `ratio`."""
        if not self.movable:
            return self
        return replace(self, ratio=ratio) if self.size is None else replace(self, size=complement(ratio))

    @property
    def storage(self) -> Storage:
        if settings := self.settings:
            return settings.storage
        with contextlib.suppress(RequestError):  # an absent plug-in may have options of its own by these names
            return registry.create("random", {k: v for k, v in self.options.items() if k in _STORAGE}).storage
        return Storage()


def complement(share: float) -> float:
    """From a ratio to the size that it leaves, or back, without the error of floats."""
    return round(1 - share, 12)


def _briefly(value: Any) -> str:
    return f"{len(value)} numbers" if isinstance(value, list | tuple) and len(value) > 3 else str(value)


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
    known = None
    with contextlib.suppress(*[RequestError] * saved):  # a plug-in that fails to load
        known = registry.find(name) if isinstance(name, str) else None
    with naming_lane(index, known.title if known else name):
        if not saved or (known and not is_plugin(known)):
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
