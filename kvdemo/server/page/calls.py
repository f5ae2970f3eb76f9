"""The page's quick calls: all that it asks of the server, apart from starting a task."""

import json
from collections.abc import Callable
from typing import Any

from kvdemo.api.recorder import pack
from kvdemo.calculator.deployment import parse_memory, scale_lane
from kvdemo.calculator.shapes import read_shape
from kvdemo.errors import RequestError
from kvdemo.io.capped import Abandoned
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.prompt import encode
from kvdemo.server import admission
from kvdemo.server.page import judging
from kvdemo.server.page.lane_snippet import Setup, differences, lane_commands, lane_snippet
from kvdemo.server.page.saved_reports import open_file, save_report
from kvdemo.server.page.snippet import snippet
from kvdemo.server.page.uploads import read_upload
from kvdemo.server.service import Service, worded
from kvdemo.server.sessions.attention_log import AttentionLog
from kvdemo.server.sessions.stream import Stream
from kvdemo.validation import convert, plain
from kvdemo.verdicts.records import Verdict
from kvdemo.verdicts.tally import tally
from kvdemo.viz.page_messages import form_of


class Calls:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._calls: dict[str, Callable[..., Any]] = {
            "attention": self._attention,
            "check": lambda request: form_of(admission.parse_request(request)),
            "code": self._code,
            "count": self._count,
            "find_answer": judging.find_answer,
            "heads": self._heads,
            "judge": judging.judge,
            "open_file": open_file,
            "save_report": save_report,
            "open": lambda task: bool(self._stream(task)),
            "place": judging.place,
            "ratio": lambda task, ratio: self._stream(task).set_ratio(ratio),
            "scale": self._scale,
            "stop": lambda task: self._stream(task).stop(),
            "tally": _tally,
        }

    def answer(self, name: str, arguments: dict[str, Any], abandoned: Abandoned = bool) -> str:
        """JSON with either a result or an error."""
        try:
            if name == "pull":  # its messages are JSON already
                return f'{{"result":{self._pull(**arguments)}}}'
            if name == "upload":
                return json.dumps({"result": read_upload(**arguments, abandoned=abandoned)})
            return json.dumps({"result": self._calls[name](**arguments)})
        except Exception as error:
            return json.dumps({"error": worded(error)})

    def _stream(self, task: dict[str, Any]) -> Stream:
        return self._service.sessions.stream(task["secret"], task["kind"], task["number"])

    def _pull(self, task: dict[str, Any], received: int, gather: float = 0) -> str:
        return self._stream(task).pull(received, gather)

    def _attention(self, secret: str, run: str, lane: int, layer: int, head: int | None, have: int) -> Any:
        """A lane's rows after the `have` that the browser holds. None once the run's are gone."""
        log = self._log(secret, run)
        return log and {"heads": log.heads, "rows": pack(log.rows(lane, layer, head, have))}

    def _heads(self, secret: str, run: str, lane: int, context: int) -> list[list[float]] | None:
        log = self._log(secret, run)
        return log.overview(lane, context) if log else None

    def _log(self, secret: str, run: str) -> AttentionLog | None:
        session = self._service.sessions.find(secret)
        log = session.attention.get(run) if session else None
        return log if log and log.heads else None

    def _code(self, request: Any, lane: int | None = None, timing: dict[str, Any] | None = None) -> dict[str, Any]:
        """For one lane, or for the whole request. `timing` is that of the run on show."""
        request = admission.parse_request(request)
        if lane is None:
            return {"code": snippet(request), "differences": []}
        if lane not in range(len(request.lanes)):
            raise RequestError("There is no such lane.")
        given = request, request.lanes[lane], Setup.of(request, self._service.models, timing)
        return {"code": lane_snippet(*given), "commands": lane_commands(*given), "differences": differences(*given)}

    def _count(self, request: Any) -> dict[str, int] | None:
        """None until the model is loaded: choosing one from the list must not start its download."""
        request = admission.admit(request, self._service.models)
        admission.require_context(request)
        if not (model := self._service.host.loaded(request.model, request.dtype)):
            return None
        admission.require_vision(model, request, self._service.models)
        prompt, limit = encode(model, request), min(model.max_positions, MAX_TOKENS)
        chat = (model.vision or model.tokenizer).chat
        counts = {"context": len(prompt.context), "protected": prompt.protected, "question": len(prompt.question)}
        return counts | {"new": request.steps, "limit": limit, "thinks": bool(chat and chat.can_think)}

    def _scale(
        self, lanes: list[Any], shape: Any, tokens: Any, batch: Any, memory: str = "", new_tokens: Any = None
    ) -> list[dict[str, Any]]:
        checked, room, figures = read_shape(shape), parse_memory(memory) if memory else None, []
        for lane in admission.parse_lanes(lanes):
            try:
                figures.append(
                    {"title": lane.label, **scale_lane(lane, checked, tokens, batch, new_tokens).figures(room)}
                )
            except RequestError as error:
                figures.append({"title": lane.label, "refusal": str(error)})
        return figures


def _tally(verdicts: Any, strategies: list[str], question_visible: bool) -> Any:
    checked = convert(verdicts, list[Verdict | None], "verdicts", strict=False)
    return plain(tally(checked, strategies, question_visible))
