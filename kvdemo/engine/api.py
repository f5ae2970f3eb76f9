"""The Python API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvdemo.engine.batch import Batch, stream_run
from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import prepare
from kvdemo.engine.run import Run
from kvdemo.engine.shelf import Shelf
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.events import Event, Finished
from kvdemo.fields import convert
from kvdemo.models.model import Model
from kvdemo.report import Report
from kvdemo.request import Request, as_request

RequestLike = Request | Mapping[str, Any]

shelf = Shelf()


def stream(request: RequestLike, model: Model | None = None, controls: Controls | None = None) -> Iterator[Event]:
    """Run a request, yielding Progress, a Step per new token, and Finished. `model` replaces the request's."""
    request = as_request(request)
    model = model or shelf.get(request.model)
    return stream_run(Run(model, prepare(model, request.replace(model=model.name)), controls))


def run(request: RequestLike, model: Model | None = None) -> Report:
    return final_report(stream(request, model))


def final_report(events: Iterable[Event]) -> Report:
    [report] = (event.report for event in events if isinstance(event, Finished))
    return report


class Batcher:
    """Continuous batching on a static cache of `memory_mb`, with up to `slots` requests decoding at once."""

    def __init__(self, model: Model | str, slots: int = 16, memory_mb: float = 2000) -> None:
        if slots < 1 or memory_mb * 1e6 < 1:
            raise RequestError(f"slots and memory_mb must be above 0, not {slots} and {memory_mb}.")
        self.model = model if isinstance(model, Model) else shelf.get(str(model))
        self._batch = Batch(self.model, slots, int(memory_mb * 1e6))
        self._tickets: dict[Run, int] = {}
        self._issued = 0

    def submit(self, request: RequestLike, controls: Controls | None = None) -> int:
        """Queue a request for this batcher's model, also while `results` is being read. Returns its ticket."""
        job = prepare(self.model, as_request(request).replace(model=self.model.name))
        queued = Run(self.model, job, controls)
        self._batch.add(queued)
        self._tickets[queued], self._issued = self._issued, self._issued + 1
        return self._tickets[queued]

    def results(self) -> Iterator[tuple[int, Report | KVDemoError]]:
        """Work until nothing is left, yielding each ticket with its report or its error as it ends."""
        while self._batch:
            for ended, event in list(self._batch.step()):
                if isinstance(event, Finished):
                    yield self._tickets.pop(ended), event.report
                elif isinstance(event, Exception):
                    yield (
                        self._tickets.pop(ended),
                        event if isinstance(event, KVDemoError) else KVDemoError(explain(event)),
                    )

    def generate(self, prompts: Any, attention_mask: Any = None, **fields: Any) -> list[Report]:
        """Run texts, lists of ids, or a padded [batch, length] array with its mask. `fields` are a request's."""
        if self._tickets:
            raise RequestError("Read the results of the submitted requests before calling generate.")
        shared = {"lanes": [{"strategy": "full"}], "drift": False, **fields}
        rows = _unpad(prompts, attention_mask)
        requests = [as_request({**shared, "context" if isinstance(row, str) else "context_ids": row}) for row in rows]
        try:
            tickets = [self.submit(request) for request in requests]
        except KVDemoError:
            self._batch.waiting.clear()
            self._tickets.clear()
            raise
        results = dict(self.results())
        reports = []
        for result in map(results.__getitem__, tickets):
            if isinstance(result, KVDemoError):
                raise result
            reports.append(result)
        return reports


def _unpad(prompts: Any, mask: Any) -> Sequence[str | list[int]]:
    def listed(rows: Any) -> list[Any]:
        return [row.tolist() if hasattr(row, "tolist") else row for row in rows]

    if isinstance(prompts, str):
        raise RequestError("prompts must be a list of prompts, not one text.")
    rows = listed(prompts)
    if mask is None:
        return rows
    rows, masks = convert(rows, list[list[int]], "prompts"), listed(mask)
    if list(map(len, rows)) != list(map(len, masks)):
        raise RequestError("attention_mask must have the shape of the prompts.")
    return [[token for token, real in zip(*pair, strict=True) if real] for pair in zip(rows, masks, strict=True)]
