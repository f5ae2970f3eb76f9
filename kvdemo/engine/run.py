"""One request from prefill to report. A batch supplies the logits of its decoding steps."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.cache.reference import ReferenceCache
from kvdemo.engine import forward
from kvdemo.engine.context import Context, prefill
from kvdemo.engine.controls import Controls
from kvdemo.engine.footprint import lane_room, reference_rows
from kvdemo.engine.forward import Cache, Feed, Forward
from kvdemo.engine.lane import LaneState
from kvdemo.engine.measure import measure_lanes
from kvdemo.engine.prompt import Job
from kvdemo.engine.pruned import Pruned
from kvdemo.engine.sampling import Sampler
from kvdemo.engine.watch import Watcher
from kvdemo.errors import KVDemoError
from kvdemo.events import Event, Started, Step, Token
from kvdemo.models.model import Model
from kvdemo.models.text_stream import TextStream, pieces
from kvdemo.report import Report
from kvdemo.request import Lane, RatioChange
from kvdemo.sizes import GROUP
from kvdemo.strategies import Budget

BLOCK_TOKENS = 512  # rows × tokens in one pass over the question


class Run:
    def __init__(
        self,
        model: Model,
        job: Job,
        controls: Controls | None = None,
        watcher: Watcher | None = None,
        context: Context | None = None,
    ) -> None:
        """An earlier run's `context` saves the prefill if it serves. A `watcher` adds the page's data to events."""
        self.model, self.job, self.request = model, job, job.request
        self.controls = controls or Controls()
        self.context = context if context and context.serves(model, job) else None
        self.lanes: list[LaneState] = []
        self.reference: ReferenceCache | None = None
        self.seen = len(job.prompt.context)
        self.index = 0  # of the next new token
        self._live = controls is not None or bool(self.request.ratio_changes)
        self._watcher = watcher
        # A captured step must keep its shapes: rows are then neither shared nor dropped.
        self._fixed = forward.capturer(model.decoder.device) is not None
        self._sampler = Sampler(self.request, model.decoder.device)
        self._scripted = {change.step: change.ratio for change in self.request.ratio_changes}
        self._applied: list[RatioChange] = []
        self._dial: float | None = None  # the controls' ratio, when last read
        self._new_ratio: float | None = None
        self._step_seconds: list[float] = []
        self.timing: dict[str, Any] = {"prefill_reused": self.context is not None, "mode": "eager", "shared_with": 0}

    @property
    def running(self) -> list[LaneState]:
        return [lane for lane in self.lanes if not lane.finish]

    @property
    def _stepping(self) -> list[LaneState]:
        return self.lanes if self._fixed else self.running

    def start(self, memory: Memory) -> Iterator[Event]:
        """Read and prune the context, read the question, and choose the first token."""
        self._began = time.perf_counter()
        if not self.context:
            strategies = [lane.build() for lane in self.request.lanes]
            self.context = (yield from prefill(self.model, self.job, strategies, memory, self.controls))[0]
        context = self.context
        self.timing["prefill_s"] = self._elapsed()
        if rows := reference_rows(self.request):
            room, record = self.job.end - self.seen, self.request.drift or self._watcher is not None
            self.reference = ReferenceCache(
                self.model.geometry, context.keys, context.values, room, rows, memory, record, self._fixed
            )
        for spec in self.request.lanes:
            self.controls.check()
            self.lanes.append(self._open_lane(spec, context, memory))
        if self._watcher:
            yield Started([self._watcher.start(lane, context) for lane in self.lanes])
        self._follow_ratio()
        question, packed = self.job.prompt.question, any(lane.strategy.storage_bits for lane in self.lanes)
        while True:
            self.controls.check()
            length = min(len(question), BLOCK_TOKENS // max(4, len(self.lanes)))
            if packed:
                length = min(length, GROUP - self.seen % GROUP)
            block, question = question[:length], question[length:]
            caches = self._caches()
            feeds = [Feed(caches, [block] * len(caches), self.seen, context.rope)]
            logits = Forward(self.model.decoder, feeds, logits=not question)(feeds)
            if not question:
                break
            self._absorb(length, evicting=False)
        step = self.advance(logits, length)
        self.timing["first_token_s"] = self._elapsed()
        yield step

    def _open_lane(self, spec: Lane, context: Context, memory: Memory) -> LaneState:
        strategy, geometry = spec.build(), self.model.geometry
        analysis = context.analyses[strategy]
        pruned, kept = None, torch.ones((geometry.layers, geometry.kv_heads, self.seen), dtype=torch.bool)
        if strategy.name != "full":
            part = memory.part(lane_room(self.model, self.job, strategy))
            live = self._live and strategy.follows_ratio
            pruned = Pruned(self.model, self.job, strategy, analysis, part, live, self._watcher is not None)
            kept = pruned.prune(Budget(spec.ratio or 0.0, spec.budget), self.controls.check)
        text = TextStream(self.model.tokenizer, self.job.prompt.question)
        row = 0 if pruned is None or self.request.drift else None
        storage = strategy.storage(geometry.head_dim)
        return LaneState(spec, strategy, storage, pruned, kept, text, analysis.details, row, spec.ratio)

    def feed(self) -> Feed:
        """Apply any change of ratio, and say what the next decoding step reads."""
        assert self.context
        self._step_began = time.perf_counter()
        self._follow_ratio()
        lanes = self._stepping
        shared = {lane.reference_row: lane.tokens[-1].id for lane in lanes if lane.reference_row is not None}
        tokens = [shared[row] for row in range(len(shared))] + [lane.tokens[-1].id for lane in lanes if lane.pruned]
        return Feed(self._caches(), [[token] for token in tokens], self.seen, self.context.rope)

    def _caches(self) -> list[Cache]:
        own: list[Cache] = [lane.pruned.cache for lane in self._stepping if lane.pruned]
        return [self.reference, *own] if self.reference and self.reference.rows else own

    def _follow_ratio(self) -> None:
        ratio = self._scripted.get(self.index)
        if (dial := self.controls.ratio) is not None and dial != self._dial:
            ratio = self._dial = dial
        moved = [lane for lane in self.running if lane.movable and ratio is not None and lane.ratio != ratio]
        self._new_ratio = ratio if moved else None
        if ratio is not None and moved:
            self._applied.append(RatioChange(self.index, ratio))
            for lane in moved:
                assert lane.pruned
                lane.pruned.prune(Budget(ratio))
                lane.ratio = ratio

    def _absorb(self, length: int, evicting: bool = True) -> None:
        self.seen += length
        for lane in self._stepping:
            if lane.pruned:
                lane.pruned.absorb(length, evicting)

    def advance(self, logits: Tensor, length: int = 1) -> Step:
        """Turn a pass's logits [row, vocabulary] into each lane's next token."""
        lanes, watcher, request = self._stepping, self._watcher, self.request
        forced = request.forced_ids[self.index] if request.forced_ids else None
        measured = measure_lanes(lanes, self.reference, logits, self._sampler, forced, request.drift)
        if watcher:
            for lane in self.running:
                watcher.look(lane, self.reference)
        self._absorb(length)
        rows = dict(zip(lanes, measured.tolist(), strict=True))  # the step's one wait for the device
        full = next((row[0] for lane, row in rows.items() if not lane.pruned and not lane.finish), None)
        tokens = []
        for lane in self.running:
            token, logprob, choice, reference_choice, kl, lost = rows[lane]
            if not math.isfinite(logprob):
                raise KVDemoError(f"The model's output under {lane.strategy.name} is not a number. Try float32.")
            if not request.drift:  # the full lane, if there is one, still shows where a lane departs
                reference_choice = choice if full is None or forced is not None else full
            lane.tokens.append(
                Token(
                    lane=self.lanes.index(lane),
                    id=int(token),
                    text=lane.text.push(int(token)),
                    logprob=logprob,
                    kl=kl if request.drift else None,
                    attention_lost=lost if request.drift else None,
                    departs=choice != reference_choice and not lane.departed,
                    cache_bytes=lane.pruned.cache.store.nbytes if lane.pruned else self._full_bytes,
                )
            )
            frame = watcher.frame(lane, self.seen) if watcher else None
            tokens.append(dataclasses.replace(lane.tokens[-1], frame=frame))
            if int(token) in self.model.eos and not request.ignore_eos and forced is None:
                lane.close("eos", self.seen)
            elif self.index + 1 == request.steps:
                lane.close("length", self.seen)
        self._regroup()
        if self.index:
            self._step_seconds.append(time.perf_counter() - self._step_began)
        self.index += 1
        return Step(self.index - 1, tokens, self._new_ratio)

    def _regroup(self) -> None:
        """Lanes that have written the same tokens share a row of the full cache."""
        if not self.reference or not self.running or (self._fixed and self.index):
            return
        groups: dict[tuple[int, int], list[LaneState]] = {}
        for number, lane in enumerate(self._stepping):
            if lane.reference_row is not None:
                groups.setdefault((lane.reference_row, number if self._fixed else lane.tokens[-1].id), []).append(lane)
        firsts = {row: key for key in reversed(groups) for row in key[:1]}
        order = [firsts[row] for row in sorted(firsts)]  # rows that go on keep their place where they can
        order += [key for key in groups if key not in order]
        self.reference.regroup([row for row, _ in order])
        for row, key in enumerate(order):
            for lane in groups[key]:
                lane.reference_row = row

    def note_step(self, mode: str, others: int) -> None:
        """Record how a step ran, and how many other requests shared it."""
        if mode != "eager":
            self.timing["mode"] = mode
        self.timing["shared_with"] = max(others, self.timing["shared_with"])

    def release(self) -> None:
        """Free the lanes' storage; the context stays."""
        self.lanes, self.reference, self._watcher = [], None, None

    def stop(self) -> None:
        for lane in self.running:
            lane.close("stopped", self.seen)

    @property
    def _full_bytes(self) -> int:
        if self.reference:
            return self.reference.row_bytes
        return self.model.geometry.cache_bytes(self.job.end, self.model.decoder.dtype)

    def _elapsed(self) -> float:
        if self.model.decoder.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - self._began

    def report(self) -> Report:
        assert self.context
        prompt, decoder, steps = self.job.prompt, self.model.decoder, self._step_seconds
        timing = self.timing | {
            "decode_s": sum(steps),
            "step_ms": 1000 * statistics.median(steps) if steps else None,
            "total_s": self._elapsed(),
            "device": decoder.device.type,
            "dtype": str(decoder.dtype).removeprefix("torch."),
            "kernel": decoder.head.kernel,
        }
        changes = {change.step: change for change in [*self.request.ratio_changes, *self._applied]}
        return Report(
            request=self.request.replace(ratio_changes=[changes[step] for step in sorted(changes)]),
            context_ids=prompt.context,
            question_ids=prompt.question,
            timing=timing,
            lanes=[lane.report(self.request.drift) for lane in self.lanes],
            prompt_pieces=pieces(self.model.tokenizer, prompt.context + prompt.question),
            context_bytes=self.context.nbytes + sum(lane.pruned.spare_bytes for lane in self.lanes if lane.pruned),
            full_cache_bytes=self._full_bytes,
        )
