"""One plan from its prefill to its last token. The scheduler supplies the logits of its decoding steps."""

import dataclasses
import math

import torch

from kvdemo.cache.allocator import Memory
from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.engine import step
from kvdemo.engine.analysis import Context, analyse
from kvdemo.engine.compression import Compressor
from kvdemo.engine.controls import Controls
from kvdemo.engine.drift import DriftMeter, Measurement
from kvdemo.engine.lane import Holding, LaneState
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.memory import GROWTH, full_cache_bytes, lane_bytes, reference_rows
from kvdemo.engine.plan import Plan
from kvdemo.engine.ratio_schedule import RatioSchedule
from kvdemo.engine.sampling import Sampler
from kvdemo.engine.step import LONGEST_PASS, Cache, Feed, Forward, Output
from kvdemo.engine.timing import Timing
from kvdemo.engine.trace import Tracer
from kvdemo.errors import KVDemoError
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.models.text_stream import TextStream
from kvdemo.schema.events import Started, Step, Token
from kvdemo.steps import Steps


class Run:
    """`start` gives the first token. Each later one takes `preparation`, if there is any, `feed` and `advance`."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        controls: Controls | None = None,
        tracer: Tracer | None = None,
        context: Context | None = None,
        keep_caches: bool = False,
    ) -> None:
        """An earlier run's `context` saves the prefill if it serves. A `tracer` adds the page's data to events.

        With `keep_caches`, the context keeps each lane's compressed cache for the runs of other questions.
        """
        self.model, self.plan, self.controls = model, plan, controls or Controls()
        self.context = context if context and context.serves(model, plan) else None
        self.schedule = RatioSchedule(plan.ratio_changes, self.controls)
        self.timing = Timing(model, prefill_reused=self.context is not None)
        self.meter = DriftMeter(None, plan.drift)
        self.lanes: list[LaneState] = []
        self.seen = len(plan.prompt.context)
        self.index = 0  # of the next new token
        self._ratio_may_change = controls is not None or bool(plan.ratio_changes)
        self._tracer, self._keep_caches = tracer, keep_caches
        # A captured step must keep its shapes: rows are then neither shared nor dropped.
        self._fixed = step.captures(model.decoder) is not None
        self._sampler = Sampler(plan.decoding, model.decoder.device)
        self._new_ratio: float | None = None  # set from a change of ratio until the token that follows it
        self._before_change: dict[LaneState, Holding] = {}  # for that same time, in case the run is stopped in it

    @property
    def running(self) -> list[LaneState]:
        return [lane for lane in self.lanes if not lane.finish]

    @property
    def _stepping(self) -> list[LaneState]:
        return self.lanes if self._fixed else self.running

    def start(self, memory: Memory) -> Steps[None]:
        """Read and compress the context, read the question, and choose the first token."""
        plan = self.plan
        self.timing.start()
        self.model.check_unchanged()
        self._memory = memory
        self.horizon = plan.end if memory.static else min(plan.end, plan.prompt.length + GROWTH)
        self.positioning = yield from self._open_lanes()
        yield from self.preparation() or ()
        first = self.advance((yield from self._read_question()))
        self.timing.mark("first_token_s")
        yield first

    def _open_lanes(self) -> Steps[Positioning]:
        model, plan, memory = self.model, self.plan, self._memory
        if not self.context:
            self.context = (yield from analyse(model, plan, plan.recipes, memory, self.controls))[0]
        self.timing.mark("prefill_s")
        if rows := reference_rows(plan):
            self.meter.reference = SharedPrefixCache(
                model.spec, self.context.prefixes, self.context.state, rows, self.horizon, memory
            )
        if self._tracer:
            wanted = {(lane.recipe, lane.budget) for lane in plan.lanes}
            self.context.compressed = {key: cache for key, cache in self.context.compressed.items() if key in wanted}
        for lane in plan.lanes:
            self.lanes.append((yield from self._open_lane(lane, self.context)))
        if self._tracer:
            yield Started((yield from self._tracer.start(self.lanes, self.context)))
        return self.context.positioning

    def _open_lane(self, plan: LanePlan, context: Context) -> Steps[LaneState]:
        memory = self._memory
        if memory.static and not plan.is_full:
            memory = memory.part(lane_bytes(self.model, self.plan, plan.recipe))
        compressor = Compressor(self.model, context, plan, memory)
        allocation, text = compressor.allocate(plan.budget), TextStream(self.model.tokenizer, self.plan.prompt.question)
        lane = LaneState(plan, allocation.keep(), allocation.size(), text, plan.lane.slider)
        lane.reference_row = 0 if plan.is_full or self.plan.drift else None
        lane.details = compressor.details(allocation)
        room = self.plan.prompt.length, self.horizon
        if (self._keep_caches and not plan.is_full) or (self._tracer and plan.recipe.refits and not memory.static):
            lane.compressed = yield from compressor.build_once(allocation, *room)
        elif not plan.is_full:
            lane.compressed = yield from compressor.build(allocation, compressor.history(None), *room)
        lane.compressor = compressor if plan.movable and self._ratio_may_change else None
        return lane

    def _read_question(self) -> Steps[Output]:
        """In as many passes as it takes. Nothing is evicted until the last."""
        question = self.plan.prompt.question
        while True:
            limits = [lane.plan.recipe.encoding.longest_pass(self.seen) for lane in self.lanes]
            length = min(LONGEST_PASS * 4 // max(4, len(self.lanes)), *filter(None, limits), len(question))
            block, question = question[:length], question[length:]
            feeds = [self._feed([block] * len(self._caches()))]
            [output] = yield from Forward(self.model.decoder, feeds, logits=0 if question else 1).run(feeds)
            if not question:
                return output
            self._commit(output, evicting=False)

    def preparation(self) -> Steps[None] | None:
        """The work that must come before the next pass: making room, and following a change of ratio."""
        ratio = self.schedule.due(self.index)
        moved = [lane for lane in self.running if lane.compressor and ratio not in (None, lane.ratio)]
        return self._prepare(ratio, moved) if moved or self.seen == self.horizon else None

    def _prepare(self, ratio: float | None, moved: list[LaneState]) -> Steps[None]:
        prompt_end = self.plan.prompt.length
        if self.seen == self.horizon:
            self.horizon = min(self.plan.end, self.seen + GROWTH)
            if self.meter.reference:
                self.meter.reference.grow(self.horizon)
            for lane in self._stepping:
                lane.compressed = lane.compressed and lane.compressed.fork(prompt_end, self.horizon, self._memory)
                yield
        if ratio is None or not moved:
            return
        self._new_ratio, self._before_change = ratio, {lane: self._holding(lane) for lane in moved}
        for lane in moved:
            assert lane.compressor and lane.compressed
            allocation, history = (
                lane.compressor.allocate(lane.plan.target_at(ratio)),
                lane.compressor.history(lane.compressed.cache),
            )
            lane.compressed, lane.ratio = None, ratio  # never hold both
            lane.compressed = yield from lane.compressor.build(allocation, history, prompt_end, self.horizon)

    def feed(self) -> Feed:
        """What the next decoding step reads."""
        own = [lane.tokens[-1].id for lane in self._stepping if lane.compressed]
        return self._feed([[token] for token in self.meter.tokens(self._stepping) + own])

    def _feed(self, tokens: list[list[int]]) -> Feed:
        caches, traced = self._caches(), self._tracer is not None
        recording = [traced or (self.plan.drift and cache is self.meter.reference) for cache in caches]
        return Feed(caches, tokens, self.seen, self.positioning, recording)

    def _caches(self) -> list[Cache]:
        own: list[Cache] = [lane.compressed.cache for lane in self._stepping if lane.compressed]
        reference = self.meter.reference
        return [reference, *own] if reference and reference.rows else own

    def _commit(self, output: Output, evicting: bool) -> None:
        self.seen += output.length
        for lane in self._stepping:
            if compressed := lane.compressed:
                if lane.compressor:
                    lane.compressor.note(output.entries[compressed.cache], compressed.cache.states[0])
                compressed.cache.commit()
                if evicting and compressed.eviction:
                    compressed.eviction.apply(compressed.cache)

    def advance(self, output: Output) -> Step:
        """Turn a pass's logits into each lane's next token."""
        lanes, decoding = self._stepping, self.plan.decoding
        forced = decoding.forced_ids[self.index] if decoding.forced_ids else None
        if self._tracer:
            self._tracer.look(self.running, self.meter.reference, self.seen + output.length - 1)
        measured = dict(zip(lanes, self.meter.measure(lanes, output.logits, self._sampler, forced), strict=True))
        self._commit(output, evicting=True)
        event = Step(self.index, [self._write(lane, measured[lane]) for lane in self.running], self._new_ratio)
        if self._new_ratio is not None:
            self.schedule.changes[self.index] = self._new_ratio
        self._new_ratio, self._before_change = None, {}
        if self.running and not (self._fixed and self.index):
            self.meter.regroup(self._stepping, share=not self._fixed)
        self.index += 1
        return event

    def _write(self, lane: LaneState, measured: Measurement) -> Token:
        if not math.isfinite(measured.logprob):
            raise KVDemoError(f"The model's output under {lane.plan.lane.strategy} is not a number. Try float32.")
        token = Token(
            lane=self.lanes.index(lane),
            id=measured.token,
            text=lane.text.push(measured.token),
            logprob=measured.logprob,
            kl=measured.kl,
            attention_lost=measured.attention_lost,
            departs=measured.departs and not lane.departed,
            cache_bytes=lane.compressed.cache.nbytes if lane.compressed else self.full_cache_bytes,
        )
        lane.tokens.append(token)
        lane.departed |= measured.departs
        decoding = self.plan.decoding
        if token.id in self.model.eos and not (decoding.ignore_eos or decoding.forced_ids):
            lane.finish, lane.final = "eos", self._holding(lane)
        elif self.index + 1 == decoding.steps:
            lane.finish, lane.final = "length", self._holding(lane)
        return dataclasses.replace(token, frame=self._tracer.frame(lane, self.seen)) if self._tracer else token

    def _holding(self, lane: LaneState) -> Holding:
        if lane.compressed:
            cache = lane.compressed.cache
            return Holding(cache.held(self.seen).cpu(), cache.held_bytes, cache.index_bytes)
        spec = self.model.spec
        return Holding(torch.from_numpy(spec.full_mask(self.seen)), spec.cache_bytes(self.seen, NUMBER_BYTES), 0)

    @property
    def full_cache_bytes(self) -> int:
        """What is allocated for a `full` lane, or would be."""
        return full_cache_bytes(self.model, self.plan, self.horizon)

    def stop(self) -> None:
        for lane in self.running:
            lane.finish, lane.final = "stopped", self._before_change.get(lane) or self._holding(lane)

    def release(self) -> None:
        """Free the lanes' storage; the context stays."""
        self.lanes, self.meter.reference, self._tracer, self._before_change = [], None, None, {}
