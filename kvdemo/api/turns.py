"""One turn of a conversation about a kept cache, for a chat and for the server alike.

Each turn renders the whole conversation, and reads only what is new. A template may write an earlier turn differently
once another follows it, and an answer's text may encode to other ids than were generated. The turn then goes back to a
state that still holds, and reads on from there. The document itself is never read again.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvdemo.api.cache_info import CacheInfo
from kvdemo.api.first_checkpoint import compressed
from kvdemo.cache.formats.kivi import KiviKeys
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.kept_cache import held_to, least_bytes, read_on, read_turns, turn_tokens
from kvdemo.engine.plan import Decoding, Plan, check_lanes, token_limit
from kvdemo.engine.position_limit import require_length, require_room, require_span, span
from kvdemo.errors import RequestError, brief
from kvdemo.models.conversation import Encoded, encode_conversation
from kvdemo.models.prompt import Prompt, check_ids, closing_ids, frame, refuse_huge, shared_length
from kvdemo.schema.messages import Asked, Message
from kvdemo.steps import Steps


@dataclass(frozen=True)
class Turn:
    """A turn that has been encoded and checked. No work has been done for it yet."""

    encoded: Encoded
    earlier: int  # how many of its ids come before the new messages
    decoding: Decoding
    ceiling: bool  # whether the answer is cut to the room that is left, and not refused


@dataclass(frozen=True)
class Begun:
    """A turn that is ready to be answered. Its checkpoints are packed."""

    info: CacheInfo
    document: Checkpoint  # whose mask and size the report gives
    base: Checkpoint  # the document with this conversation's system prompt
    start: Checkpoint  # what the turn goes on from
    following: list[int]
    decoding: Decoding
    cached: int = 0  # how many of the conversation's tokens had been read before

    def run(self, controls: Controls | None = None) -> Run:
        start = self.start.unpacked()
        if self.start is not self.document:
            start.compression = self.document.unpacked().compression
        plan = Plan.for_question(start.ids, self.following, self.info.lane, self.decoding)
        return Run(self.info.model, plan, controls, start=start)

    def with_question_read(self) -> Steps["Begun"]:
        """The same turn, from a checkpoint that has read all but the question's last token, and evicted nothing."""
        *ids, last = self.following
        checkpoint = yield from read_on(self.info.model.decoder, self.start.unpacked(), ids, more=1)
        return replace(self, start=checkpoint.packed(), following=[last])


@dataclass(frozen=True)
class Turns:
    info: CacheInfo
    origin: Checkpoint  # the document's
    memory: int | None = None  # the most bytes that a checkpoint may hold when a turn has ended

    @classmethod
    def within(cls, info: CacheInfo, origin: Checkpoint, memory_mb: float | None) -> Steps["Turns"]:
        """A cache with no system prompt shrinks if it is larger than the memory."""
        if memory_mb is None:
            return cls(info, origin)
        if isinstance(memory_mb, bool) or not (isinstance(memory_mb, int | float) and 0 < memory_mb < 1e12):
            raise RequestError(f"memory_mb must be a number above 0, not {brief(memory_mb)}.")
        turns = cls(info, origin, round(memory_mb * 1e6))
        turns._require_memory(origin.protected.opening)
        fits = origin.held_bytes <= round(memory_mb * 1e6)
        return turns if fits else replace(turns, origin=(yield from turns.rest(origin.unpacked())))

    def _require_memory(self, protected: int) -> None:
        """A system prompt of so many tokens must fit beside the document, and never in its place."""
        if self.memory is None:
            return
        origin, lane, recipe = self.origin, self.info.lane, self.info.lane.recipe
        if not (recipe.compaction or recipe.policy):
            raise RequestError(
                f"The strategy {lane.lane.strategy} cannot hold a chat to memory_mb, as it keeps every turn. "
                "Use auto, or a strategy that prunes while decoding."
            )
        if recipe.policy and isinstance(recipe.encoding.keys, KiviKeys):
            raise RequestError(
                f"{lane.lane.strategy} cannot keep to memory_mb with kivi's keys, whose scales only grow."
            )
        beside = protected and not self.info.empty
        document = int(origin.unpacked().cache.held_bytes_from(origin.protected.opening)) if beside else 0
        if self.memory < (least := least_bytes(origin.spec, recipe, protected, document)):
            what = "both the document and the system prompt" if document else "anything"
            asked, enough = self.memory / 1e6, -(-least // 1000) / 1000
            raise RequestError(f"memory_mb={asked:g} is too small to hold {what}. The least that works is {enough:g}.")

    def rest(self, checkpoint: Checkpoint) -> Steps[Checkpoint]:
        """Packed, and within the memory."""
        if self.memory is not None:
            checkpoint = yield from held_to(self.info.model.decoder, checkpoint, self.memory)
        return checkpoint.packed()

    def check(
        self, known: Sequence[Checkpoint], messages: list[Message], earlier: int, asked: Asked, ceiling: bool = False
    ) -> Turn:
        """Encode `messages`, of which the first `earlier` belong to turns that have ended, or refuse them.

        `known` are states from those turns. With `ceiling`, the answer's length is cut to the room that is left.
        """
        origin, info, model = self.origin, self.info, self.info.model
        limit = token_limit(model, info.lane.recipe, info.picture)
        refuse_huge(model, "conversation", "".join(m["content"] or "" for m in messages) + asked.answer_prefix, limit)

        def encode(messages: list[Message]) -> Encoded:
            held = (state.ids for state in known if state.protected.opening != origin.protected.opening)
            return encode_conversation(
                model, info.document(origin), messages, asked.template_settings, asked.answer_prefix, held
            )

        encoded, decoding = encode(messages), Decoding.of(asked)
        if not encoded.following:
            raise RequestError("The question is empty, and this model has no chat template to go on with. Give one.")
        check_ids(model, forced_ids=asked.forced_ids)
        ids, before = encoded.ids, len(encoded.context) + len(encoded.instructions)
        if ceiling:
            decoding = replace(decoding, steps=max(1, min(decoding.steps, limit - len(ids))))
        require_length(model, len(ids), decoding.steps, info.endless)
        if encoded.instructions or encoded.context != origin.ids:
            self._require_memory(encoded.protected + len(encoded.instructions))
        if earlier:
            before = max(
                before, shared_length(encode([*messages[:earlier], {"role": "user", "content": "?"}]).ids, ids[:-1])
            )
        require_span(model, encoded.protected + len(encoded.instructions) + len(ids) - before + 1)
        return Turn(encoded, before, decoding, ceiling)

    def begin(self, known: Sequence[Checkpoint], turn: Turn) -> Steps[Begun]:
        """Go on from the longest of the `known` states that still holds, and read what lies before the new messages."""
        origin, model, encoded, ids = self.origin, self.info.model, turn.encoded, turn.encoded.ids
        states = {state: state.ids for state in (*known, origin)}
        shared = {state: shared_length(read, ids[:-1]) for state, read in states.items()}
        leading = {len(read): state for state, read in states.items() if len(read) == shared[state]}
        opened = len(encoded.context) + len(encoded.instructions)
        cached = max((length for length in leading if length >= len(encoded.context)), default=0)
        document = leading.get(len(encoded.context)) or (yield from self._opening(encoded))
        base = leading.get(opened, document)
        if len(base.ids) < opened:
            base = yield from self._instructed(document, encoded.instructions)
        start = leading[cached] if cached > opened else base
        cached = cached if cached >= opened else min(cached, len(encoded.context))

        # Tokens that a later state shares are read first, so that the next turn need not go back as far.
        read, agreed = len(start.ids), max(shared.values())
        past_limit = len(ids) + turn.decoding.steps > model.max_positions
        if turn.earlier - max(read, agreed) > (0 if past_limit else turn_tokens(model, self.memory)):
            agreed = turn.earlier
        if agreed > read:
            start = (yield from read_turns(model, start.unpacked(), ids[read:agreed], self.memory)).packed()
        following = ids[max(read, agreed) :]
        return Begun(self.info, document, base, start, following, self._fitted(turn, start, len(following)), cached)

    def _fitted(self, turn: Turn, start: Checkpoint, unread: int) -> Decoding:
        """An endless cache must not hold more tokens at once than its model has positions."""
        model, decoding = self.info.model, turn.decoding
        if len(turn.encoded.ids) + decoding.steps <= model.max_positions:
            return decoding
        checkpoint, lengths = start.unpacked(), range(1, decoding.steps + 1)
        if turn.ceiling:
            most = bisect_right(lengths, model.max_positions, key=lambda steps: span(model, checkpoint, unread, steps))
            decoding = replace(decoding, steps=max(1, most))
        require_room(model, checkpoint, unread, decoding.steps)
        return decoding

    def _instructed(self, document: Checkpoint, ids: list[int]) -> Steps[Checkpoint]:
        """The document with a conversation's system prompt behind it, which is protected as the cache's own is."""
        require_room(self.info.model, checkpoint := document.unpacked().protecting(len(ids)), len(ids), 1)
        return (yield from self.rest((yield from read_on(self.info.model.decoder, checkpoint, ids))))

    def _opening(self, encoded: Encoded) -> Steps[Checkpoint]:
        """For a chat with no document: the template's opening with this conversation's system prompt and tools."""
        model, lane = self.info.model, self.info.lane
        if not lane.lane.settings:
            raise RequestError(f"To change the system prompt, load the plug-in with {brief(lane.lane.strategy)}.")
        closing = closing_ids(model, frame(model, None, False))
        prompt = Prompt(encoded.context, [], encoded.protected, closing, protected=encoded.protected)
        check_lanes(model, prompt, [lane], sizes=False)
        return (yield from self.rest((yield from compressed(self.info, prompt))))
