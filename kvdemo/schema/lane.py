"""A lane: one strategy at one ratio, budget or size."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from typing import Annotated, Any

from pydantic import PlainValidator, model_validator
from pydantic_core import ArgsKwargs

from kvdemo.errors import RequestError
from kvdemo.schema import registry
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.storage import UNQUANTISED, Storage
from kvdemo.validation import Ratio, Record, build, option, parse_size, plain, record

DEFAULT_RATIO = 0.5
_STORAGE = (*registry.STORAGE_OPTIONS, "bits")


class DefaultSize(float):
    """A strategy's usual size. Nobody asked for it, so it gives way to the nearest that a text allows."""


def _read_size(value: Any) -> float:
    return value if isinstance(value, DefaultSize) else parse_size(value)


@record(owner="lane")
class _AsGiven(Record):
    """A lane's fields, each checked by itself."""

    strategy: str
    ratio: Ratio | None = None
    budget: int | None = option(None, low=1)
    options: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False  # ratio changes leave this lane alone
    size: Annotated[float, PlainValidator(_read_size, json_schema_input_type=float)] | None = None


@record()
class Lane(_AsGiven):
    """Its arguments are resolved once, before it is made. It then holds its fields and nothing else."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_arguments(cls, arguments: Any) -> ArgsKwargs:
        if isinstance(arguments, ArgsKwargs):
            given = _AsGiven(*arguments.args, **arguments.kwargs or {})
        else:
            given = build(_AsGiven, arguments, "lane")
        return ArgsKwargs((), plain(_resolved(given, cls._settings_of)))

    @staticmethod
    def _settings_of(strategy: str, options: dict[str, Any]) -> registry.Strategy | None:
        return registry.create(strategy, options)

    @property
    def settings(self) -> registry.Strategy | None:
        """The strategy with its options checked. If a notebook has defined it again, it is the new one."""
        return self._settings_of(self.strategy, self.options)

    @property
    def has_default_size(self) -> bool:
        return isinstance(self.size, DefaultSize)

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


def _resolved(lane: _AsGiven, settings_of: Callable[[str, dict[str, Any]], registry.Strategy | None]) -> _AsGiven:
    """With its strategy's proper name, and with the usual amount if it needs one and names none."""
    amounts = [name for name in ("ratio", "budget", "size") if getattr(lane, name) is not None]
    if len(amounts) > 1:
        raise RequestError(f"A lane takes either a {amounts[0]} or a {amounts[1]}, not both.")
    if isinstance(path := lane.options.get("profile"), os.PathLike):
        lane = replace(lane, options={**lane.options, "profile": os.fspath(path)})
    if not (settings := settings_of(lane.strategy, lane.options)):
        return lane if amounts else replace(lane, ratio=DEFAULT_RATIO)
    if lane.budget and not settings.takes_budget:
        raise RequestError(f"{settings.title} removes no entries, so it takes a ratio or a size, not a budget.")
    if settings.name == registry.FULL and (storage := settings.storage).quantised:
        # It takes its format's name, so that `full` always means the cache that the others are measured against.
        name = storage.values if storage.keys == UNQUANTISED else storage.keys
        options = {**lane.options, "keys": storage.keys, "values": storage.values}
        return _resolved(replace(lane, strategy=name, options=options), settings_of)
    if amounts or not settings.follows_ratio:
        return replace(lane, strategy=settings.name)
    if settings.default_size:
        return replace(lane, strategy=settings.name, size=DefaultSize(settings.default_size))
    return replace(lane, strategy=settings.name, ratio=DEFAULT_RATIO)


def complement(share: float) -> float:
    """From a ratio to the size that it leaves, or back, without the error of floats."""
    return round(1 - share, 12)


def _briefly(value: Any) -> str:
    return f"{len(value)} numbers" if isinstance(value, list | tuple) and len(value) > 3 else str(value)


@record(owner="lane")
class ForeignLane(Lane):
    """A report's lane whose plug-in is absent or has changed. It can be shown and judged all the same."""

    @staticmethod
    def _settings_of(strategy: str, options: dict[str, Any]) -> None:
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
