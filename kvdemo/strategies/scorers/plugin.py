"""A plug-in's `score`. It can neither change what other lanes read nor fail unnamed."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from kvdemo.attention.prefill import Layer
from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.schema.strategy import Evicting
from kvdemo.strategies.parts import Scorer


@dataclass(frozen=True)
class PluginScorer(Scorer):
    strategy: Evicting

    @property
    def name(self) -> str:
        return self.strategy.name

    def score(self, layer: Layer) -> Tensor:
        heads, n = layer.keys.shape[:2]
        # The copy also has `positions` and `received` of its own.
        copy = replace(layer, queries=layer.queries.clone(), keys=layer.keys.clone(), values=layer.values.clone())
        with self._naming_failures():
            scores = self.strategy.score(copy)
        if not isinstance(scores, Tensor) or scores.shape not in ((n,), (1, n), (heads, n)):
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise RequestError(
                f"The score of {self.strategy.name} must be a tensor of shape [{heads}, {n}] or [{n}], not {found}."
            )
        return scores

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        """Word an exception, with the last line of the plug-in that it passed."""
        try:
            yield
        except (KVDemoError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            methods = [method for _, method in inspect.getmembers(type(self.strategy), inspect.isfunction)]
            files = {method.__code__.co_filename for method in methods if not method.__module__.startswith("kvdemo.")}
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename in files]
            place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
            cause = f"{type(error).__name__}: {brief(str(error), 200)}"
            raise KVDemoError(f"The strategy {self.strategy.name} failed{place}, with {cause}.") from error
