"""The one path: prefill, compress, then decode from the checkpoints. The scheduler supplies each step's logits."""

import dataclasses
import math
from collections.abc import Callable

import torch

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import Prefix, SharedPrefixCache
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.analyse import prefill
from kvdemo.engine.checkpoint import Checkpoint, Compression
from kvdemo.engine.compress import describe
from kvdemo.engine.context import Context, prefilled
from kvdemo.engine.controls import Controls
from kvdemo.engine.drift import DriftMeter, Measurement
from kvdemo.engine.graphs import captures
from kvdemo.engine.growth import compress_context
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.lane_state import Holding, LaneState
from kvdemo.engine.model_runner import Feed, Output
from kvdemo.engine.peak_bytes import full_cache_bytes, lane_bytes, reference_rows
from kvdemo.engine.plan import Plan
from kvdemo.engine.ratio_change import RatioSchedule, Recompressor
from kvdemo.engine.sampler import Sampler
from kvdemo.engine.sequences import Sequences
from kvdemo.engine.timer import Timing
from kvdemo.engine.tracer import Tracer
from kvdemo.errors import KVDemoError
from kvdemo.models.model import Model
from kvdemo.models.text_stream import StoppingStream, TextStream
from kvdemo.schema.events import LaneFrame, Started, Step, Token
from kvdemo.steps import Steps


class Run:
    """`start` gives the first token. Each later one takes `preparation`, if there is any, `feed` and `advance`."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        controls: Controls | None = None,
        tracer: Tracer | None = None,
        start: Context | Checkpoint | None = None,
        keep: Callable[[LanePlan], bool] = lambda lane: False,
    ) -> None:
        """To `start` from a context saves the prefill, if it serves. A checkpoint stands for a plan's only lane.

        The context keeps the checkpoints of the lanes to `keep`, for other questions. A `tracer` adds to the events.
        """
        self.model, self.plan, self.controls = model, plan, controls or Controls()
        self.context = start if isinstance(start, Context) and start.serves(model, plan) else None
        self.schedule = RatioSchedule(plan.ratio_changes, self.controls)
        self.timing = Timing(model, prefill_reused=self.context is not None)
        self.meter = DriftMeter(None, plan.drift)
        self.lanes: list[LaneState] = []
        self.context_bytes = 0
        self.index = 0  # of the next new token
        self._checkpoint = start if isinstance(start, Checkpoint) else None
        self._tracer, self._keep = tracer, keep
        # A captured step must keep its shapes: rows are then neither shared nor dropped.
        self._fixed = captures(model.decoder) is not None
        self._sampler = Sampler(plan.decoding, plan.prompt.context + plan.prompt.question, model.decoder.device)
        self._new_ratio: float | None = None  # set from a change of ratio until the token that follows it
        self._before_change: dict[LaneState, Holding] = {}  # for that same time, in case the run is stopped in it

    @property
    def running(self) -> list[LaneState]:
        return [lane for lane in self.lanes if not lane.finish]

    @property
    def seen(self) -> int:
        return self.sequences.seen

    @property
    def _stepping(self) -> list[LaneState]:
        return self.lanes if self._fixed else self.running

    def start(self, memory: Memory) -> Steps[None]:
        """All that comes before the first token, and that token."""
        model, plan, prompt = self.model, self.plan, self.plan.prompt
        self.timing.start()
        model.check_unchanged()
        self.sequences = sequences = Sequences(model.decoder, len(prompt.context), prompt.length, plan.end, memory)
        if self._checkpoint:
            sequences.positioning = self._checkpoint.positioning
            self._add_lane(plan.lanes[0], self._checkpoint.fork(sequences.room))
        else:
            yield from self._prefill_and_compress(memory)
        sequences.drift, sequences.traced = plan.drift, self._tracer is not None
        sequences.on_pass = self._note
        self._regroup()
        yield from self.preparation() or ()
        first = self.advance((yield from sequences.read([prompt.question] * len(sequences.caches))))
        self.timing.mark("first_token_s")
        yield first

    def _prefill_and_compress(self, memory: Memory) -> Steps[None]:
        model, plan, sequences = self.model, self.plan, self.sequences
        if not self.context:
            exact = bool(self._tracer or reference_rows(plan) or prefilled(plan.recipes, plan.prompt))
            place = memory if plan.reads_context else Memory(memory.device)
            steps = prefill(model, plan.prompt, plan.decoding.seed, plan.recipes, place, self.controls, exact)
            self.context = (yield from steps)[0]
        self.timing.mark("prefill_s")
        context, sequences.positioning = self.context, self.context.full.positioning
        if rows := reference_rows(plan):
            nothing = [Prefix.empty(group, 0, model.decoder.dtype, memory) for group in model.spec.groups]
            prefixes, horizon = context.full.fresh[0] if context.n else nothing, sequences.room.horizon
            sequences.reference = SharedPrefixCache(model.spec, prefixes, context.full.state, rows, horizon, memory)
            self.meter.reference = sequences.reference
        for lane in plan.lanes:
            yield from self._compress(context, lane)
        if self._tracer:
            yield Started((yield from self._tracer.start(self.lanes, context, model.decoder.device)))
        self.context_bytes = context.nbytes
        if memory.static and not plan.reads_context:  # it was working memory, which the next run's prefill needs
            self.context = None

    def _compress(self, context: Context, plan: LanePlan) -> Steps[None]:
        decoder, space = self.model.decoder, self.sequences.room
        if plan.is_full:
            self._add_lane(
                plan, describe(context, plan.recipe, Allocation(self.model.spec, context, plan.recipe, plan.target))
            )
            return
        if space.memory.static:  # which ends with the run, so nothing can be kept
            space = space._replace(memory=space.memory.part(lane_bytes(self.model, self.plan, plan)))
        elif self._keep(plan) and plan.key not in context.checkpoints:
            steps = compress_context(decoder, context, plan)
            context.checkpoints[plan.key] = yield from context.stopwatch.timed(plan.key, steps)
        kept = context.checkpoints.get(plan.key)
        lane = self._add_lane(
            plan, kept.fork(space) if kept else (yield from compress_context(decoder, context, plan, space))
        )
        if self.plan.may_move(plan):
            lane.recompressor = Recompressor(decoder, context, plan)

    def _add_lane(self, plan: LanePlan, start: Checkpoint | Compression) -> LaneState:
        checkpoint, compression = (start, start.compression) if isinstance(start, Checkpoint) else (None, start)
        text = StoppingStream(TextStream(self.model.tokenizer, self.plan.prompt.question), self.plan.decoding.stop)
        lane = LaneState(plan, compression, text, plan.lane.slider, checkpoint)
        lane.reference_row = 0 if self.meter.reference and (plan.is_full or self.plan.drift) else None
        self.lanes.append(lane)
        return lane

    def _regroup(self) -> None:
        self.sequences.checkpoints = [lane.checkpoint for lane in self._stepping if lane.checkpoint]

    def _note(self, output: Output) -> None:
        for lane in self._stepping:
            if lane.recompressor and lane.checkpoint:
                lane.recompressor.note(output.entries[lane.checkpoint.cache], self.seen)

    def preparation(self) -> Steps[None] | None:
        """The work that must come before the next pass: following a change of ratio, and the caches' upkeep."""
        ratio = self.schedule.due(self.index)
        moved = [lane for lane in self.running if lane.recompressor and ratio not in (None, lane.ratio)]
        return self._change_ratio(ratio, moved) if ratio is not None and moved else self.sequences.upkeep()

    def _change_ratio(self, ratio: float, moved: list[LaneState]) -> Steps[None]:
        if self.sequences.is_full:
            yield from self.sequences.grow()
        self._new_ratio, self._before_change = ratio, {lane: self._holding(lane) for lane in moved}
        for lane in moved:
            assert lane.recompressor and lane.checkpoint
            lane.ratio = ratio
            yield from lane.recompressor.recompress(lane.checkpoint, lane.plan.target_at(ratio), self.sequences.room)
        yield from self.sequences.upkeep() or ()

    def feed(self) -> Feed:
        """What the next decoding step reads."""
        latest = [lane.tokens[-1].id for lane in self._stepping if lane.checkpoint]
        return self.sequences.feed([[token] for token in self.meter.tokens(self._stepping) + latest])

    def advance(self, output: Output) -> Step:
        """Turn a pass's logits into each lane's next token."""
        lanes, decoding = self._stepping, self.plan.decoding
        forced = decoding.forced_ids[self.index] if decoding.forced_ids else None
        if self._tracer:
            self._tracer.look(self.running, self.meter.reference, self.seen + output.length - 1)
        measured = dict(zip(lanes, self.meter.measure(lanes, output.logits, self._sampler, forced), strict=True))
        self.sequences.commit(output)
        running = self.running
        frames = self._tracer.frames(running, self.seen) if self._tracer else [None] * len(running)
        tokens = [self._write(lane, measured[lane], frame) for lane, frame in zip(running, frames, strict=True)]
        event = Step(self.index, tokens, self._new_ratio)
        if self._new_ratio is not None:
            self.schedule.changes[self.index] = self._new_ratio
        self._new_ratio, self._before_change = None, {}
        if self.running and not (self._fixed and self.index):
            self.meter.regroup(self._stepping, share=not self._fixed)
        self._regroup()
        self.index += 1
        return event

    def _write(self, lane: LaneState, measured: Measurement, frame: LaneFrame | None) -> Token:
        if not math.isfinite(measured.logprob):
            raise KVDemoError(f"The model's output under {lane.plan.lane.strategy} is not a number. Try float32.")
        decoding = self.plan.decoding
        ended = measured.token in self.model.eos and not (decoding.ignore_eos or decoding.forced_ids)
        last = ended or self.index + 1 == decoding.steps
        token = Token(
            lane=self.lanes.index(lane),
            id=measured.token,
            text=lane.text.push(measured.token, last),
            logprob=measured.logprob,
            kl=measured.kl,
            attention_lost=measured.attention_lost,
            departs=measured.departs and not lane.departed,
            cache_bytes=lane.checkpoint.cache.nbytes if lane.checkpoint else self.full_cache_bytes,
        )
        lane.tokens.append(token)
        lane.departed |= measured.departs
        self._sampler.note(token.id)
        if last or lane.text.stopped:
            lane.finish = "stop" if lane.text.stopped else "eos" if ended else "length"
            lane.final = self._holding(lane)
        return dataclasses.replace(token, frame=frame) if frame else token

    def _holding(self, lane: LaneState) -> Holding:
        if lane.checkpoint:
            cache = lane.checkpoint.cache
            return Holding(cache.held(self.seen), cache.held_bytes_from(0), cache.index_bytes)
        spec = self.model.spec
        return Holding(
            torch.from_numpy(spec.full_mask(self.seen)), torch.tensor(spec.cache_bytes(self.seen, NUMBER_BYTES)), 0
        )

    @property
    def full_cache_bytes(self) -> int:
        """What is allocated for a `full` lane, or would be."""
        return full_cache_bytes(self.model, self.plan, self.sequences.room.horizon)

    def stop(self) -> None:
        for lane in self.running:
            lane.finish, lane.final = "stopped", self._before_change.get(lane) or self._holding(lane)

    def release(self) -> None:
        """Free the lanes' storage; the context stays."""
        self.lanes, self.meter.reference, self._tracer, self._before_change = [], None, None, {}
        self._checkpoint = None
        vars(self).pop("sequences", None)
