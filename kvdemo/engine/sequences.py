"""Checkpoints that read on in step. Both a run and transformers' `generate` decode through this."""

from collections.abc import Callable

from kvdemo.cache.memory import Memory
from kvdemo.cache.shared_prefix import SharedPrefixCache
from kvdemo.engine.checkpoint import Checkpoint, Room
from kvdemo.engine.growth import catch_up, is_due
from kvdemo.engine.model_runner import LONGEST_PASS, Cache, Feed, Forward, Output
from kvdemo.engine.position_limit import sinks_lag, with_sinks_moved
from kvdemo.models.decoder import Decoder, Positioning
from kvdemo.steps import Steps

GROWTH = 256  # a cache makes room for this many new tokens at a time


class Sequences:
    """Each is a row of the batch. The rows of the full cache, if there is a `reference`, come first."""

    positioning: Positioning

    def __init__(self, decoder: Decoder, seen: int, prompt_end: int, end: int, memory: Memory) -> None:
        """They have `seen` that many tokens, and will see at most `end`. Static memory is all taken at once."""
        self._decoder, self._end, self.seen = decoder, end, seen
        self.room = Room(prompt_end, end if memory.static else min(end, prompt_end + GROWTH), memory)
        self.checkpoints: list[Checkpoint] = []
        self.reference: SharedPrefixCache | None = None
        self.drift = False  # whether the reference keeps each pass's attention
        self.traced = False  # whether every cache does, with its peaks
        self.on_pass: Callable[[Output], None] = lambda output: None
        self._fed: list[list[int]] = []

    @property
    def caches(self) -> list[Cache]:
        compressed: list[Cache] = [checkpoint.cache for checkpoint in self.checkpoints]
        return [self.reference, *compressed] if self.reference and self.reference.rows else compressed

    @property
    def is_full(self) -> bool:
        return self.seen == self.room.horizon

    def grow(self) -> Steps[None]:
        self.room = self.room._replace(horizon=min(self._end, max(self.seen, self.room.prompt_end) + GROWTH))
        if self.reference:
            self.reference.grow(self.room.horizon)
        for checkpoint in self.checkpoints:
            checkpoint.grow(self.room)
            yield

    def upkeep(self, length: int = 1) -> Steps[None] | None:
        """What must come before a pass of `length` tokens: compacting, moving the sinks, and making room."""
        compacting = [one for one in self.checkpoints if self.seen >= self.room.prompt_end and is_due(one)]
        moving = [one for one in self.checkpoints if sinks_lag(one, self.seen + length)]
        return self._upkeep(compacting, moving) if compacting or moving or self.is_full else None

    def _upkeep(self, compacting: list[Checkpoint], moving: list[Checkpoint]) -> Steps[None]:
        for checkpoint in compacting:
            checkpoint.become((yield from catch_up(self._decoder, checkpoint)), self.room)
        for checkpoint in moving:
            checkpoint.become((yield from with_sinks_moved(self._decoder, checkpoint)), self.room)
        if self.is_full:
            yield from self.grow()

    def feed(self, tokens: list[list[int]]) -> Feed:
        """One pass over `tokens` [row][length], which `commit` ends."""
        caches, self._fed = self.caches, tokens
        recording = [self.drift and cache is self.reference for cache in caches]
        return Feed(caches, tokens, self.seen, self.positioning, recording, self.traced)

    def read(self, tokens: list[list[int]]) -> Steps[Output]:
        """Feed any number of `tokens` [row][length]. The last pass is left to be committed."""
        while True:
            limits = [checkpoint.cache.encoding.longest_pass(self.seen) for checkpoint in self.checkpoints]
            length = min(max(1, LONGEST_PASS * 4 // max(4, len(tokens))), *filter(None, limits), len(tokens[0]))
            yield from self.upkeep(length) or ()
            feeds, tokens = [self.feed([row[:length] for row in tokens])], [row[length:] for row in tokens]
            [output] = yield from Forward(self._decoder, feeds, logits=0 if tokens[0] else 1).run(feeds)
            if not tokens[0]:
                return output
            self.commit(output)

    def commit(self, output: Output) -> None:
        """Keep the pass's entries. From the prompt's end on, each policy then evicts."""
        self.seen += output.length
        self.on_pass(output)
        for checkpoint, ids in zip(self.checkpoints, self._fed[len(self._fed) - len(self.checkpoints) :], strict=True):
            checkpoint.ids += ids
            checkpoint.cache.commit()
            if eviction := checkpoint.eviction:
                eviction.note_queries(checkpoint.cache, output.queries[checkpoint.cache])
                if self.seen >= self.room.prompt_end:
                    eviction.apply(checkpoint.cache)
