"""What every strategy must do, as one call that its author can make."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from kvdemo.api.compression import compress, load_cache
from kvdemo.api.runs import ModelLike, as_model, run
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.sizes import estimated_size
from kvdemo.errors import KVDemoError
from kvdemo.limits import MAX_NEW_TOKENS
from kvdemo.models.load import load_model
from kvdemo.models.model import Model
from kvdemo.parts import Budget, Recipe
from kvdemo.schema.lane import Lane
from kvdemo.schema.report import LaneReport

TOKENS = 240
SLACK = 0.05  # in a share of the entries or of the memory, for rounding
QUESTION = [3, 4, 5]


def check_strategy(strategy: str | type, model: ModelLike | None = None, **options: Any) -> list[str]:
    """Return the rules that it keeps, or raise KVDemoError with all that it breaks. The default model is a tiny one."""
    lane = resolve_lane(Lane(getattr(strategy, "name", strategy), options=options))  # type: ignore[arg-type]
    trial = _Trial(_tiny_model() if model is None else as_model(model), lane.lane, lane.recipe)
    kept, broken = [], []
    for rule in _RULES + (_EVICTING_RULES if lane.lane.follows_ratio else []):
        try:
            fault = rule(trial)
        except KVDemoError as error:
            fault = str(error)
        kept.append(str(rule.__doc__))
        broken += [f"- {rule.__doc__} {fault}"] if fault else []
    if broken:
        raise KVDemoError("\n".join([f"{lane.lane.strategy} breaks {len(broken)} of the {len(kept)} rules:", *broken]))
    return kept


def _tiny_model() -> Model:
    """Its weights are large, so that attention is far from even, and what is removed shows."""
    shape: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 256}
    heads: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    with torch.random.fork_rng([]), torch.inference_mode(False):
        torch.manual_seed(0)
        return load_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **heads)))


@dataclass
class _Trial:
    model: Model
    lane: Lane
    recipe: Recipe

    def ids(self, count: int = TOKENS) -> list[int]:
        return torch.randint(
            3, min(self.model.vocabulary, 30_000), (count,), generator=torch.Generator().manual_seed(0)
        ).tolist()

    def at(self, ratio: float) -> Lane:
        return Lane(self.lane.strategy, ratio, options=self.lane.options)

    def run(self, *lanes: Lane, tokens: int = TOKENS, steps: int = 4, **fields: Any) -> list[LaneReport]:
        """The answer is forced, so that runs stay comparable."""
        request = {"context_ids": self.ids(tokens), "question_ids": QUESTION, "forced_ids": self.ids(steps)}
        return run({**request, "lanes": list(lanes), "drift": False, **fields}, self.model).lanes

    def differs(self, first: LaneReport, second: LaneReport) -> str | None:
        if first.kept != second.kept:
            return "The masks differ."
        # Another order of summing can move a number to the next level of a format.
        exact = self.model.decoder.dtype == torch.float32 and not self.recipe.encoding.quantised
        gap = max(abs(a - b) for a, b in zip(first.logprobs, second.logprobs, strict=True))
        return f"The log-probabilities differ by {gap:.2g}." if not gap < (1e-3 if exact else 0.5) else None


def _short_contexts(trial: _Trial) -> None:
    """It runs on contexts of 0, 1, 5 and 20 tokens."""
    for tokens in (0, 1, 5, 20):
        trial.run(trial.at(0), trial.at(0.95), tokens=tokens)


def _repeatable(trial: _Trial) -> str | None:
    """The same request gives the same result, alone and beside other lanes."""
    others = Lane("observed_attention"), trial.at(0.8)
    return trial.differs(trial.run(trial.at(0.5))[0], trial.run(*others, trial.at(0.5))[-1])


def _size_is_known(trial: _Trial) -> str | None:
    """The calculator gives the size that it really has."""
    if isinstance(budget := resolve_lane(trial.at(0.5)).target, Budget):
        size, estimate = (
            trial.run(trial.at(0.5))[0].size or 0,
            estimated_size(trial.model.spec, trial.recipe, TOKENS, budget),
        )
        if abs(size - estimate) > SLACK:
            return f"It has {size:.3f}, and the estimate is {estimate:.3f}. See Allocator.mean."
    return None


def _can_be_kept(trial: _Trial) -> str | None:
    """Its cache, once saved and loaded, answers as a run does."""
    with tempfile.TemporaryDirectory() as folder:
        compress(trial.model, trial.ids(), trial.lane.strategy, 0.5, **trial.lane.options).save(Path(folder, "cache"))
        answer = load_cache(Path(folder, "cache"), trial.model).ask(QUESTION, forced_ids=trial.ids(4))
    return trial.differs(answer, trial.run(trial.at(0.5))[0])


def _ratio_is_removed(trial: _Trial) -> str | None:
    """The ratio is the share removed, and its memory is really freed."""
    ratios, sized = (0.25, 0.75), trial.lane.size is not None
    results = trial.run(*map(trial.at, ratios))
    for ratio, result in zip(ratios, results, strict=True):
        of_entries = trial.recipe.allocator.key_ratio(Budget(ratio)) or result.achieved_ratio
        removed = 1 - (result.size or 0) if sized else of_entries
        if removed < ratio - SLACK or (removed > ratio + SLACK and not sized):
            return f"At ratio {ratio}, it removes {removed:.3f}."
    return None if results[1].cache_bytes < results[0].cache_bytes else "It takes no fewer bytes at a higher ratio."


def _lossless_at_zero(trial: _Trial) -> str | None:
    """At ratio 0 it removes nothing, and unless it rewrites or quantises, it equals the full cache."""
    full, result = trial.run(Lane("full"), trial.at(0))
    if result.final_kept != full.final_kept:
        return "Some entries are missing."
    return None if trial.recipe.rewrite or trial.recipe.encoding.quantised else trial.differs(full, result)


def _fits_a_size(trial: _Trial) -> str | None:
    """Given a size, it stays within it."""
    size = trial.run(trial.at(0.6))[0].size or 1
    [result] = trial.run(Lane(trial.lane.strategy, options=trial.lane.options, size=min(1, size + 0.01)))
    return None if (result.size or 0) <= size + 0.01 + 1e-9 else f"Given {size + 0.01:.3f}, it has {result.size:.3f}."


def _budget_holds(trial: _Trial) -> str | None:
    """If it evicts while writing, its budget holds through a long answer."""
    if not (policy := trial.recipe.policy):
        return None
    waiting = policy.interval - 1  # entries that a head may hold over its limit
    steps = min(60 + 3 * waiting, trial.model.max_positions // 2, MAX_NEW_TOKENS)
    full, result = trial.run(Lane("full"), trial.at(0.5), tokens=60, steps=steps)
    share = _entries(result) / _entries(full)
    holds = -SLACK <= share - 0.5 <= SLACK + waiting / (60 + steps)
    return None if holds else f"At ratio 0.5, it ends with {share:.3f} of the entries."


def _ratio_can_move(trial: _Trial) -> str | None:
    """Lowering the ratio during an answer brings the entries back."""
    full, result = trial.run(Lane("full"), trial.at(0.7), steps=6, ratio_changes=[{"step": 3, "ratio": 0}])
    return None if result.final_kept == full.final_kept else f"It ends with {_entries(result)} of {_entries(full)}."


def _entries(result: LaneReport) -> int:
    return sum(len(head) for layer in result.final_kept for head in layer)


Rule = Callable[[_Trial], str | None]  # it gives the fault, if there is one
_RULES: list[Rule] = [_short_contexts, _repeatable, _size_is_known, _can_be_kept]
_EVICTING_RULES: list[Rule] = [_ratio_is_removed, _lossless_at_zero, _fits_a_size, _budget_holds, _ratio_can_move]
