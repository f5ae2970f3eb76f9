"""The server's side of the page: it takes tasks, and answers the browser's calls."""

import json
import logging
import uuid
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Protocol

from kvdemo import fields
from kvdemo.engine.api import final_report
from kvdemo.engine.controls import Stopped
from kvdemo.engine.prompt import encode, prepare
from kvdemo.engine.shelf import megabytes
from kvdemo.errors import KVDemoError, RequestError, explain
from kvdemo.events import Finished, Progress, Step
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.hub import Notify
from kvdemo.models.model import Model
from kvdemo.request import Lane, Request
from kvdemo.studies import thinking
from kvdemo.studies.calculator import Deployment
from kvdemo.ui import door, wire
from kvdemo.ui.attention import AttentionLog
from kvdemo.ui.channel import Channel
from kvdemo.ui.line import Line
from kvdemo.ui.snippet import snippet
from kvdemo.ui.tasks import Result, Task
from kvdemo.ui.uploads import read_upload
from kvdemo.ui.visitors import Visit, Visitors

MOST_CELLS = 2**27  # lanes × new tokens × positions: the bytes of attention that a browser is sent


class Host(Protocol):
    """Where tasks run."""

    metered: bool  # whether a run costs the visitor quota
    line: Line

    def model(self, name: str, notify: Notify | None = None) -> Model: ...
    def group(self, model: Model, task: Task) -> Hashable: ...
    def perform(self, model: Model, task: Task, channel: Channel, seat: int, visit: Visit) -> Iterator[Result]: ...
    def tidy(self) -> None: ...


class Lab:
    def __init__(self, host: Host, models: Sequence[str]) -> None:
        self.host, self.models = host, models
        self.visitors = Visitors(megabytes("KVDEMO_VISITOR_MB", 1500))
        self._calls: dict[str, Callable[..., Any]] = {
            "attention": self._attention,
            "check": self._check,
            "code": lambda request: snippet(self._check_request(request)),
            "count": self._count,
            "ratio": lambda secret, number, ratio: self.visitors.channel(secret, number).set_ratio(ratio),
            "scale": lambda lanes: [str(fields.build(Deployment, lane, "deployment")) for lane in lanes],
            "stop": lambda secret, number: self.visitors.channel(secret, number).stop(),
            "upload": read_upload,
        }

    def work(self, order: dict[str, Any], session: str | None) -> None:
        """Do a page's task to its end. Its results and any failure go to its channel."""
        with self._visiting(order["secret"], order["number"], session) as (visit, channel):
            try:
                channel.status("Starting")
                model, task = self._plan(order, channel)
                encoder, log = wire.Encoder(model, task), AttentionLog()
                with closing(self._perform(model, task, channel, visit)) as results:
                    for result in results:
                        if isinstance(result, Step):
                            log.add(result)
                            visit.attention = order["number"], log
                        if isinstance(result, Progress):
                            channel.status(result.stage, result.fraction)
                        else:
                            channel.send(encoder(result))
                channel.send({"type": "done", "stopped": channel.controls.stopped})
            except Stopped:
                channel.send({"type": "done", "stopped": True})
            except Exception as error:
                channel.send({"type": "error", "text": _worded(error)})

    def run(self, data: Any, session: str | None) -> dict[str, Any]:
        """The API's route: a request in, a report out."""
        with self._visiting(uuid.uuid4().hex, 0, session) as (visit, channel):
            try:
                request = door.admit(data, self.models)
                model = self.host.model(request.model)
                results = self._perform(model, Task("run", prepare(model, request)), channel, visit)
                last = [result for result in results if isinstance(result, Finished)]
                if not last:
                    raise Stopped("Stopped before the first token.")
                return final_report(last).to_dict()
            except Exception as error:
                raise KVDemoError(_worded(error)) from None

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """A quick call from the page. It answers JSON with either a result or an error."""
        try:
            if name == "pull":
                channel = self.visitors.channel(arguments["secret"], arguments["number"])
                return f'{{"result":{channel.pull(arguments["received"], arguments.get("gather", 0))}}}'
            return json.dumps({"result": self._calls[name](**arguments)})
        except Exception as error:
            return json.dumps({"error": _worded(error)})

    def leave(self, session: str | None) -> None:
        self.visitors.leave(session)
        self.host.tidy()

    @contextmanager
    def _visiting(self, secret: str, number: int, session: str | None) -> Iterator[tuple[Visit, Channel]]:
        visit = self.visitors.visit(secret)
        visit.session, visit.working = session, visit.working + 1
        try:
            yield visit, self.visitors.channel(secret, number)
        finally:
            self.visitors.trim()  # while it still counts as working, so that its unread messages stay
            visit.working -= 1

    def _plan(self, order: dict[str, Any], channel: Channel) -> tuple[Model, Task]:
        request = door.admit(order["request"], self.models)
        model = self.host.model(request.model, channel.status)
        if order["kind"] == "think":
            given = fields.convert(order.get("examples"), list[thinking.Example] | None, "examples")
            lane = Lane("deep_thinking", options=request.lanes[0].options)
            study = thinking.design(model, given or thinking.built_in_examples(), lane, request.seed)
            return model, Task("think", study.job, study=study)
        job = prepare(model, request)
        if order["kind"] in ("sweep", "alone"):
            return model, Task(order["kind"], job)
        if (cells := len(request.lanes) * request.steps * job.end) > MOST_CELLS:
            raise RequestError(
                f"The heatmaps would have {cells:,} cells, and the page draws at most {MOST_CELLS:,}. "
                "Ask for fewer new tokens, or run it with the kvdemo command."
            )
        return model, Task("run", job, watch=True)

    def _perform(self, model: Model, task: Task, channel: Channel, visit: Visit) -> Generator[Result, None, None]:
        def wait(place: int) -> None:
            channel.controls.check()
            channel.status(f"Waiting: you are number {place} in the queue")

        with self.host.line.seat(self.host.group(model, task), task.room(model), wait) as seat:
            channel.controls.check()
            yield from self.host.perform(model, task, channel, seat, visit)

    def _attention(self, secret: str, number: int, layer: int, head: int | None, have: list[int]) -> Any:
        """Each lane's rows after the `have` that the browser holds. None once the run's are gone."""
        held = self.visitors.visit(secret).attention
        if not held or held[0] != number or not held[1].heads:
            return None
        rows = [wire.pack(held[1].rows(lane, layer, head, first)) for lane, first in enumerate(have)]
        return {"heads": held[1].heads, "rows": rows}

    def _check_request(self, data: Any) -> Request:
        """For requests that are shown and not run, so that any model may be named."""
        door.refuse_paths(data)
        return Request.from_dict(data)

    def _check(self, request: Any) -> dict[str, Any]:
        return self._check_request(request).to_dict()

    def _count(self, request: Any) -> dict[str, Any]:
        request = door.admit(request, self.models)
        model = self.host.model(request.model)
        prompt = encode(model, request)
        limit = min(model.max_positions, MAX_TOKENS)
        return {"context": len(prompt.context), "question": len(prompt.question), "limit": limit}


def _worded(error: Exception) -> str:
    if not isinstance(error, KVDemoError):
        logging.getLogger(__name__).error("A task failed", exc_info=error)
    return explain(error)
