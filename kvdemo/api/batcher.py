"""Many requests at once."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from kvdemo.api.runs import ModelLike, RequestLike, as_model, plan_for, with_files_read
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.scheduler import Scheduler
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.schema.events import Finished
from kvdemo.schema.report import Report
from kvdemo.schema.request import as_request
from kvdemo.validation import as_list, convert


class Batcher:
    """Continuous batching on a static cache of `memory_mb`, with up to `slots` requests decoding at once."""

    def __init__(self, model: ModelLike, slots: int = 16, memory_mb: float = 2000) -> None:
        if slots < 1 or memory_mb * 1e6 < 1:
            raise RequestError(f"slots and memory_mb must be above 0, not {slots} and {memory_mb}.")
        self.model = as_model(model)
        self._scheduler = Scheduler(self.model, slots, int(memory_mb * 1e6))
        self._tickets: dict[Run, int] = {}
        self._unread: deque[tuple[int, Report | KVDemoError]] = deque()  # several can end on one step
        self._issued = 0

    def submit(self, request: RequestLike, controls: Controls | None = None) -> int:
        """Queue a request for this batcher's model, also while `results` is being read. Returns its ticket."""
        queued = Run(self.model, plan_for(self.model, with_files_read(request), controls), controls)
        self._scheduler.add(queued)
        self._tickets[queued], self._issued = self._issued, self._issued + 1
        return self._tickets[queued]

    def results(self) -> Iterator[tuple[int, Report | KVDemoError]]:
        """Work until nothing is left, yielding each ticket with its report or its error as it ends."""
        while self._unread or self._scheduler:
            if self._unread:
                yield self._unread.popleft()
            else:
                self._step()

    def _step(self) -> None:
        for ended, event in self._scheduler.step():
            if isinstance(event, Finished):
                self._unread.append((self._tickets.pop(ended), event.report))
            elif isinstance(event, Exception):
                error = event if isinstance(event, KVDemoError) else KVDemoError(explain(event))
                self._unread.append((self._tickets.pop(ended), error))

    def _abandon(self) -> None:
        """End every request and forget its result."""
        for unfinished in self._tickets:
            unfinished.controls.stop()
        while self._scheduler:
            self._step()
        self._tickets.clear()
        self._unread.clear()

    def generate(self, prompts: Any, attention_mask: Any = None, **fields: Any) -> list[Report]:
        """Run texts, lists of ids, or a padded [batch, length] array with its mask. `fields` are a request's."""
        if self._unread or self._scheduler:
            raise RequestError("Read the results of the submitted requests before calling generate.")
        shared = {"lanes": [{"strategy": "full"}], "drift": False, **fields}
        rows = _unpad(prompts, attention_mask)
        requests = [as_request({**shared, "context" if isinstance(row, str) else "context_ids": row}) for row in rows]
        try:
            tickets = [self.submit(request) for request in requests]
            results = dict(self.results())
        except BaseException:  # a refusal or Ctrl-C: the caller has none of these tickets
            self._abandon()
            raise
        reports = []
        for result in map(results.__getitem__, tickets):
            if isinstance(result, KVDemoError):
                raise result
            reports.append(result)
        return reports


def _unpad(prompts: Any, mask: Any) -> Sequence[str | list[int]]:
    def listed(rows: Any) -> list[Any]:
        return [row.tolist() if hasattr(row, "tolist") else as_list(row) for row in rows]

    if isinstance(prompts, str):
        raise RequestError("prompts must be a list of prompts, not one text.")
    rows = listed(prompts)
    if mask is None:
        return rows
    rows, masks = convert(rows, list[list[int]], "prompts"), listed(mask)
    if list(map(len, rows)) != list(map(len, masks)):
        raise RequestError("attention_mask must have the shape of the prompts.")
    return [[token for token, real in zip(*pair, strict=True) if real] for pair in zip(rows, masks, strict=True)]
