"""One lane on one shape: its bytes by kind of layer, and what fits in a given memory."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import ByteSize

from kvdemo.cache.formats.base import NUMBER_BYTES
from kvdemo.calculator.shapes import Layers, Shape, whole_number
from kvdemo.engine.lane_plan import LanePlan, resolve_lane
from kvdemo.engine.sizes import budget_within, check_reachable, estimated_bytes, mean_kept
from kvdemo.errors import RequestError, brief
from kvdemo.parts.ranking import Budget, Size
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.lane import Lane
from kvdemo.schema.spec import ModelSpec
from kvdemo.validation import convert

MAX_TOKENS = 1_000_000_000
MAX_BATCH = 1_000_000
NEW_TOKENS = 256


@dataclass(frozen=True)
class Deployment:
    """`batch` contexts of `tokens` each, and `new_tokens` after each, counted as a report's sizes are."""

    shape: Shape
    tokens: int
    batch: int
    plan: LanePlan
    new_tokens: int

    @cached_property
    def budget(self) -> Budget:
        if not self.plan.recipe.scorer:
            return Budget()
        if isinstance(target := self.plan.target, Size):
            return budget_within(target, self.plan.recipe, self.tokens, self.size_at)
        return target

    def size_at(self, budget: Budget) -> float:
        return sum(self._bytes(layers, self.plan.recipe, budget) for layers in self.shape) / max(1, self.full_bytes)

    def _bytes(self, layers: Layers, recipe: Recipe, budget: Budget) -> int:
        head = layers.head
        each = layers.kv_heads * estimated_bytes(ModelSpec((head,)), recipe, self.tokens, budget) if head else 0
        return self.batch * layers.count * (each + layers.state * NUMBER_BYTES)

    @cached_property
    def full_bytes(self) -> int:
        return sum(self._bytes(layers, Recipe(), Budget()) for layers in self.shape)

    @cached_property
    def lane_bytes(self) -> int:
        return sum(self._bytes(layers, self.plan.recipe, self.budget) for layers in self.shape)

    @cached_property
    def held_bytes(self) -> int:
        """With the new tokens."""
        recipe, end = self.plan.recipe, replace(self, tokens=self.tokens + self.new_tokens)
        if recipe.policy or not recipe.scorer:  # it treats them as it does the context
            return sum(end._bytes(layers, recipe, self.budget) for layers in self.shape)
        if (compaction := recipe.compaction) and self.new_tokens >= compaction.block + compaction.newest:
            waiting = compaction.newest + (self.new_tokens - compaction.newest) % compaction.block
            return replace(self, tokens=end.tokens - waiting, new_tokens=waiting).held_bytes
        formats = recipe if recipe.encoding.has_mixed_bits else Recipe(encoding=recipe.encoding)
        held = 0.0
        for layers in self.shape:
            held += (state := self.batch * layers.count * layers.state * NUMBER_BYTES)
            if head := layers.head:
                context = self._bytes(layers, recipe, self.budget) - state
                unpruned = end._bytes(layers, formats, Budget()) - state
                before, after = max(1, head.visible(self.tokens)), max(1, head.visible(end.tokens))
                new = min(self.new_tokens, after)  # within a sliding window, they push the context out
                held += context * (after - new) / before + unpruned * new / after
        return round(held)

    @property
    def most_kept(self) -> int:
        """Entries per head, in the layers that keep most."""
        heads = filter(None, (layers.head for layers in self.shape))
        return max((mean_kept(head, self.plan.recipe, self.tokens, self.budget) for head in heads), default=0)

    def most_tokens(self, memory: int) -> int | None:
        """The longest contexts of which `batch` fit. None if the cache stops growing before it fills the memory."""
        lengths = range(1, MAX_TOKENS + 1)
        most = bisect.bisect(lengths, memory, key=lambda tokens: replace(self, tokens=tokens).held_bytes)
        return None if most == MAX_TOKENS else most

    def figures(self, memory: int | None = None) -> dict[str, Any]:
        """Every field is described in docs/reference.md."""
        breakdown = [
            {
                "kind": layers.kind,
                "layers": layers.count,
                "name": str(layers),
                "full_bytes": self._bytes(layers, Recipe(), Budget()),
                "lane_bytes": self._bytes(layers, self.plan.recipe, self.budget),
            }
            for layers in self.shape
        ]
        full = replace(self, plan=resolve_lane(Lane("full")))
        figures = {"held_bytes": self.held_bytes, "full_held_bytes": full.held_bytes, "breakdown": breakdown}
        figures |= {"full_bytes": self.full_bytes, "lane_bytes": self.lane_bytes}
        if memory is None:
            return figures
        return figures | {"memory_bytes": memory, "full_fits": full._fits(memory), "lane_fits": self._fits(memory)}

    def _fits(self, memory: int) -> dict[str, int | None]:
        users = memory * self.batch // self.held_bytes if self.held_bytes else None
        return {"tokens": self.most_tokens(memory), "users": users}


def scale_lane(lane: Lane, shape: Shape, tokens: Any, batch: Any, new_tokens: Any = None) -> Deployment:
    """`tokens`, `batch` and the lane's size are checked here."""
    tokens, batch = whole_number(tokens, "tokens", MAX_TOKENS), whole_number(batch, "batch", MAX_BATCH)
    new_tokens = NEW_TOKENS if new_tokens is None else new_tokens and whole_number(new_tokens, "new tokens", MAX_TOKENS)
    deployment = Deployment(shape, tokens, batch, resolve_lane(lane), int(new_tokens or 0))
    recipe = deployment.plan.recipe
    if recipe.rewrite and recipe.scorer and (heads := tuple(filter(None, (layers.head for layers in shape)))):
        recipe.check(ModelSpec(heads), tokens, MAX_TOKENS)
    if lane.size is not None:
        check_reachable(Size(lane.size), recipe, tokens, deployment.size_at)
    return deployment


def parse_memory(text: str) -> int:
    """Such as 24GB or 80 GiB. A bare number is gigabytes."""
    try:
        memory = int(convert(text if text.strip()[-1:].isalpha() else f"{text}GB", ByteSize, "memory", strict=False))
    except (RequestError, OverflowError):
        memory = 0
    if not 0 < memory <= 10**18:
        raise RequestError(f"memory must be an amount such as 24GB or 80GiB, not {brief(text)}.")
    return memory
