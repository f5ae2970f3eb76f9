"""A change of ratio during an answer: when it is due, and building a lane's cache again for it."""

from dataclasses import replace

from torch import Tensor

from kvdemo.cache.shared_prefix import Prefix
from kvdemo.engine.checkpoint import Checkpoint, Room
from kvdemo.engine.compress import compress, history_of, rebuild
from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.growth import context_in_chunks, growth_of
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.models.decoder import Decoder
from kvdemo.parts.ranking import Target
from kvdemo.steps import Steps


class RatioSchedule:
    def __init__(self, scripted: dict[int, float], controls: Controls) -> None:
        self._controls = controls
        self.changes = dict(scripted)  # by new token: the script, and the moves that have taken effect
        self._slider: float | None = None  # the controls' ratio, when last read
        self._asked = -1

    def due(self, index: int) -> float | None:
        """The ratio to change to before new token `index`. Each token gets one answer, so that a report replays."""
        if index == self._asked:
            return None
        self._asked = index
        if (slider := self._controls.ratio) is not None and slider != self._slider:
            self._slider = slider
            return slider
        return self.changes.get(index)


class Recompressor:
    """It keeps one lane's entries since the context aside, unquantised, for a lower ratio to bring back."""

    def __init__(self, decoder: Decoder, context: Context, lane: LanePlan) -> None:
        self._decoder, self._context, self._lane = decoder, context, lane
        self._later: list[list[Prefix]] = []

    @property
    def spare_bytes(self) -> int:
        return sum(part.nbytes for read in self._later for part in read)

    def note(self, entries: list[tuple[Tensor, Tensor]], seen: int) -> None:
        """A pass's keys and values [layer, kv_head, length, head_dim] for each group of layers, which end at `seen`."""
        groups = zip(self._decoder.spec.groups, entries, strict=True)
        self._later.append([Prefix(group, seen, keys.clone(), values.clone()) for group, (keys, values) in groups])

    def recompress(self, checkpoint: Checkpoint, target: Target, space: Room) -> Steps[None]:
        """The old cache goes first, because its memory is used again."""
        decoder, context, recipe = self._decoder, self._context, self._lane.recipe
        history, state = history_of(context, recipe, decoder, checkpoint.cache), checkpoint.state
        queries, checkpoint.stored = [group.queries for group in checkpoint.cache.groups], None
        in_chunks, space = (
            recipe.reads_in_chunks(context.n, context.picture),
            space._replace(memory=checkpoint.memory or space.memory),
        )
        start = (yield from context_in_chunks(decoder, context, recipe, target)) if in_chunks else context.full
        source = replace(start, ids=checkpoint.ids, fresh=start.fresh + self._later, fresh_state=state)
        if in_chunks:
            built = yield from rebuild(decoder, source, source.cache.encoding, *source.tables(), space=space)
        else:
            built = yield from compress(decoder, context, recipe, target, space, source, history, self._lane.stage)
        checkpoint.stored, checkpoint.eviction = built.stored, built.eviction
        checkpoint.growth = growth_of(context, recipe, target, context.n)
        for group, newest in zip(checkpoint.cache.groups, queries, strict=True):
            group.queries = newest
