"""One request, from its text to its report."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvdemo.api.recorder import recorded_run
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.errors import RequestError
from kvdemo.models.loaded_models import ModelRegistry
from kvdemo.models.model import Model
from kvdemo.schema.events import Event, Finished
from kvdemo.schema.report import Report
from kvdemo.schema.request import Request, as_request, with_profiles_read

RequestLike = Request | Mapping[str, Any]
ModelLike = Model | str | os.PathLike[str]

models = ModelRegistry()


def as_model(model: ModelLike, dtype: str | None = None) -> Model:
    """A model that is already loaded keeps its precision."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return models.get(os.fspath(model), dtype=dtype)
    raise RequestError(
        f"model must be a Hub id, a folder or what kvdemo.load_model returns, not {type(model).__name__}. "
        "For a transformers model, give kvdemo.load_model(model, tokenizer=tokenizer)."
    )


def with_files_read(request: RequestLike) -> Request:
    request = as_request(request)
    return request.replace(lanes=with_profiles_read(request.lanes))


def plan_for(model: Model, request: Request, controls: Controls | None = None) -> Plan:
    """Whoever holds `controls` may move the ratio."""
    plan = resolve(model, request.replace(model=model.name, dtype=request.dtype and model.precision))
    return replace(plan, adjustable=controls is not None)


def stream(
    request: RequestLike, model: ModelLike | None = None, controls: Controls | None = None, *, attention: bool = False
) -> Iterator[Event]:
    """Run a request, yielding Progress, a Step per new token, and Finished. `model` replaces the request's.

    With `attention`, the report keeps what every head attended to.
    """
    request = with_files_read(request)
    model = as_model(request.model if model is None else model, request.dtype)
    plan = plan_for(model, request, controls)
    return recorded_run(model, plan, controls) if attention else stream_run(Run(model, plan, controls))


def run(request: RequestLike, model: ModelLike | None = None, *, attention: bool = False) -> Report:
    return final_report(stream(request, model, attention=attention))


def final_report(events: Iterable[Event]) -> Report:
    [report] = (event.report for event in events if isinstance(event, Finished))
    return report
