"""From a size to the budget that fits it, and a recipe's size before any score is known."""

from collections.abc import Callable

import numpy as np

from kvdemo.cache.formats.base import NUMBER_BYTES, Counts
from kvdemo.engine.protected import Protected
from kvdemo.errors import RequestError
from kvdemo.parts.ranking import Budget, Size, Target
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.spec import LayerSpec, ModelSpec

SLACK = 1e-9  # so that a size which is met exactly is not lost to rounding
QUOTED = 0.0005  # a fixed size may be asked for as it is printed, to three places


def budget_within(size: Size, recipe: Recipe, n: int, size_of: Callable[[Budget], float]) -> Budget:
    """The largest budget whose `size_of` fits, for heads of up to n entries. If none does, the smallest."""
    steps = max(1, n) * recipe.allocator.steps_per_entry

    def budget(step: int) -> Budget:
        return Budget(1 - step / steps)

    low, high = 0, steps
    smallest, largest = size_of(budget(low)), size_of(budget(high))
    if largest <= size.share + SLACK:
        return budget(high)
    # Size grows almost in line with the budget, so interpolating takes a few tries. Halving bounds the worst case.
    tries = 0
    while high - low > 1 and smallest <= size.share + SLACK:
        tries += 1
        way = 0.5 if tries % 3 == 0 else (size.share - smallest) / (largest - smallest)
        step = min(max(low + round(way * (high - low)), low + 1), high - 1)
        if (found := size_of(budget(step))) <= size.share + SLACK:
            low, smallest = step, found
        else:
            high, largest = step, found
    return budget(low)


def mean_kept(layer: LayerSpec, recipe: Recipe, n: int, budget: Budget, protected: int = 0) -> int:
    """The document's entries per head after n tokens; their mean, where heads or layers share a budget."""
    visible, scorer = layer.visible(n - protected), recipe.scorer
    if not scorer:
        return visible
    fewest = recipe.allocator.fewest(max(0, scorer.sinks - (n - visible)), scorer.newest)
    return min(visible, max(recipe.allocator.mean(visible, budget), fewest))


def estimated_bytes(spec: ModelSpec, recipe: Recipe, n: int, budget: Budget, protected: int = 0) -> int:
    """Of the document, which follows the `protected` tokens. It is counted as a report's `size` is.

    It is exact unless scores decide how many entries a format leaves whole.
    """
    scorer = recipe.scorer

    def held(layer: LayerSpec, first: int) -> int:
        """The newest tokens are kept where the recipe favours them, and elsewhere as often as any others."""
        kept, newest = mean_kept(layer, recipe, n, budget, protected), n - first
        visible = layer.visible(n - protected)
        if not scorer or newest >= visible:
            return min(kept, newest)
        if recipe.policy or scorer.newest >= newest:
            return min(newest, kept - min(kept, max(0, scorer.sinks - protected)))
        return newest * kept // visible

    def by_head(count: Callable[[LayerSpec], int]) -> Counts:
        counts = np.zeros((len(spec.layers), spec.kv_heads), np.int64)
        for group in spec.groups:
            counts[list(group.layers), : group.spec.kv_heads] = count(group.spec)
        return counts

    budgets = recipe.allocator.planes(budget, n - protected)
    planes = by_head(lambda layer: sum(mean_kept(layer, recipe, n, budget, protected) for budget in budgets))
    return recipe.encoding_at(budget).nbytes(spec, lambda first: by_head(lambda layer: held(layer, first)), n, planes)


def estimated_size(spec: ModelSpec, recipe: Recipe, n: int, budget: Budget, protected: int = 0) -> float:
    return share_of_document(spec, estimated_bytes(spec, recipe, n, budget, protected), n - protected)


def share_of_document(spec: ModelSpec, nbytes: int, tokens: int) -> float:
    """A size: the bytes as a share of the full cache of a document of so many tokens."""
    return nbytes / full if tokens and (full := spec.cache_bytes(tokens, NUMBER_BYTES)) else 1.0


def growth_size(spec: ModelSpec, recipe: Recipe, n: int, target: Target) -> float:
    """The size at which a document of n tokens is to grow."""
    return target.share if isinstance(target, Size) else estimated_size(spec, recipe, n, target)


def nearest_reachable(size: Size, recipe: Recipe, n: int, size_of: Callable[[Budget], float]) -> float | None:
    """None if the size itself can be reached."""
    smallest = size_of(Budget(1.0))
    if not n or smallest <= size.share + (SLACK if recipe.scorer else QUOTED):
        return None
    return float(np.ceil(smallest * 1e4 - SLACK)) / 1e4 if recipe.scorer else round(smallest, 3)


def check_reachable(size: Size, recipe: Recipe, n: int, size_of: Callable[[Budget], float]) -> None:
    if nearest := nearest_reachable(size, recipe, n, size_of):
        why = f"with {n:,} tokens," if recipe.scorer else "it removes nothing, so"
        asked, nearest = 100 * size.share, 100 * nearest
        raise RequestError(f"It cannot reach size {asked:.4g}%: {why} the nearest that it can reach is {nearest:.4g}%.")


def whole_bytes(spec: ModelSpec, recipe: Recipe, tokens: int) -> int:
    """Of a cache that holds so many tokens uncompacted."""
    return estimated_bytes(spec, recipe, tokens, Budget())


def protected_bytes(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int) -> int:
    """What the protected tokens add to a cache that has seen n tokens. A sliding layer may have lost them."""
    layers = ((ModelSpec((layer,)), protected.visible(layer, n)) for layer in spec.layers)
    return sum(count * (whole_bytes(one, recipe, 2) - whole_bytes(one, recipe, 1)) for one, count in layers if count)


def fixed_bytes(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int) -> int:
    """Of a cache that has seen n tokens, and holds only the protected ones that its windows still reach."""
    layers = (whole_bytes(ModelSpec((layer,)), recipe, max(1, protected.visible(layer, n))) for layer in spec.layers)
    return sum(layers) + spec.state_numbers * NUMBER_BYTES


def share_within(spec: ModelSpec, recipe: Recipe, protected: Protected, n: int, limit: float) -> float:
    """The size for the tokens that are not protected, if the whole cache of n tokens is to take `limit` bytes."""
    entries = spec.cache_bytes(n, NUMBER_BYTES) - spec.state_numbers * NUMBER_BYTES
    spare = max(0.0, limit - fixed_bytes(spec, recipe, protected, n))
    return spare / max(1, entries) * n / max(1, n - len(protected))
