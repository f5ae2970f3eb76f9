"""A prefilled context, with all that any ratio, allocator or format will need of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from kvdemo.cache.shared_prefix import Prefix
from kvdemo.cache.state import State, state_bytes
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.plan import Plan
from kvdemo.engine.probe_runner import ProbeFrame
from kvdemo.engine.scores import Analysis
from kvdemo.models.decoder import Positioning
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts import KV, Rewrite, Rewriter, Scorer
from kvdemo.parts.ranking import Target
from kvdemo.parts.recipes import Recipe


@dataclass
class Context:
    """The full keys and values, so that lowering the ratio brings tokens back. No run changes them."""

    identity: Hashable
    ids: list[int]
    prefixes: list[Prefix]  # one for each group of layers
    layers: list[KV]  # the same tensors, by layer
    positioning: Positioning
    protected: int  # the first tokens, which no strategy may remove
    state: State = field(default_factory=dict)
    analyses: dict[Scorer, Analysis] = field(default_factory=dict)
    rewriters: dict[Rewrite, Rewriter] = field(default_factory=dict)
    checkpoints: dict[tuple[Recipe, Target], Checkpoint] = field(default_factory=dict)  # kept for later questions
    probes: ProbeFrame | None = None
    picture: bool = False

    @property
    def n(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        """Every tensor that it holds, statistics included."""
        kept = sum(part.nbytes for part in self.analyses.values()) + sum(r.nbytes for r in self.rewriters.values())
        kept += sum(one.cache.nbytes + one.cache.index_bytes for one in self.checkpoints.values())
        return kept + sum(prefix.nbytes for prefix in self.prefixes) + state_bytes(self.state)

    def serves(self, model: Model, plan: Plan) -> bool:
        """Whether the plan needs no prefill of its own."""
        scorers, rewrites = analysing_parts(plan.recipes, plan.prompt)
        return (
            self.identity == identity(model, plan.prompt, plan.decoding.seed)
            and all(scorer in self.analyses for scorer in scorers)
            and all(rewrite in self.rewriters for rewrite in rewrites)
        )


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
