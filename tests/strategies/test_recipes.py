"""Strategies are recipes, and lanes that share a part share its work."""

import pytest
import torch
from cases import BUILT_IN, kivi
from oracle import ids

from kvdemo import Lane, Request
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.schema.spec import LayerSpec
from kvdemo.steps import finish
from kvdemo.strategies import attention_matching
from kvdemo.strategies.attention_matching import ReferenceQueries


def start(model, lanes, context=None):
    run = Run(model, resolve(model, Request(context_ids=ids(150), lanes=lanes, max_new_tokens=4)), start=context)
    return run, list(stream_run(run))[-1].report


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (Lane("snapkv"), [Lane("snapkv", options=kivi(4)), Lane("adakv"), Lane("pyramidkv"), Lane("kivi")]),
        (Lane("h2o"), [Lane("h2o", options={"while_decoding": False}), Lane("full")]),
        (Lane("prefixkv"), [Lane("prefixkv", options={"profile": [0.1, 0.2, 0.9], **kivi(2)})]),
        (Lane("attention_matching"), [Lane("attention_matching", 0.9, options=kivi(8))]),
    ],
)
def test_other_bits_allocators_and_policies_repeat_no_prefill(first, then, tiny):
    _, reused = start(tiny(), then, start(tiny(), [first])[0].context)
    assert reused.timing["prefill_reused"]
    for ours, alone in zip(reused.lanes, start(tiny(), then)[1].lanes, strict=True):
        assert (ours.final_kept, ours.token_ids) == (alone.final_kept, alone.token_ids)


def test_lanes_of_one_scorer_are_scored_once(tiny):
    run, _ = start(tiny(), [Lane("snapkv"), Lane("adakv", options=kivi(2)), Lane("snapkv", options={"window": 8})])
    assert len(run.context.analyses) == 2


def test_every_name_has_a_recipe_of_its_own():
    assert len({resolve_lane(Lane(name)).recipe for name in BUILT_IN}) == len(BUILT_IN)


def fit_by_the_paper(queries, keys, values, kept):
    """Both regressions whole, in float64."""

    def ridge(inputs, residual):
        return torch.linalg.solve(inputs.T @ inputs + 0.01 * torch.eye(len(kept)), inputs.T @ residual)

    weights = (queries @ keys.T).double().softmax(-1)
    shares, values = weights[:, kept], values.double()
    mass = (1 + ridge(shares, 1 - shares.sum(1))).clamp(0.05, 20)
    mixture = shares * mass / (shares @ mass)[:, None]
    return mass.log().float(), values[kept] + ridge(mixture, weights @ values - mixture @ values[kept])


@pytest.mark.parametrize("block", [256, 16])
def test_the_refit_is_exact_in_one_block_and_nearly_as_good_in_many(block, monkeypatch):
    monkeypatch.setattr(attention_matching, "BLOCK", block)
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(count, 8, generator=generator) for count in (900, 300, 300))
    kept = (queries @ keys.T).softmax(-1).amax(0).topk(64).indices.sort().values
    whole = (queries @ keys.T).softmax(-1) @ values, (queries @ keys.T).logsumexp(-1, keepdim=True)
    reference = ReferenceQueries(
        LayerSpec(1, 1, 8, 8), [0], torch.full((1, 900), 300), *(part[None] for part in (queries, *whole))
    )

    def fit():
        shares = attention_matching.Shares(reference, keys[kept][None], kept[None], torch.ones(1, 64, dtype=torch.bool))
        return [part[0] for part in finish(attention_matching.fit(shares, values[kept][None]))]

    ours = fit()
    monkeypatch.setattr(attention_matching, "HELD", 2 * 900 * 16)
    holding_two = fit()
    torch.testing.assert_close(ours, holding_two)
    exact = fit_by_the_paper(queries, keys, values, kept)

    def error(bias, fitted):
        answer = (queries @ keys[kept].T + bias).softmax(-1) @ fitted.float()
        return (answer - (queries @ keys.T).softmax(-1) @ values).square().mean()

    assert error(*ours) < 1.25 * error(*exact) < 0.5 * error(0, values[kept])
    if block == 256:
        torch.testing.assert_close(ours, exact, atol=1e-3, rtol=0, check_dtype=False)
