"""What the scorers and rewrites of some recipes made of a context. No ratio enters it, so it serves them all."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from kvdemo.cache.state import state_bytes
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.plan import Plan
from kvdemo.engine.scores import Analysis
from kvdemo.engine.stopwatch import Stopwatch
from kvdemo.engine.stretch import Stretch
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import Recipe, Rewrite, Rewriter, Scorer
from kvdemo.parts.ranking import Target


@dataclass
class Context:
    """Its `layers` are a stretch of a checkpoint: all of a prefilled one, or the next part of a cache that grows."""

    layers: Stretch
    phrases: Phrases
    identity: Hashable = None  # of a whole context that other runs can start from
    picture: bool = False
    analyses: dict[Scorer, Analysis] = field(default_factory=dict)
    rewriters: dict[Rewrite, Rewriter] = field(default_factory=dict)
    checkpoints: dict[tuple[Recipe, Target], Checkpoint] = field(default_factory=dict)  # kept for later questions
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def full(self) -> Checkpoint:
        """No run changes it, so lowering the ratio brings tokens back."""
        return self.layers.checkpoint

    @property
    def n(self) -> int:
        return self.layers.n

    @property
    def protected(self) -> int:
        """Its first tokens, which no strategy may remove."""
        return max(0, self.full.protected.opening - self.layers.start)

    @property
    def nbytes(self) -> int:
        """Every tensor that it holds, statistics included."""
        kept = sum(part.nbytes for part in self.analyses.values()) + sum(r.nbytes for r in self.rewriters.values())
        kept += sum(one.cache.nbytes + one.cache.index_bytes for one in self.checkpoints.values())
        return kept + self.full.nbytes + state_bytes(self.full.state)

    def serves(self, model: Model, plan: Plan) -> bool:
        """Whether the plan needs no prefill of its own."""
        scorers, rewrites = analysing_parts(plan.recipes, plan.prompt)
        analysed = set(scorers) <= self.analyses.keys() and set(rewrites) <= self.rewriters.keys()
        return analysed and self.identity == identity(model, plan.prompt, plan.decoding.seed)


def identity(model: Model, prompt: Prompt, seed: int) -> Hashable:
    rotary = model.decoder.rotary
    length = prompt.length if rotary and rotary.follows_length else None
    picture = prompt.picture and hash(prompt.picture.pixels.tobytes())
    return model.name, model.precision, tuple(prompt.context), picture, seed, length, prompt.protected


def prefilled(recipes: list[Recipe], prompt: Prompt) -> list[Recipe]:
    """Those that start from the prefill. The others read the context in chunks of their own."""
    return [recipe for recipe in recipes if not recipe.reads_in_chunks(len(prompt.context), bool(prompt.picture))]


def analysing_parts(recipes: list[Recipe], prompt: Prompt) -> tuple[list[Scorer], list[Rewrite]]:
    """A scorer comes after its inputs."""
    recipes = prefilled(recipes, prompt)
    scorers = dict.fromkeys(scorer for recipe in recipes for scorer in recipe.scorers)
    return list(scorers), list(dict.fromkeys(recipe.rewrite for recipe in recipes if recipe.rewrite))
