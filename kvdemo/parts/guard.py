"""Stands between the engine and a plug-in's parts, which can neither change what other lanes read nor fail unnamed."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer, undeclared
from kvdemo.cache.entries import KV
from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.parts.ranking import Ranking
from kvdemo.parts.reader import Probed, Reader, Replay
from kvdemo.parts.rewrite import Rewriter
from kvdemo.parts.scorer import Scorer
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.registry import Evicting, Strategy
from kvdemo.steps import Steps

T = TypeVar("T")

STEPPED = (
    "rescore",
    "analyse",
    "for_mask",
    "entries",
)  # the engine takes these as generators; a plug-in may simply return
_ranking_copies: weakref.WeakKeyDictionary[Ranking, dict[Strategy, Ranking]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Scoring(Scorer):
    """The scorer of a strategy that has only a `score` method."""

    strategy: Evicting

    @property
    def name(self) -> str:
        return self.strategy.name

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        is_option = any(option.name == "needs" for option in dataclasses.fields(self.strategy))
        return () if is_option else getattr(self.strategy, "needs", ())

    def score(self, layer: Layer) -> Tensor:
        return self.strategy.score(layer)


def guard(part: T, owner: Strategy, role: str) -> T:
    """A built-in part is left as it is, and so shares its work with other lanes."""
    trusted = part is None or not is_plugin(type(part.strategy if isinstance(part, Scoring) else part))
    return part if trusted else cast(T, Guarded(part, owner, role))


@dataclass(frozen=True)
class Guarded:
    """It has its part's attributes. Two are equal if their strategies' options are, however the parts compare."""

    part: Any = field(compare=False)
    owner: Strategy
    role: str

    @property
    def name(self) -> str:
        return self.owner.name

    @property
    def needs(self) -> tuple[str, ...]:
        needs = getattr(self.part, "needs", ())
        return (needs,) if isinstance(needs, str) else tuple(needs)

    @property
    def inputs(self) -> tuple[Scorer, ...]:
        return tuple(
            guard(source, self.owner, f"{self.role} {number}") for number, source in enumerate(self.part.inputs)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not inspect.ismethod(value := getattr(self.part, name)):
            return value
        return functools.partial(self._call_in_steps if name in STEPPED else self._call, name)

    def rescore(self, scores: Tensor, reader: Reader) -> Steps[None]:
        """A plug-in is promised its scores on the CPU. The engine keeps them on the model's device."""
        yield from self._call_in_steps("rescore", on_host := scores.cpu(), reader)
        scores.copy_(on_host)

    def order(self, scores: Tensor, sinks: int) -> Tensor:
        return self._call("order", scores.cpu(), sinks)

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._naming_failures():
            result = getattr(self.part, method)(*map(self._own, arguments))
        return self._checked(method, result, *arguments)

    def _call_in_steps(self, method: str, *arguments: Any) -> Steps[Any]:
        with self._naming_failures():
            result = getattr(self.part, method)(*map(self._own, arguments))
            if inspect.isgenerator(result):
                result = yield from result
        return self._checked(method, result, *arguments)

    def _own(self, argument: Any) -> Any:
        """A copy of whatever other lanes read too."""
        if isinstance(argument, Layer):
            return argument.copy(self.needs)
        if isinstance(argument, Ranking):
            copies = _ranking_copies.setdefault(argument, {})  # kept, as the slider's preview asks a hundred times
            if self.owner not in copies:
                copies[self.owner] = copy.deepcopy(argument)
            return copies[self.owner]
        return _CopyingReader(argument, self.needs) if isinstance(argument, Reader) else argument

    def _checked(self, method: str, result: Any, *arguments: Any) -> Any:
        match method, arguments:
            case "score", [layer]:
                self._require_shape("score", result, layer.keys.shape[:2], (layer.n,), (1, layer.n))
            case "combine", [inputs, _]:
                self._require_shape("combined score", result, inputs[0].shape, inputs[0].shape[1:])
            case "order", [scores, _]:
                self._require_shape("order", result, scores.shape)
                if not (result.sort().values == torch.arange(scores.shape[1])).all():
                    raise RequestError(f"The order of {self.name} must list each of a head's entries once.")
            case "counts", [ranking, _]:
                self._require_shape("counts", result, ranking.scores.shape[:2])
                return result.long()
            case "priority", [slots]:
                self._require_shape("priority", result, slots.positions.shape)
            case "analyse" | "for_mask", _:
                if not isinstance(result, Rewriter):
                    raise RequestError(f"The {method} of {self.name} must return a Rewriter, not {brief(result)}.")
                return guard(result, self.owner, "rewriter")
            case "entries", [_, keep, _]:
                if not isinstance(result, KV) or {result.keys.shape[:2], result.values.shape[:2]} != {keep.shape}:
                    raise RequestError(
                        f"The entries of {self.name} must be a KV with all of the layer's {list(keep.shape)} "
                        "entries, kept or not."
                    )
        return result

    def _require_shape(self, what: str, result: Any, *shapes: tuple[int, ...]) -> None:
        if not isinstance(result, Tensor) or result.shape not in shapes:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            wanted = " or ".join(str(list(shape)) for shape in shapes[:2])
            raise RequestError(f"The {what} of {self.name} must be a tensor of shape {wanted}, not {found}.")

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        """Word an exception, with the last line of the plug-in that it passed."""
        try:
            yield
        except (KVDemoError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            classes = type(self.owner), type(self.part)
            methods = [method for cls in classes for _, method in inspect.getmembers(cls, inspect.isfunction)]
            files = {method.__code__.co_filename for method in methods if not method.__module__.startswith("kvdemo.")}
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
            place = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
            cause = f"{type(error).__name__}: {brief(str(error), 200)}"
            raise KVDemoError(f"The strategy {self.name} failed{place}, with {cause}.") from error


class _CopyingReader:
    """A Reader that gives copies, and only of what was declared."""

    def __init__(self, reader: Reader, needs: tuple[str, ...]) -> None:
        self._reader, self._needs, self.spec, self.n = reader, needs, reader.spec, reader.n
        self.protected = reader.protected
        self.reread, self.read_through = reader.reread, reader.read_through  # their results are new anyway

    @functools.cached_property
    def layers(self) -> list[KV]:
        return [KV(layer.keys.clone(), layer.values.clone()) for layer in self._reader.layers]

    def _require(self, need: str) -> None:
        if need not in self._needs:
            raise undeclared(need)

    def output_projection(self, layer: int) -> Tensor:
        self._require("output_projection")
        return self._reader.output_projection(layer).clone()

    def replays(self) -> Steps[list[Replay]]:
        self._require("replay")
        replays = yield from self._reader.replays()
        unasked = {need: list[Any]() for need in ("hidden_states", "over_context") if need not in self._needs}
        return copy.deepcopy([dataclasses.replace(replay, **unasked) for replay in replays])  # type: ignore[arg-type]

    def gradient_replays(self) -> Steps[list[Replay]]:
        self._require("gradients")
        return copy.deepcopy((yield from self._reader.gradient_replays()))

    def probes(self) -> Steps[list[Probed]]:
        self._require("probes")
        return copy.deepcopy((yield from self._reader.probes()))
