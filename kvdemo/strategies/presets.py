"""The recipe behind each strategy's name."""

from dataclasses import replace

from kvdemo.cache.encoding import Encoding
from kvdemo.cache.formats import mixed_bits
from kvdemo.errors import RequestError
from kvdemo.schema import catalogue
from kvdemo.schema.strategy import Evicting, Strategy
from kvdemo.strategies.allocators import AcrossLayers, Pyramid, WithBits, WithinLayers
from kvdemo.strategies.parts import Policy, Scorer
from kvdemo.strategies.prefixkv import LayerImportance, PrefixKVPolicy, Profile, ThresholdSearch
from kvdemo.strategies.recipe import Recipe
from kvdemo.strategies.rewrites.attention_matching import AttentionMatching
from kvdemo.strategies.rewrites.deep_thinking import DeepThinking
from kvdemo.strategies.rewrites.probe_matching import ProbeMatching
from kvdemo.strategies.rewrites.quantised_prefill import QuantisedPrefill
from kvdemo.strategies.scorers.expected_attention import ExpectedAttention
from kvdemo.strategies.scorers.h2o import HeavyHitters, HeavyHittersPolicy
from kvdemo.strategies.scorers.keydiff import KeyDiff
from kvdemo.strategies.scorers.knorm import KeyNorm
from kvdemo.strategies.scorers.kvzip import KVzip
from kvdemo.strategies.scorers.observed_attention import ObservedAttention
from kvdemo.strategies.scorers.peak_attention import PeakAttention
from kvdemo.strategies.scorers.plugin import PluginScorer
from kvdemo.strategies.scorers.probe_attention import ProbeAttention
from kvdemo.strategies.scorers.random import Random
from kvdemo.strategies.scorers.snapkv import SnapKV
from kvdemo.strategies.scorers.tova import LatestAttention, LatestAttentionPolicy


def recipe_of(strategy: Strategy) -> Recipe:
    """`while_decoding` and the options of storage mean the same for every strategy that has them."""
    recipe = _preset(strategy)
    if isinstance(strategy, catalogue.Rolling) and not strategy.while_decoding:
        recipe = replace(recipe, policy=None)
    if strategy.storage.quantised:
        return replace(recipe, encoding=Encoding.of(strategy.storage, recipe.refits))
    return replace(recipe, encoding=replace(recipe.encoding, biased=recipe.refits))


def _preset(strategy: Strategy) -> Recipe:
    match strategy:
        case _ if hasattr(strategy, "recipe"):  # a strategy outside the catalogue can bring its own
            return strategy.recipe()
        case catalogue.Full() | catalogue.KIVI():
            return Recipe()
        case catalogue.Quantised(while_reading=while_reading):
            return Recipe(rewrite=QuantisedPrefill(Encoding.of(strategy.storage)) if while_reading else None)
        case catalogue.Auto(chooses_bits=mixed):
            allocator = WithBits() if mixed else AcrossLayers()
            encoding = Encoding(mixed_bits.KEYS, mixed_bits.VALUES) if mixed else Encoding()
            return Recipe(ProbeAttention(sinks=1), allocator, rewrite=ProbeMatching(), encoding=encoding, explains=True)
        case catalogue.Window():
            return Recipe(Scorer(), policy=Policy())
        case catalogue.StreamingLLM(sinks=sinks):
            return Recipe(Scorer(sinks=sinks), policy=Policy(sinks=sinks))
        case catalogue.H2O():
            return Recipe(HeavyHitters(), policy=HeavyHittersPolicy())
        case catalogue.TOVA():
            return Recipe(LatestAttention(newest=1), policy=LatestAttentionPolicy())
        case catalogue.PrefixKV(sinks=sinks, profile=profile):
            if isinstance(profile, str):
                raise RequestError("profile cannot name a file here. Upload the budget file, or give its numbers.")
            search = Profile(profile) if profile else ThresholdSearch(strategy.exact_budget)
            return Recipe(LayerImportance(sinks=sinks, newest=1), search, PrefixKVPolicy(profile, sinks=sinks))
        case catalogue.PyramidKV(window=window, kernel=kernel):
            return Recipe(SnapKV(kernel, newest=window), Pyramid(window))
        case catalogue.AdaKV(window=window, kernel=kernel):
            return Recipe(SnapKV(kernel, newest=window), WithinLayers())
        case catalogue.SnapKV(window=window, kernel=kernel):
            return Recipe(SnapKV(kernel, newest=window))
        case catalogue.ObservedAttention():
            return Recipe(ObservedAttention())
        case catalogue.ExpectedAttention(sinks=sinks):
            return Recipe(ExpectedAttention(sinks=sinks))
        case catalogue.KeyNorm():
            return Recipe(KeyNorm())
        case catalogue.KeyDiff():
            return Recipe(KeyDiff())
        case catalogue.Random():
            return Recipe(Random())
        case catalogue.KVzip(sinks=sinks):
            return Recipe(KVzip(sinks=sinks), AcrossLayers())
        case catalogue.AttentionMatching():
            return Recipe(PeakAttention(sinks=4), AcrossLayers(), rewrite=AttentionMatching())
        case catalogue.DeepThinking():
            return Recipe(rewrite=DeepThinking(strategy.steps, strategy.step_size, strategy.momentum))
    assert isinstance(strategy, Evicting)
    return Recipe(PluginScorer(replace(strategy, bits=None, **dict.fromkeys(strategy.storage_options))))
