"""ThinK's narrower keys, and the strategies that build on another's scores."""

import oracle
import pytest
import torch
from cases import kivi
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids
from transformers import DynamicCache

import kvdemo
from kvdemo import Lane
from kvdemo.engine.plan import resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.steps import finish
from kvdemo.strategies.common.interleaving import interleave
from kvdemo.strategies.common.wrapper import Wrapper

REQUEST = {"context_ids": ids(90), "question_ids": ids(3, 1), "forced_ids": ids(6, 2)}


def run(model, *lanes, **changes):
    return kvdemo.run({**REQUEST, "lanes": list(lanes), **changes}, model).lanes


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama-wide", "mistral", "gpt_neox"])
def test_narrowed_keys_equal_stock_with_those_channels_zeroed(family, tiny, folder):
    model, lane = tiny(family), Lane("think_keys", 0.5)
    plan = resolve(model, kvdemo.Request(**REQUEST, lanes=[lane]))
    [ranked] = finish(SharedContext(model, plan, [lane]).read()).rewriters.values()
    stock = oracle.stock(folder(family))
    cache = DynamicCache(config=stock.config)
    stock(torch.tensor([REQUEST["context_ids"]]), cache=cache)
    for index, layer in enumerate(cache.layers):
        channels = finish(ranked.entries(index, None)).channels
        layer.keys.scatter_(
            3, channels[None, :, None, channels.shape[1] // 2 :].expand(-1, -1, layer.keys.shape[2], -1), 0
        )
    logits = stock(torch.tensor([REQUEST["question_ids"] + REQUEST["forced_ids"][:-1]]), cache=cache).logits[0, -6:]
    full, own = run(model, Lane("full"), lane)
    assert own.logprobs == pytest.approx(logits.log_softmax(1)[range(6), REQUEST["forced_ids"]].tolist(), abs=1e-4)
    assert own.size == 0.75 and own.kept == full.kept and own.drift > 1e-4


def test_narrowed_keys_free_their_bytes_and_later_keys_stay_whole(tiny):
    model = tiny("llama-wide")
    full, own = run(model, Lane("full"), Lane("think_keys", 0.75))
    assert full.held_bytes - own.held_bytes == model.spec.cache_bytes(90, 2) * 0.375
    assert own.cache_bytes < 0.67 * full.cache_bytes and "16 of its 64 channels" in own.details["choice"]


@pytest.mark.parametrize("options", [kivi(8), {"keys": "q8_0", "values": "q8_0"}])
def test_narrowed_keys_take_any_format(options, tiny):
    plain, packed = run(
        tiny("llama-wide"), Lane("think_keys"), Lane("think_keys", options=options), forced_ids=ids(50, 2)
    )
    assert (
        packed.size < plain.size
        and torch.tensor(packed.logprobs).sub(torch.tensor(plain.logprobs)).abs().median() < 0.1
    )


def test_narrowed_keys_survive_growth_and_a_rebuild_in_a_static_block(tiny):
    request = {**REQUEST, "forced_ids": ids(270, 2), "lanes": [Lane("think_keys", 0.5)], "drift": False}
    there_and_back = [{"step": 269, "ratio": 0.5 + 1e-9}]  # the same channels
    batcher = kvdemo.Batcher(tiny())
    batcher.submit({**request, "ratio_changes": there_and_back})
    [(_, rebuilt)] = batcher.results()
    assert rebuilt.lanes[0].logprobs == pytest.approx(kvdemo.run(request, tiny()).lanes[0].logprobs, abs=1e-3)


def test_what_think_cannot_do_is_refused(tiny):
    with pytest.raises(kvdemo.RequestError, match="takes a ratio or a size, not a budget"):
        Lane("think_keys", budget=8)
    with pytest.raises(kvdemo.RequestError, match=r"nearest that it can reach is 5\d"):
        run(tiny(), Lane("think_keys", size=0.4))


@pytest.mark.parametrize("scorer", Wrapper.choices()["scorer"])
def test_every_scorer_can_be_wrapped(scorer, tiny):
    lanes = [Lane(name, 0.6, options={"scorer": scorer}) for name in ("chunkkv", "criticalkv", "merging")]
    inner, chunks, critical, merged = run(tiny(), Lane(scorer, 0.6), *lanes)
    assert merged.kept == inner.kept and critical.achieved_ratio == pytest.approx(0.6)
    for layer in chunks.kept:
        starts = {position // 20 * 20 for position in layer[0]}
        assert len(starts) == 2 and layer == [[at for at in range(90) if at // 20 * 20 in starts]] * len(layer)


@pytest.mark.parametrize("scorer", ["full", "chunkkv", "think_keys", "snapvk"])
def test_a_scorer_that_is_none_is_refused(scorer, tiny):
    with pytest.raises(kvdemo.RequestError, match="snapkv"):
        run(tiny(), Lane("merging", options={"scorer": scorer}))


def test_wrappers_share_snapkv_s_analysis(tiny):
    lanes = [Lane(name, options={"window": 8}) for name in ("snapkv", "chunkkv", "criticalkv", "merging")]
    plan = resolve(tiny(), kvdemo.Request(**REQUEST, lanes=lanes))
    names = [scorer.name for scorer in finish(SharedContext(tiny(), plan, lanes).read()).analyses]
    assert names == ["WindowVotes", "ChunkMeans", "ProjectedValues", "TwoStages"]


@given(st.integers(1, 30).flatmap(lambda n: st.tuples(*[st.permutations(range(n))] * 2)))
def test_interleaving_gives_each_order_half_of_every_budget(orders):
    first, second = orders
    order = interleave(first, second)
    for m in range(len(first) + 1):
        half = first[: m // 2]
        assert set(order[:m]) == {*half, *[entry for entry in second if entry not in half][: m - m // 2]}
