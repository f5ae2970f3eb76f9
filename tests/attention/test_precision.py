"""bfloat16 on a model whose attention logits are in the tens of thousands, as Qwen2.5-1.5B's are reported to be."""

import oracle
import pytest
import tiny as tiny_models
import torch
import transformers as hf
from oracle import ids
from recorder import record

import kvdemo
from kvdemo.attention.logits import attention_logits
from kvdemo.engine import step

REQUEST = {"context_ids": ids(120), "question_ids": ids(9, 1), "forced_ids": ids(40, 2)}
# The full lane, a lane with storage of its own, and one whose statistics take the prefill off the fused kernel.
LANES = [{"strategy": "full"}, {"strategy": "knorm", "ratio": 0}, {"strategy": "observed_attention", "ratio": 0}]


@pytest.fixture(scope="module")
def large_logits(tmp_path_factory):
    """The first layer's queries and keys share a constant, in a channel that rotates too slowly to matter."""
    folder = tmp_path_factory.mktemp("large-logits")
    torch.manual_seed(0)
    config = hf.Qwen2Config(**tiny_models.SHAPE, rope_parameters={"rope_type": "default", "rope_theta": 1e16})
    model = tiny_models.scramble(hf.AutoModelForCausalLM.from_config(config))
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight.view(-1, 8, 48)[:, 7], projection.bias.view(-1, 8)[:, 7] = 0, 256
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def error(logprobs, truth):
    return torch.tensor(logprobs).sub(torch.tensor(truth)).abs().mean()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("lanes", [LANES[:2], LANES], ids=["fused prefill", "prefill with statistics"])
def test_every_path_is_within_twice_the_error_of_stock(lanes, captured, large_logits, monkeypatch):
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    if captured:
        monkeypatch.setattr(step, "capturer", lambda device: record)
    report = kvdemo.run({**REQUEST, "lanes": lanes}, kvdemo.load_model(large_logits, "cpu", "bfloat16"))
    tokens = torch.tensor([oracle.fed(report, report.lanes[0])])

    @torch.no_grad()
    def stock(dtype):
        model = hf.AutoModelForCausalLM.from_pretrained(large_logits, dtype=dtype)
        return oracle.chosen(model(tokens).logits[0].double().log_softmax(-1), report.lanes[0])

    truth = stock(torch.float64)
    allowed = 2 * error(stock(torch.bfloat16), truth)
    assert [error(lane.logprobs, truth) < allowed for lane in report.lanes] == [True] * len(lanes)


@pytest.mark.parametrize("strategy", ["snapkv", "h2o"])
def test_scores_choose_as_they_do_in_float32(strategy, large_logits):
    request = {**REQUEST, "lanes": [{"strategy": strategy, "ratio": 0.3}]}
    [half], [single] = (
        kvdemo.run(request, kvdemo.load_model(large_logits, "cpu", dtype)).lanes for dtype in ("bfloat16", "float32")
    )
    for ours, theirs in zip(half.kept[0], single.kept[0], strict=True):
        assert len(set(ours) ^ set(theirs)) <= 4


def test_the_gpus_product_is_asked_for_in_float32():
    """Fake tensors check the call against torch's own rules for CUDA, with no device."""
    with torch._subclasses.FakeTensorMode():
        queries, keys = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in ((2, 3, 8), (2, 8, 5)))
        for out in (None, torch.empty((2, 3, 5), device="cuda")):
            logits = attention_logits(queries, keys, 0.5, out=out)
            assert (logits.dtype, logits.shape) == (torch.float32, (2, 3, 5))
