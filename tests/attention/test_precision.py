"""bfloat16 on a model whose attention logits are in the tens of thousands, as Qwen2.5-1.5B's are reported to be."""

import oracle
import pytest
import tiny as tiny_models
import torch
import transformers as hf
from oracle import ids
from recorder import record

import kvdemo
from kvdemo.engine import graphs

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
        monkeypatch.setattr(graphs, "capturer", lambda device: record)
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


@pytest.fixture(scope="module")
def biased_keys(tmp_path_factory):
    """A few channels of every key have a bias in the hundreds, as Qwen2.5's do."""
    folder = tmp_path_factory.mktemp("biased-keys")
    torch.manual_seed(0)
    config = hf.Qwen2Config(
        **tiny_models.SHAPE, head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 1e16}
    )
    model = tiny_models.scramble(hf.AutoModelForCausalLM.from_config(config))
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.view(2, 64)[:, [30, 31, 62, 63]] = torch.tensor([316.0, -200, 150, 260])
            layer.self_attn.k_proj.weight.view(2, 64, 48)[:, [30, 31, 62, 63]] *= 0.03
            layer.self_attn.q_proj.bias.view(6, 64)[:, [30, 31, 62, 63]] = 100
    model.bfloat16().save_pretrained(folder)
    tiny_models.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("options", [{}, {"keys": "f16"}], ids=["mixed bits", "unquantised"])
def test_auto_holds_in_bfloat16_when_keys_have_large_biases(options, biased_keys):
    request = {**REQUEST, "forced_ids": ids(4, 2), "lanes": [{"strategy": "auto", "size": 0.5, "options": options}]}
    half, single = (
        kvdemo.run(request, kvdemo.load_model(biased_keys, "cpu", dtype)).lanes[0].drift
        for dtype in ("bfloat16", "float32")
    )
    assert half < 3 * single + 0.002


def test_a_lane_says_when_its_model_s_keys_resist_quantising(biased_keys, smol):
    request = {**REQUEST, "lanes": [{"strategy": name} for name in ("q4_0", "auto", "knorm")]}
    lanes = kvdemo.run(request, biased_keys).lanes
    assert ["resist quantising" in lane.details.get("warning", "") for lane in lanes] == [True, False, False]
    assert "warning" not in kvdemo.run(request | {"lanes": request["lanes"][:1]}, smol).lanes[0].details
