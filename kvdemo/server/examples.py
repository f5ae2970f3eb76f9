"""The examples, and their results: each is run by the real engine when it is first wanted, once per server."""

import base64
import copy
import json
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from kvdemo.engine.context import Context
from kvdemo.engine.plan import Plan
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.request import Request
from kvdemo.server.sessions.attention_log import AttentionLog
from kvdemo.server.sessions.sessions import Session, Sessions
from kvdemo.server.sessions.stream import Stream

WAITING_SECONDS = 5  # a page that waits for an example asks more often than this
RETRY_SECONDS = 300  # after a failure, such as a download with no network


@dataclass(frozen=True)
class Example:
    name: str  # of its file
    title: str
    note: str  # what to look for
    request: Request
    own_model: bool  # it needs the model that it names


def read_examples(models: Sequence[str]) -> list[Example]:
    """Those that can run on `models`. One that names no model gets the first."""
    folder = resources.files("kvdemo") / "data" / "examples"
    examples = []
    for file in sorted(folder.iterdir(), key=str):
        if not file.name.endswith(".json"):
            continue
        saved = json.loads(file.read_text("utf-8"))
        fields: dict[str, Any] = {"model": models[0], **saved["request"]}
        if name := fields.get("image"):
            fields["image"] = "data:image/png;base64," + base64.b64encode((folder / name).read_bytes()).decode()
        if fields["model"] in models:
            name, own_model = file.name.removesuffix(".json"), "model" in saved["request"]
            examples.append(Example(name, saved["title"], saved["note"], Request(**fields), own_model))
    return examples


@dataclass
class _Result:
    session: Session = field(default_factory=Session)
    stream: Stream = field(default_factory=lambda: Stream(shared=True))
    failed_at: float | None = None
    done: bool = False
    readers: dict[str, float] = field(default_factory=dict)  # until then, when each page last asked for it
    # Of the session that holds its context afterwards, within the visitors' memory budget.
    secret: str = field(default_factory=lambda: uuid.uuid4().hex)


class ExampleResults:
    def __init__(
        self, examples: list[Example], work: Callable[[Request, Session, Stream], bool], sessions: Sessions
    ) -> None:
        """`work` runs a request and its slider runs, and says whether it succeeded."""
        self.examples, self._work, self._sessions = examples, work, sessions
        self._results: dict[int, _Result] = {}
        self._lock = threading.Lock()

    def stream(self, index: int, reader: str = "") -> Stream:
        """The messages of an example's run, for anyone to read."""
        if index not in range(len(self.examples)):
            raise RequestError("There is no such example. Reload the page.")
        request = self.examples[index].request
        with self._lock:
            result = self._results.get(index)
            if not result or (result.failed_at and time.monotonic() - result.failed_at > RETRY_SECONDS):
                result = self._results[index] = _Result()
                # A new thread belongs to no visitor's request, so ZeroGPU charges no visitor for it.
                threading.Thread(target=self._run, args=(request, result), daemon=True).start()
            if reader and not result.done:
                result.readers[reader] = time.monotonic()
            return result.stream

    def stop(self, index: int, reader: str) -> None:
        """Give up an unfinished run, unless another page is waiting for it. The next to ask starts it again."""
        with self._lock:
            if not (result := self._results.get(index)) or result.done:
                return
            result.readers.pop(reader, None)
            if all(time.monotonic() - asked > WAITING_SECONDS for asked in result.readers.values()):
                self._results.pop(index).stream.stop()

    def _run(self, request: Request, result: _Result) -> None:
        if not self._work(request, result.session, result.stream):
            result.failed_at = time.monotonic()
        result.done, result.readers = True, {}
        self._sessions.session(result.secret).context = result.session.context
        result.session.context = None
        self._sessions.trim()

    def context(self, model: Model, plan: Plan) -> Context | None:
        """For a follow-up question on an example. It shares the tensors, and leaves the example's own as it is."""
        for result in list(self._results.values()):
            holder = self._sessions.find(result.secret) or result.session
            if (context := holder.context) and context.serves(model, plan):
                if holder is not result.session:
                    self._sessions.session(result.secret)  # it now counts as used
                return copy.copy(context)
        return None

    def attention(self, run: str) -> AttentionLog | None:
        logs = (result.session.attention.get(run) for result in list(self._results.values()))
        return next(filter(None, logs), None)
