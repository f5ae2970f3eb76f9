"""The methods of benchmarks/kvpress_reference.py, against kvpress's own results with real weights."""

import base64
import gzip
import json

import numpy as np
import oracle
import pytest
import torch
from conftest import DATA

import kvdemo
from kvdemo.engine.allocation import Allocation
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.eval.grid import parse_lanes
from kvdemo.steps import finish

KVPRESS = json.loads(gzip.decompress((DATA / "kvpress-recent.json.gz").read_bytes()))
TIE = 1e-3  # scores this close to the cut, relative to it, can fall on either side


@pytest.mark.parametrize("case", KVPRESS["cases"], ids=lambda case: case["name"])
def test_masks_tokens_and_log_probabilities(case, smol, monkeypatch):
    lanes = [kvdemo.Lane(**parse_lanes(run["lane"])[0], ratio=run["ratio"]) for run in case["runs"]]
    request = kvdemo.Request(
        context=case["context"], question_ids=case["question_ids"], max_new_tokens=8, ignore_eos=True
    )
    plan = resolve(smol, request.replace(drift=False))
    assert (plan.prompt.context, plan.prompt.question) == (case["context_ids"], case["question_ids"])
    shared = SharedContext(smol, plan, lanes)
    context, masks = finish(shared.read()), {}
    for run, own in zip(case["runs"], map(resolve_lane, lanes), strict=True):
        allocation = Allocation(smol.spec, context, own.recipe, own.target)
        ours, scores = allocation.keep(), allocation.analysis.scores
        bits = np.unpackbits(np.frombuffer(base64.b64decode(run["kept"]), np.uint8), count=ours.numel())
        theirs = masks[own.recipe, own.target] = torch.from_numpy(bits).view(ours.shape).bool()
        pool = (0, 1, 2) if run["lane"] in ("kvzip_plus", "kvgrad") else 2
        assert torch.equal(ours.sum(pool), theirs.sum(pool)), run["lane"]
        scores = scores.clamp(max=1) if run["lane"] == "lagkv" else scores  # kvpress's sinks and newest all tie
        cut = scores.masked_fill(ours, -torch.inf).amax(pool, keepdim=True)
        tied = (scores - cut).abs() <= TIE * (
            1 if run["lane"] == "compactor" else cut.abs()
        )  # its have a deviation of 1
        assert not ((ours != theirs) & ~tied).any(), run["lane"]

    # The answers are compared under their masks, since ties may have fallen the other way.
    monkeypatch.setattr(Allocation, "keep", lambda self, first=0: masks[self._recipe, self._budget][..., first:])
    for first in range(0, len(lanes), 12):
        report = finish(shared.run(lanes[first : first + 12]))
        for run, lane in zip(case["runs"][first:], report.lanes, strict=False):
            sure = next((step for step, margin in enumerate(run["answer_margins"]) if margin < 1e-3), 8)
            assert lane.token_ids[:sure] == run["answer_ids"][:sure], run["lane"]
            assert lane.logprobs[:sure] == pytest.approx(run["answer_logprobs"][:sure], abs=2e-4), run["lane"]
            held = oracle.as_mask(lane.kept, context.n).float().mean()
            assert lane.size == pytest.approx(1 - run["ratio"] / 2 if run["lane"] == "think_keys" else held)
