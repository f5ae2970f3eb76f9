"""Calls a strategy during the prefill. A plug-in can neither change what other lanes read nor fail unnamed."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.strategies import Layer, Strategy


def is_plugin(strategy: Strategy) -> bool:
    return not type(strategy).__module__.startswith("kvdemo.")


def score_layer(strategy: Strategy, layer: Layer) -> Tensor:
    """[kv_head, n] or [n], on the CPU."""
    heads, n = layer.keys.shape[:2]
    if is_plugin(strategy):  # the copy also has `positions` and `received` of its own
        copies = {name: getattr(layer, name).clone() for name in ("queries", "keys", "values")}
        layer = dataclasses.replace(layer, **copies)
    with naming_failures(strategy):
        scores = strategy.score(layer)
    if not isinstance(scores, Tensor) or scores.shape not in ((n,), (1, n), (heads, n)):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise RequestError(
            f"The score of {strategy.name} must be a tensor of shape [{heads}, {n}] or [{n}], not {found}."
        )
    scores = scores.cpu()
    if scores.isnan().any():  # it would sort above every real score
        position = int(scores.isnan().nonzero()[0, -1])
        raise KVDemoError(
            f"The score of {strategy.name} is not a number (NaN) in layer {layer.index}, at position {position}."
        )
    return scores


@contextlib.contextmanager
def naming_failures(strategy: Strategy) -> Iterator[None]:
    """Word a plug-in's exception, with the last line of the plug-in that it passed."""
    try:
        yield
    except (KVDemoError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not is_plugin(strategy):
            raise
        methods = inspect.getmembers(type(strategy), inspect.isfunction)
        files = {method.__code__.co_filename for _, method in methods if not method.__module__.startswith("kvdemo.")}
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        cause = f"{type(error).__name__}: {brief(str(error), 200)}"
        raise KVDemoError(f"The strategy {strategy.name} failed{place}, with {cause}.") from error
