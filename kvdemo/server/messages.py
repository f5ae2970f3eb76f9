"""A task's results as the messages that the page reads."""

import uuid
from collections.abc import Iterator

import numpy as np

from kvdemo.api.recorder import lane_view, pack, prompt_view, token_view
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.models.text_stream import pieces
from kvdemo.schema.events import Finished, Progress, Started, Step, Token
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.slider_runs import SliderRun
from kvdemo.server.tasks.task import Result, Task
from kvdemo.studies import few_shot
from kvdemo.studies.sweep import Point, Sweep, line_name
from kvdemo.validation import plain
from kvdemo.verdicts.names import lane_names
from kvdemo.viz.messages import Message, finished_message, start_message


class Encoder:
    """It also keeps each run's attention by layer and head in the session, for the page to ask for."""

    def __init__(self, model: Model, task: Task, session: Session) -> None:
        self._model, self._task, self._session = model, task, session
        self._names = lane_names([lane.lane for lane in task.plan.lanes], on_slider=True)
        self._thoughts: list[few_shot.Thought] = []

    def __call__(self, result: Result) -> Iterator[Message]:
        plan, slider_runs = self._task.plan, self._task.slider_runs
        own = plan, self._task.slider, list(range(len(plan.lanes)))
        match result:
            case Started():
                yield self._prompt()
                if slider_runs:
                    yield {"type": "slider_ratios", "ratios": slider_runs.ratios, "note": slider_runs.note}
                yield self._event(result, *own)
            case Finished() if self._task.follow_up and not result.report.timing["prefill_reused"]:
                yield {"type": "recompressed", "text": _why_recompressed(self._model, plan)}
                yield self._event(result, *own)
            case Step() | Finished():
                yield self._event(result, *own)
            case SliderRun():
                messages = [
                    self._event(event, result.plan, result.ratio, result.lanes)
                    for event in result.events
                    if not isinstance(event, Progress)
                ]
                yield {"type": "slider_run", "messages": messages}
            case Sweep():
                points = {"full": _point(result.full), "points": list(map(_point, result.points))}
                yield {"type": "sweep", **plain(result), **points}
            case few_shot.Thought():
                self._thoughts.append(result)
                summary = few_shot.verdict(self._thoughts, len(result.logprobs))
                yield {"type": "thought", **plain(result), "logprobs": None, "verdict": summary}

    def _prompt(self) -> Message:
        plan, tokenizer, spec = self._task.plan, self._model.tokenizer, self._model.spec
        assert plan.request
        return {
            "type": "prompt",
            "request": plan.request.to_dict(),
            "names": self._names,
            "layer_heads": spec.by_model_layer([layer.kv_heads for layer in spec.layers], lambda: 0),
            "windows": spec.by_model_layer([layer.window for layer in spec.layers], lambda: None),
            "context_ids": plan.prompt.context,
            "question_ids": plan.prompt.question,
            "pieces": pieces(tokenizer, plan.prompt.context + plan.prompt.question),
            **prompt_view(self._model, plan),
        }

    def _event(self, event: Started | Step | Finished, plan: Plan, slider: float | None, columns: list[int]) -> Message:
        match event:
            case Started():
                run = uuid.uuid4().hex
                self._attention = self._session.log_attention(run)
                drawn = [
                    {"size": one.size, "kept": pack(np.packbits(one.kept)), **lane_view(one)} for one in event.lanes
                ]
                return start_message([lane.lane for lane in plan.lanes], drawn, plan.end, slider, columns, run)
            case Step():
                self._attention.add(event)
                return {"type": "step", "ratio": event.new_ratio, "tokens": list(map(self._token, event.tokens))}
            case Finished():
                return finished_message(event.report, [self._names[column] for column in columns])

    def _token(self, token: Token) -> Message:
        fields = {name: getattr(token, name) for name in ("lane", "text", "logprob", "kl", "departs")}
        return fields | {"lost": token.attention_lost} | token_view(self._model, token)


def _why_recompressed(model: Model, plan: Plan) -> str:
    if plan.request and plan.request.question_visible:
        return "The question is compressed with the context, so the context was compressed again."
    if model.decoder.rotary and model.decoder.rotary.follows_length:
        return "This model's positions depend on the prompt's length, so the context was compressed again."
    return "The server no longer had the caches in memory, so it compressed the context again in the same way."


def _point(point: Point) -> Message:
    return {**plain(point), "name": point.lane.label, "line": line_name(point.lane)}
