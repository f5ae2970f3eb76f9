"""A run's events as the messages that the page reads."""

import uuid
from collections.abc import Iterator

import numpy as np

from kvdemo.api.recorder import lane_view, pack, prompt_view, token_view
from kvdemo.engine.plan import Plan
from kvdemo.models.model import Model
from kvdemo.models.text_stream import pieces
from kvdemo.schema.events import Event, Finished, Progress, Started, Step, Token
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.slider_runs import SliderRun, SliderRuns
from kvdemo.verdicts.names import lane_names
from kvdemo.viz.page_messages import Message, finished_message, prompt_message, start_message


class RunMessages:
    """It also keeps each run's attention by layer and head in the session, for the page to ask for."""

    def __init__(
        self, model: Model, plan: Plan, slider: float | None, slider_runs: SliderRuns | None, session: Session
    ) -> None:
        self._model, self._plan, self._slider, self._slider_runs = model, plan, slider, slider_runs
        self._session = session
        self._names = lane_names([lane.lane for lane in plan.lanes], on_slider=True)

    def __call__(self, result: Event | SliderRun) -> Iterator[Message]:
        if isinstance(result, Started):
            yield self._prompt()
            if self._slider_runs:
                yield {"type": "slider_ratios", "ratios": self._slider_runs.ratios, "note": self._slider_runs.note}
        if isinstance(result, SliderRun):
            messages = [
                self._event(event, result.plan, result.ratio, result.lanes)
                for event in result.events
                if not isinstance(event, Progress)
            ]
            yield {"type": "slider_run", "messages": messages}
        elif not isinstance(result, Progress):
            yield self._event(result, self._plan, self._slider, list(range(len(self._plan.lanes))))

    def _prompt(self) -> Message:
        plan, prompt, spec = self._plan, self._plan.prompt, self._model.spec
        assert plan.request
        texts = pieces(self._model.tokenizer, prompt.context + prompt.question)
        return prompt_message(
            plan.request,
            self._names,
            layer_heads=spec.by_model_layer([layer.kv_heads for layer in spec.layers], lambda: 0),
            windows=spec.by_model_layer([layer.window for layer in spec.layers], lambda: None),
            context_ids=prompt.context,
            question_ids=prompt.question,
            pieces=texts,
            **prompt_view(self._model, plan, texts),
        )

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
