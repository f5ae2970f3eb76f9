"""What a kept cache knows besides its checkpoint: whose it is, and how its context was framed."""

from dataclasses import dataclass, replace

from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.lane_plan import LanePlan
from kvdemo.engine.plan import is_endless
from kvdemo.models.conversation import Document
from kvdemo.models.model import Model


@dataclass(frozen=True)
class CacheInfo:
    """All checkpoints of one chat share it."""

    model: Model
    lane: LanePlan
    system: str | None
    picture: bool
    tail: str  # see Prompt
    seed: int
    needs_plugin: bool  # whether a plug-in did more than choose and change the entries
    empty: bool = False  # the context is only the chat template's opening

    @property
    def endless(self) -> bool:
        return is_endless(self.model, self.lane.recipe, self.picture)

    def document(self, checkpoint: Checkpoint) -> Document:
        return Document(checkpoint.ids, self.system, self.picture, self.tail, checkpoint.protected.opening, self.empty)

    def kept(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the rules of a kept cache: unlike a run's, it may pass the model's limit."""
        if not (checkpoint.eviction and self.endless):
            return checkpoint
        return replace(checkpoint, eviction=replace(checkpoint.eviction, max_positions=self.model.max_positions))
