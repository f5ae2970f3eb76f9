"""One turn of a conversation about a kept cache, for a chat and for the server alike.

Each turn renders the whole conversation, and reads only what is new. A template may write an earlier turn differently
once another follows it, and an answer's text may encode to other ids than were generated. The turn then goes back to a
state that still holds, and reads on from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvdemo.api.cache_state import CacheState
from kvdemo.api.states import compressed
from kvdemo.cache.formats.kivi import KiviKeys
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.growing import hold_to, least_bytes, read_on, require_room
from kvdemo.engine.plan import Decoding, Plan, check_lanes, token_limit
from kvdemo.errors import RequestError, brief
from kvdemo.models.conversation import Encoded, encode_conversation
from kvdemo.models.prompt import Prompt, check_ids, closing_ids, frame, refuse_huge, shared_length
from kvdemo.schema.messages import Asked, Message
from kvdemo.steps import Steps


@dataclass(frozen=True)
class Begun:
    """A turn that is ready to be answered."""

    base: CacheState  # the document, behind this conversation's opening
    start: CacheState  # what it goes on from, which holds nothing of the new messages
    following: list[int]
    decoding: Decoding
    cached: int = 0  # how many of the conversation's tokens had been read before

    def checkpoint(self) -> Checkpoint:
        """Its report's `kept` and `size` are the document's."""
        checkpoint = self.start.checkpoint()
        return (
            checkpoint
            if self.start is self.base
            else replace(checkpoint, compression=self.base.checkpoint().compression)
        )

    def run(self, controls: Controls | None = None) -> Run:
        plan = Plan(Prompt(self.start.ids, self.following, 0, []), [self.start.lane], self.decoding)
        return Run(self.start.model, plan, controls, start=self.checkpoint())


@dataclass(frozen=True)
class Turns:
    origin: CacheState
    memory: int | None = None  # the most bytes that a state may hold

    @classmethod
    def within(cls, origin: CacheState, memory_mb: float | None) -> Steps["Turns"]:
        """The cache shrinks if it is larger than the memory."""
        if memory_mb is None:
            return cls(origin)
        if isinstance(memory_mb, bool) or not (isinstance(memory_mb, int | float) and 0 < memory_mb < 1e12):
            raise RequestError(f"memory_mb must be a number above 0, not {brief(memory_mb)}.")
        turns = cls(origin, round(memory_mb * 1e6))
        turns._require_memory(origin.header.protected)
        fits = origin.held_bytes <= round(memory_mb * 1e6)
        return turns if fits else replace(turns, origin=(yield from turns.rest(origin, origin.checkpoint())))

    def _require_memory(self, protected: int) -> None:
        if self.memory is None:
            return
        lane, recipe = self.origin.lane, self.origin.lane.recipe
        if not (recipe.compaction or recipe.policy):
            raise RequestError(
                f"The strategy {lane.lane.strategy} cannot hold a chat to memory_mb, as it keeps every turn. "
                "Use auto, or a strategy that prunes while decoding."
            )
        if recipe.policy and isinstance(recipe.encoding.keys, KiviKeys):
            raise RequestError(
                f"{lane.lane.strategy} cannot keep to memory_mb with kivi's keys, whose scales only grow."
            )
        if self.memory < (least := least_bytes(self.origin.model.spec, recipe, protected)):
            asked, enough = self.memory / 1e6, -(-least // 1000) / 1000
            raise RequestError(
                f"memory_mb={asked:g} is too small to hold anything. The least that works is {enough:g}."
            )

    def rest(self, like: CacheState, checkpoint: Checkpoint) -> Steps[CacheState]:
        """A checkpoint that came from `like`, within the memory."""
        if self.memory is not None:
            yield from hold_to(like.model.decoder, checkpoint, self.memory)
        return like.after(checkpoint)

    def begin(
        self, known: Sequence[CacheState], messages: list[Message], asked: Asked, fill: bool = False
    ) -> Steps[Begun]:
        """`known` are states from earlier in this conversation. With `fill`, the answer may take what room is left."""
        origin, model = self.origin, self.origin.model
        limit = token_limit(model, origin.lane.recipe, origin.header.picture)
        refuse_huge(model, "conversation", "".join(m["content"] or "" for m in messages) + asked.answer_prefix, limit)
        encoded = encode_conversation(model, origin.document, messages, asked.template_settings, asked.answer_prefix)
        if not encoded.following:
            raise RequestError("The question is empty, and this model has no chat template to go on with. Give one.")
        ids, decoding = encoded.context + encoded.following, Decoding.of(asked)
        check_ids(model, forced_ids=asked.forced_ids)
        if fill:
            decoding = replace(decoding, steps=max(1, min(decoding.steps, limit - len(ids))))
        states = {state: state.ids for state in (*known, origin)}
        shared = {state: shared_length(own, ids[:-1]) for state, own in states.items()}
        leading = [state for state, own in states.items() if len(encoded.context) <= len(own) == shared[state]]
        start = max(leading, key=shared.__getitem__, default=origin)
        require_room(model, start.checkpoint(), len(ids) - len(states[start]), decoding.steps)
        cached = len(states[start]) if leading else 0
        base = next((state for state, own in states.items() if own == encoded.context), None)
        base = base or (yield from self._behind_new_opening(encoded))
        start = start if leading else base
        if (agreed := max(shared.values())) > (read := len(start.ids)):  # so that the next turn need not go back as far
            start = yield from self.rest(
                start, (yield from read_on(model.decoder, start.checkpoint(), ids[read:agreed]))
            )
        return Begun(base, start, ids[max(read, agreed) :], decoding, cached)

    def _behind_new_opening(self, encoded: Encoded) -> Steps[CacheState]:
        """Another system prompt, or tools, stand before the document, so that has to be compressed again."""
        model, lane, header = self.origin.model, self.origin.lane, self.origin.header
        if not lane.lane.settings:
            raise RequestError(f"To put this before the context, load the plug-in with {brief(lane.lane.strategy)}.")
        self._require_memory(encoded.protected)
        closing = closing_ids(model, frame(model, None, False))
        prompt = Prompt(encoded.context, [], encoded.protected, closing, protected=encoded.protected, tail=header.tail)
        check_lanes(model, prompt, [lane], sizes=False)
        state = yield from compressed(model, prompt, lane, header.seed, header.system)
        return (yield from self.rest(state, state.checkpoint()))
