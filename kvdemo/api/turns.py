"""One turn of a conversation about a kept cache, for a chat and for the server alike.

Each turn renders the whole conversation, and reads only what is new. A template may write an earlier turn differently
once another follows it, and an answer's text may encode to other ids than were generated. The turn then goes back to a
state that still holds, and reads on from there. The document itself is never read again.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvdemo.api.cache_state import CacheState
from kvdemo.api.states import compressed
from kvdemo.cache.formats.kivi import KiviKeys
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.growing import (
    hold_to,
    least_bytes,
    read_on,
    read_turns,
    require_length,
    require_room,
    require_span,
    span,
    turn_tokens,
)
from kvdemo.engine.plan import Decoding, Plan, check_lanes, is_endless, token_limit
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
    """A turn that is ready to be answered."""

    document: CacheState  # whose mask and size the report gives
    base: CacheState  # the document with this conversation's system prompt
    start: CacheState  # what the turn goes on from
    following: list[int]
    decoding: Decoding
    cached: int = 0  # how many of the conversation's tokens had been read before

    def checkpoint(self) -> Checkpoint:
        checkpoint = self.start.checkpoint()
        if self.start is self.document:
            return checkpoint
        return replace(checkpoint, compression=self.document.checkpoint().compression)

    def run(self, controls: Controls | None = None) -> Run:
        plan = Plan(Prompt(self.start.ids, self.following, 0, []), [self.start.lane], self.decoding)
        return Run(self.start.model, plan, controls, start=self.checkpoint())

    def with_question_read(self) -> Steps["Begun"]:
        """The same turn, from a state that has read all of the question but its last token, and evicted nothing."""
        decoder, (*ids, last) = self.start.model.decoder, self.following
        checkpoint = yield from read_on(decoder, self.start.checkpoint(), ids, more=1)
        return replace(self, start=self.start.after(checkpoint), following=[last])


@dataclass(frozen=True)
class Turns:
    origin: CacheState
    memory: int | None = None  # the most bytes that a state may hold

    @classmethod
    def within(cls, origin: CacheState, memory_mb: float | None) -> Steps["Turns"]:
        """A cache with no system prompt shrinks if it is larger than the memory."""
        if memory_mb is None:
            return cls(origin)
        if isinstance(memory_mb, bool) or not (isinstance(memory_mb, int | float) and 0 < memory_mb < 1e12):
            raise RequestError(f"memory_mb must be a number above 0, not {brief(memory_mb)}.")
        turns = cls(origin, round(memory_mb * 1e6))
        turns._require_memory(origin.header.protected)
        fits = origin.held_bytes <= round(memory_mb * 1e6)
        return turns if fits else replace(turns, origin=(yield from turns.rest(origin, origin.checkpoint())))

    def _require_memory(self, protected: int) -> None:
        """A system prompt of so many tokens must fit beside the document, and never in its place."""
        if self.memory is None:
            return
        origin, lane, recipe = self.origin, self.origin.lane, self.origin.lane.recipe
        if not (recipe.compaction or recipe.policy):
            raise RequestError(
                f"The strategy {lane.lane.strategy} cannot hold a chat to memory_mb, as it keeps every turn. "
                "Use auto, or a strategy that prunes while decoding."
            )
        if recipe.policy and isinstance(recipe.encoding.keys, KiviKeys):
            raise RequestError(
                f"{lane.lane.strategy} cannot keep to memory_mb with kivi's keys, whose scales only grow."
            )
        document = origin.document_bytes if protected and not origin.header.empty else 0
        if self.memory < (least := least_bytes(origin.model.spec, recipe, protected, document)):
            what = "both the document and the system prompt" if document else "anything"
            asked, enough = self.memory / 1e6, -(-least // 1000) / 1000
            raise RequestError(f"memory_mb={asked:g} is too small to hold {what}. The least that works is {enough:g}.")

    def rest(self, like: CacheState, checkpoint: Checkpoint) -> Steps[CacheState]:
        """A checkpoint that came from `like`, within the memory."""
        if self.memory is not None:
            yield from hold_to(like.model.decoder, checkpoint, self.memory)
        return like.after(checkpoint)

    def check(
        self, known: Sequence[CacheState], messages: list[Message], earlier: int, asked: Asked, ceiling: bool = False
    ) -> Turn:
        """Encode `messages`, of which the first `earlier` belong to turns that have ended, or refuse them.

        `known` are states from those turns. With `ceiling`, the answer's length is cut to the room that is left.
        """
        origin, model, picture = self.origin, self.origin.model, self.origin.header.picture
        limit = token_limit(model, origin.lane.recipe, picture)
        refuse_huge(model, "conversation", "".join(m["content"] or "" for m in messages) + asked.answer_prefix, limit)

        def encode(messages: list[Message]) -> Encoded:
            held = (state.ids for state in known if state.header.protected != origin.header.protected)
            return encode_conversation(
                model, origin.document, messages, asked.template_settings, asked.answer_prefix, held
            )

        encoded, decoding = encode(messages), Decoding.of(asked)
        if not encoded.following:
            raise RequestError("The question is empty, and this model has no chat template to go on with. Give one.")
        check_ids(model, forced_ids=asked.forced_ids)
        ids, before = encoded.ids, len(encoded.context) + len(encoded.instructions)
        if ceiling:
            decoding = replace(decoding, steps=max(1, min(decoding.steps, limit - len(ids))))
        require_length(model, len(ids), decoding.steps, is_endless(model, origin.lane.recipe, picture))
        if encoded.instructions or encoded.context != origin.ids:
            self._require_memory(encoded.protected + len(encoded.instructions))
        if earlier:
            before = max(
                before, shared_length(encode([*messages[:earlier], {"role": "user", "content": "?"}]).ids, ids[:-1])
            )
        require_span(model, encoded.protected + len(encoded.instructions) + len(ids) - before + 1)
        return Turn(encoded, before, decoding, ceiling)

    def begin(self, known: Sequence[CacheState], turn: Turn) -> Steps[Begun]:
        """Go on from the longest of the `known` states that still holds, and read what lies before the new messages."""
        origin, model, encoded, ids = self.origin, self.origin.model, turn.encoded, turn.encoded.ids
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
            start = start.after((yield from read_turns(model, start.checkpoint(), ids[read:agreed], self.memory)))
        following = ids[max(read, agreed) :]
        return Begun(document, base, start, following, self._fitted(turn, start, len(following)), cached)

    def _fitted(self, turn: Turn, start: CacheState, unread: int) -> Decoding:
        """An endless cache must not hold more tokens at once than its model has positions."""
        model, decoding = start.model, turn.decoding
        if len(turn.encoded.ids) + decoding.steps <= model.max_positions:
            return decoding
        checkpoint, lengths = start.checkpoint(), range(1, decoding.steps + 1)
        if turn.ceiling:
            most = bisect_right(lengths, model.max_positions, key=lambda steps: span(model, checkpoint, unread, steps))
            decoding = replace(decoding, steps=max(1, most))
        require_room(model, checkpoint, unread, decoding.steps)
        return decoding

    def _instructed(self, document: CacheState, ids: list[int]) -> Steps[CacheState]:
        """The document with a conversation's system prompt behind it, which is protected as the cache's own is."""
        model, n = document.model, len(document.ids)
        state = replace(document, header=replace(document.header, instructions=(n, n + len(ids))))
        require_room(model, checkpoint := state.checkpoint(), len(ids), 1)
        return (yield from self.rest(state, (yield from read_on(model.decoder, checkpoint, ids))))

    def _opening(self, encoded: Encoded) -> Steps[CacheState]:
        """For a chat with no document: the template's opening with this conversation's system prompt and tools."""
        model, lane, header = self.origin.model, self.origin.lane, self.origin.header
        if not lane.lane.settings:
            raise RequestError(f"To change the system prompt, load the plug-in with {brief(lane.lane.strategy)}.")
        closing = closing_ids(model, frame(model, None, False))
        prompt = Prompt(encoded.context, [], encoded.protected, closing, protected=encoded.protected, tail=header.tail)
        check_lanes(model, prompt, [lane], sizes=False)
        state = yield from compressed(model, prompt, lane, header.seed, header.system)
        return (yield from self.rest(state, state.checkpoint()))
