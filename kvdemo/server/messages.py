"""A task's results as the messages that the page reads. Arrays travel as little-endian base64.

A run sends `prompt`, `start`, a `step` per new token and `finished`. Each `rung` holds a whole slider run,
from `start` on. web/types.d.ts lists every field.
"""

import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvdemo.engine.plan import Plan
from kvdemo.engine.recorder import lane_view, pack, prompt_view
from kvdemo.models.model import Model
from kvdemo.models.text_stream import label, pieces
from kvdemo.schema.events import Finished, LaneStart, Progress, Started, Step, Token
from kvdemo.schema.lane import Lane
from kvdemo.schema.report import Report
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.slider_runs import SliderRun
from kvdemo.server.tasks.task import Result, Task
from kvdemo.studies import few_shot
from kvdemo.studies.lane_timing import Alone
from kvdemo.studies.sweep import Point, Sweep
from kvdemo.validation import plain
from kvdemo.verdicts.judge import verdict
from kvdemo.viz.page_data import lane_facts

Message = dict[str, Any]


class Encoder:
    """It also keeps each run's attention by layer and head in the session, for the page to ask for."""

    def __init__(self, model: Model, task: Task, session: Session) -> None:
        self._model, self._task, self._session = model, task, session
        self._thoughts: list[few_shot.Thought] = []

    def __call__(self, result: Result) -> Iterator[Message]:
        plan, slider_runs = self._task.plan, self._task.slider_runs
        match result:
            case Started():
                yield self._prompt()
                if slider_runs:
                    yield {"type": "ladder", "ratios": slider_runs.ratios, "note": slider_runs.note}
                yield self._event(result, plan)
            case Finished() if self._task.follow_up and not result.report.timing["prefill_reused"]:
                yield {"type": "recompressed", "text": _why_recompressed(self._model, plan)}
                yield self._event(result, plan)
            case Step() | Finished():
                yield self._event(result, plan)
            case SliderRun():
                messages = [
                    self._event(event, result.plan) for event in result.events if not isinstance(event, Progress)
                ]
                yield {"type": "rung", "columns": result.lanes, "messages": messages}
            case Sweep():
                points = {"full": _point(result.full), "points": list(map(_point, result.points))}
                yield {"type": "sweep", **plain(result), **points}
            case Alone():
                yield {"type": "alone", **plain(result), "name": plan.lanes[result.lane].lane.label}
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
            "layer_heads": spec.by_model_layer([layer.kv_heads for layer in spec.layers], lambda: 0),
            "windows": spec.by_model_layer([layer.window for layer in spec.layers], lambda: None),
            "context_ids": plan.prompt.context,
            "question_ids": plan.prompt.question,
            "pieces": pieces(tokenizer, plan.prompt.context + plan.prompt.question),
            **prompt_view(self._model, plan),
        }

    def _event(self, event: Started | Step | Finished, plan: Plan) -> Message:
        match event:
            case Started():
                run = uuid.uuid4().hex
                self._attention = self._session.log_attention(run)
                lanes = list(map(_lane, [lane.lane for lane in plan.lanes], event.lanes))
                return {"type": "start", "id": run, "end": plan.end, "lanes": lanes}
            case Step():
                self._attention.add(event)
                return {"type": "step", "ratio": event.new_ratio, "tokens": list(map(self._token, event.tokens))}
            case Finished():
                return _finished(event.report)

    def _token(self, token: Token) -> Message:
        assert token.frame
        return {
            "lane": token.lane,
            "text": token.text,
            "label": label(self._model.tokenizer, token.id),
            "logprob": token.logprob,
            "kl": token.kl,
            "lost": token.attention_lost,
            "departs": token.departs,
            "flips": pack(token.frame.flips),
            "attention": pack(token.frame.mean),
        }


def _why_recompressed(model: Model, plan: Plan) -> str:
    if plan.request and plan.request.question_visible:
        return "The question is compressed with the context, so the context was compressed again."
    if model.decoder.rotary and model.decoder.rotary.follows_length:
        return "This model's positions depend on the prompt's length, so the context was compressed again."
    return "The server no longer had the caches in memory, so it compressed the context again in the same way."


def _lane(spec: Lane, lane: LaneStart) -> Message:
    return {
        "spec": plain(spec),
        **lane_facts(spec),
        "size": lane.size,
        "kept": pack(np.packbits(lane.kept)),
        **lane_view(lane),
    }


def _finished(report: Report) -> Message:
    """The report, less the prompt and the masks: the page has those already."""
    whole = report.to_dict()
    for lane in whole["lanes"]:
        del lane["kept"], lane["final_kept"]
    return {
        "type": "finished",
        "results": {name: whole[name] for name in ("timing", "lanes", "context_bytes", "full_cache_bytes", "windows")},
        "ratio_changes": whole["request"]["ratio_changes"],
        "verdict": plain(verdict(report)),
    }


def _point(point: Point) -> Message:
    return {**plain(point), "name": point.lane.label}
