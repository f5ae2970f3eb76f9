"""The recipe behind each strategy's name."""

from kvdemo.parts import MIXED_BITS, Encoding, Policy, Recipe, RequestError, Scorer
from kvdemo.schema import catalogue
from kvdemo.schema.strategy import Strategy
from kvdemo.strategies.allocators import AcrossLayers, Pyramid, WithBits, WithinLayers
from kvdemo.strategies.chunkkv import ChunkMeans, WholeChunks
from kvdemo.strategies.prefixkv import LayerImportance, PrefixKVPolicy, Profile, ThresholdSearch
from kvdemo.strategies.rewrites.attention_matching import AttentionMatching
from kvdemo.strategies.rewrites.deep_thinking import DeepThinking
from kvdemo.strategies.rewrites.merging import Merging
from kvdemo.strategies.rewrites.probe_matching import ProbeMatching
from kvdemo.strategies.rewrites.quantised_prefill import QuantisedPrefill
from kvdemo.strategies.scorers.compactor import Compactor
from kvdemo.strategies.scorers.criticalkv import CriticalKV
from kvdemo.strategies.scorers.cur import CUR
from kvdemo.strategies.scorers.expected_attention import ExpectedAttention
from kvdemo.strategies.scorers.h2o import HeavyHitters, HeavyHittersPolicy
from kvdemo.strategies.scorers.keydiff import KeyDiff
from kvdemo.strategies.scorers.knorm import KeyNorm
from kvdemo.strategies.scorers.kvzip import KVgrad, KVzip, KVzipPlus
from kvdemo.strategies.scorers.lagkv import LagKV
from kvdemo.strategies.scorers.observed_attention import ObservedAttention
from kvdemo.strategies.scorers.peak_attention import PeakAttention
from kvdemo.strategies.scorers.probe_attention import ProbeAttention
from kvdemo.strategies.scorers.random import Random
from kvdemo.strategies.scorers.snapkv import SnapKV
from kvdemo.strategies.scorers.tova import LatestAttention, LatestAttentionPolicy
from kvdemo.strategies.think import ChannelRanking, KeyChannels


def preset(strategy: Strategy, inner: Recipe | None) -> Recipe:
    """`inner` is the recipe of the strategy that a wrapper's option `scorer` names."""
    match strategy:
        case catalogue.Full() | catalogue.KIVI():
            return Recipe()
        case catalogue.Quantised(while_reading=while_reading):
            return Recipe(rewrite=QuantisedPrefill(Encoding.of(strategy.storage)) if while_reading else None)
        case catalogue.Auto(chooses_bits=mixed):
            allocator = WithBits() if mixed else AcrossLayers()
            encoding = MIXED_BITS if mixed else Encoding()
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
        case catalogue.ChunkKV(chunk=length) if inner and inner.scorer:
            return Recipe(ChunkMeans(inner.scorer, length), WholeChunks(length))
        case catalogue.CriticalKV() if inner and inner.scorer:
            return Recipe(CriticalKV(inner.scorer))
        case catalogue.Merging(threshold=threshold) if inner:
            return Recipe(inner.scorer, inner.allocator, rewrite=Merging(threshold))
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
        case catalogue.KVzipPlus(sinks=sinks):
            return Recipe(KVzipPlus(sinks=sinks), AcrossLayers())
        case catalogue.KVgrad(sinks=sinks):
            return Recipe(KVgrad(sinks=sinks), AcrossLayers())
        case catalogue.LagKV(sinks=sinks, lag=lag):
            return Recipe(LagKV(lag, sinks=sinks))
        case catalogue.CUR(sinks=sinks, block=block):
            return Recipe(CUR(block, sinks=sinks))
        case catalogue.Compactor(sinks=sinks, newest=newest):
            return Recipe(Compactor(sinks=sinks, newest=newest))
        case catalogue.ThinK(window=window):
            return Recipe(Scorer(), KeyChannels(), rewrite=ChannelRanking(window))
        case catalogue.AttentionMatching():
            return Recipe(PeakAttention(sinks=4), AcrossLayers(), rewrite=AttentionMatching())
        case catalogue.DeepThinking():
            return Recipe(rewrite=DeepThinking(strategy.steps, strategy.step_size, strategy.momentum))
    raise NotImplementedError(f"{strategy.name} has no preset.")
