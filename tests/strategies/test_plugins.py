"""A plug-in that misbehaves harms only itself, and says how."""

import pytest
import torch
from oracle import ids

import kvdemo

OTHERS = [{"strategy": name} for name in ("full", "streaming_llm", "observed_attention", "keydiff")]
REQUEST = {"context_ids": ids(60), "question_ids": ids(3, 1), "forced_ids": ids(4, 2)}


@pytest.fixture
def run_with(own_registry, tiny):
    """Runs a lane that scores with the given function, ahead of the others."""

    def run(score):
        kvdemo.register(
            type(
                "Mine",
                (kvdemo.Evicting,),
                {"name": "mine", "score": score, "needs": ("received",), "__module__": __name__},
            )
        )
        return kvdemo.run({**REQUEST, "lanes": [{"strategy": "mine"}, *OTHERS]}, tiny())

    return run


@pytest.mark.parametrize("tensor", ["queries", "keys", "values", "positions", "received"])
def test_writing_in_place_leaves_the_other_lanes_as_they_were(tensor, run_with, tiny):
    def score(self, layer):
        getattr(layer, tensor).mul_(-1)
        return layer.values.norm(dim=-1)

    alone = kvdemo.run({**REQUEST, "lanes": OTHERS}, tiny())
    for beside, own in zip(run_with(score).lanes[1:], alone.lanes, strict=True):
        assert beside.kept == own.kept and beside.logprobs == pytest.approx(own.logprobs, abs=1e-4)


def test_a_score_that_is_not_a_number_is_refused_with_its_place(run_with):
    def score(self, layer):
        return torch.ones(layer.n).index_fill(0, torch.tensor(7), torch.nan if layer.index == 1 else torch.inf)

    with pytest.raises(kvdemo.KVDemoError, match=r"mine is not a number \(NaN\) in layer 1, at position 7"):
        run_with(score)


def test_an_exception_names_the_strategy_and_its_line(run_with):
    def score(self, layer):
        return layer.recent_attention("all")

    line = score.__code__.co_firstlineno + 1
    with pytest.raises(kvdemo.KVDemoError, match=rf"mine failed at test_plugins\.py, line {line}, with TypeError"):
        run_with(score)
