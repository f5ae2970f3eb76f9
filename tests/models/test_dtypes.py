"""A request's precision, what it costs, and the choice of a device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import ids

import kvdemo
from kvdemo.cache.formats.ggml import Q8Blocks
from kvdemo.models import load, precision

REQUEST = {"context_ids": ids(60), "forced_ids": ids(8, 2), "lanes": [{"strategy": "full"}, {"strategy": "snapkv"}]}


def rounded_to_8_bits(stock):
    """Only what multiplies: where the head shares the embeddings, looking a token up stays exact."""
    rounded = copy.deepcopy(stock)
    for module in rounded.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(Q8Blocks().round_trip(module.weight.detach()))
    return rounded


@torch.no_grad()
def logprobs(stock, tokens):
    return stock(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


@pytest.mark.kernels
def test_int8_is_the_model_with_q8_0_weights_and_reports_its_own_drift(folder, stock, tiny):
    report = kvdemo.run({**REQUEST, "model": folder(), "dtype": "int8"})
    rounded, forced = rounded_to_8_bits(stock()), REQUEST["forced_ids"]
    expected = logprobs(rounded, REQUEST["context_ids"] + forced)[59:-1][range(8), forced]
    assert report.lanes[0].logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    tokens = tiny().tokenizer.encode(precision.TEXT)[: precision.MOST_TOKENS]
    drift = F.kl_div(logprobs(rounded, tokens), logprobs(stock(), tokens), reduction="batchmean", log_target=True)
    assert report.timing["precision_drift"] == pytest.approx(float(drift), rel=0.02)
    assert (report.request.dtype, report.timing["dtype"]) == ("int8", "int8")
    assert f"drifts {report.timing['precision_drift']:.2g} from float32" in report.precision_note


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.kernels
def test_a_lanes_drift_leaves_out_that_of_the_precision(dtype, folder, tmp_path):
    lanes = [{"strategy": "knorm", "ratio": 0}, {"strategy": "knorm", "ratio": 0.5}]
    report = kvdemo.run({**REQUEST, "lanes": lanes, "model": folder(), "dtype": dtype})
    whole, halved = (max(lane.kl) for lane in report.lanes)
    # Rounding differs between a lane and its reference, unless only the weights are rounded.
    assert whole < {"bfloat16": 5, "float16": 5, "int8": 0.01}[dtype] * report.timing["precision_drift"] < halved
    report.save(tmp_path / "report.json")
    assert kvdemo.Report.load(tmp_path / "report.json").precision_note == report.precision_note != ""


def test_float32_has_nothing_to_note(folder):
    report = kvdemo.run({**REQUEST, "model": folder()})
    assert (report.timing["dtype"], report.precision_note, report.request.dtype) == ("float32", "", None)


def test_a_loaded_model_keeps_its_precision_and_the_report_says_which(tiny):
    report = kvdemo.run({**REQUEST, "dtype": "int8"}, tiny())
    assert report.request.dtype == report.timing["dtype"] == "float32"


@pytest.mark.kernels
def test_int8_from_a_loaded_model_leaves_that_model_alone(stock, folder):
    before = copy.deepcopy(stock().state_dict())
    adopted, loaded = (kvdemo.run(REQUEST, kvdemo.load_model(source, "cpu", "int8")) for source in (stock(), folder()))
    assert adopted.lanes[0].logprobs == pytest.approx(loaded.lanes[0].logprobs, abs=1e-5)
    torch.testing.assert_close(stock().state_dict(), before, atol=0, rtol=0)


def test_the_command_prints_the_cost_of_the_precision(command):
    status, out, _ = command("run", "--context", "go stop go stop", "--max-new-tokens", 2, "--dtype", "bfloat16")
    assert status == 0 and "That precision itself drifts" in " ".join(out.split())


def test_refusals(folder, monkeypatch):
    with pytest.raises(kvdemo.RequestError, match="one of float32, bfloat16, float16, int8"):
        kvdemo.run({**REQUEST, "dtype": "int4"})
    with pytest.raises(kvdemo.RequestError, match="int8 needs the native backend"):
        kvdemo.load_model(folder(), "cpu", "int8", backend="transformers")
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    with pytest.raises(kvdemo.RequestError, match="compiled kernels"):
        kvdemo.load_model(folder(), "cpu", "int8")


def test_a_mac_uses_mps_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("KVDEMO_DEVICE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert load.placement() == (torch.device("mps"), torch.float32)
    assert load.placement(dtype="int8") == (torch.device("cpu"), torch.float32)
    with pytest.raises(kvdemo.RequestError, match="only on a CPU"):
        load.placement("mps", "int8")
    with pytest.raises(kvdemo.RequestError, match="This machine has mps, cpu"):
        load.placement("cuda")
    monkeypatch.setenv("KVDEMO_DEVICE", "cpu")
    assert load.placement()[0].type == "cpu"
