"""Scoring again while decoding, and R-KV against its authors' rules."""

import math

import pytest
import torch
from oracle import ids
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvdemo
from kvdemo import Lane, parts
from kvdemo.parts import Layer, LayerSpec
from kvdemo.strategies import rkv


def authors_scores(queries, keys, window, kernel, mix):
    """One KV head's, by the rules of the authors' code, a number at a time."""
    n, past = len(keys), len(keys) - window
    cosine = [
        [float(torch.cosine_similarity(a, b, 0)) * (i != j) for j, b in enumerate(keys)] for i, a in enumerate(keys)
    ]
    for row in cosine:
        row[max([j for j in range(n) if row[j] > 0.5], default=0)] = 0
    redundancy = torch.tensor(cosine).mean(0).softmax(0)
    logits = [[max(float(head[at] @ key) for head in queries) for key in keys[:past]] for at in range(-window, 0)]
    votes = (torch.tensor(logits) / math.sqrt(keys.shape[1])).softmax(1).mean(0)
    pooled = torch.tensor([max(votes[max(0, at - kernel // 2) : at + kernel // 2 + 1]) for at in range(past)])
    return mix * pooled - (1 - mix) * redundancy[:past]


@pytest.mark.parametrize("seed", range(3))
def test_rkv_scores_by_its_authors_rules(seed, monkeypatch):
    monkeypatch.setattr(rkv, "ROWS", 7)
    draw = torch.Generator().manual_seed(seed)
    queries, keys = torch.randn((2, 3, 30, 8), generator=draw), torch.randn((2, 30, 8), generator=draw)
    scores = kvdemo.recipe("rkv").scorer.score(Layer(LayerSpec(2, 3, 8, 8, 8**-0.5), 0, queries, keys, keys))
    for head in range(2):
        torch.testing.assert_close(scores[head, :22], authors_scores(queries[head], keys[head], 8, 7, 0.07))


@torch.inference_mode()
def test_rkv_cuts_a_full_buffer_to_the_best_entries_and_the_window(tiny, stock):
    """In the first layer, keys and queries do not depend on what was evicted."""
    request = {
        "context_ids": ids(20),
        "question_ids": ids(2, 1),
        "lanes": [Lane("rkv", budget=20, options={"interval": 12})],
    }
    before, after = (kvdemo.run(request | {"forced_ids": ids(11, 2)[:steps]}, tiny()).lanes[0] for steps in (10, 11))
    assert {len(head) for layer in before.final_kept for head in layer} == {31}
    model, tokens = stock().model, torch.tensor([ids(20) + ids(2, 1) + ids(11, 2)[:10]])
    first, hidden = model.layers[0].self_attn, model.layers[0].input_layernorm(model.embed_tokens(tokens))
    queries, keys = (
        linear(hidden).view(1, 32, -1, first.head_dim).transpose(1, 2) for linear in (first.q_proj, first.k_proj)
    )
    queries, keys = apply_rotary_pos_emb(queries, keys, *model.rotary_emb(hidden, torch.arange(32)[None]))
    for head, (own_queries, own_keys) in enumerate(zip(queries[0].unflatten(0, (2, -1)), keys[0], strict=True)):
        best = authors_scores(own_queries, own_keys, 8, 7, 0.07).topk(12).indices.tolist()
        assert after.final_kept[0][head] == sorted(best) + list(range(24, 32))


@torch.inference_mode()
def test_a_scorer_scores_again_over_the_entries_that_are_held(tiny, stock):
    lane = Lane("decoding", budget=15, options={"scorer": "knorm", "interval": 10})
    [result] = kvdemo.run(
        {"context_ids": ids(30), "question_ids": [5], "forced_ids": ids(40, 2), "lanes": [lane]}, tiny()
    ).lanes
    keys = stock()(torch.tensor([[*ids(30), 5, *ids(40, 2)[:-1]]]), use_cache=True).past_key_values.layers[0].keys[0]
    for head, norms in zip(result.final_kept[0], keys.norm(dim=2), strict=True):
        torch.testing.assert_close(norms[head].sort().values, norms.sort().values[:15])


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3"])
@pytest.mark.parametrize("name", ["rkv", "decoding"])
def test_the_budget_holds_within_the_interval_also_when_the_ratio_moves(name, family, tiny):
    lanes = [Lane(name, 0.5, options={"interval": 6, "window": 4, "keys": "q8_0"})]
    request = {"context_ids": ids(60), "forced_ids": ids(60, 2), "ratio_changes": [{"step": 30, "ratio": 0.8}]}
    [lane] = kvdemo.run(request | {"lanes": lanes}, tiny(family)).lanes
    assert 23 <= max(len(head) for layer in lane.final_kept for head in layer) < 23 + 6


def test_a_scorer_that_needs_more_is_refused_by_what_it_needs(tiny):
    with pytest.raises(kvdemo.RequestError, match=r"Decoding.*cannot score again.*replay"):
        kvdemo.run({"context": "abc", "lanes": [Lane("decoding", options={"scorer": "kvzip"})]}, tiny())


def test_a_plugins_policy_sees_keys_and_values(tiny, own_registry):
    class ShortestKeys(parts.Policy):
        reads_entries = True

        def priority(self, slots):
            assert slots.values.shape == slots.keys.shape
            return -slots.keys.norm(dim=-1)

    @kvdemo.register
    class Mine(kvdemo.Evicting):
        name = "mine"

        def recipe(self):
            return parts.Recipe(kvdemo.recipe("knorm").scorer, policy=ShortestKeys())

    lanes = [Lane("mine", budget=15), Lane("decoding", budget=15, options={"scorer": "knorm", "interval": 1})]
    mine, built_in = kvdemo.run({"context_ids": ids(30), "forced_ids": ids(20, 2), "lanes": lanes}, tiny()).lanes
    assert mine.final_kept[1:] == built_in.final_kept[1:] and max(mine.final_kept[1][0]) > 30
