"""A request's precision, what it costs, and the choice of a device."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from conftest import DATA
from oracle import ids
from safetensors.torch import load_file, save_file
from tiny import SHAPE, byte_tokenizer
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


def saved_as(dtype, source, target):
    """A copy of a model whose weights are in `dtype`. Its config still names float32."""
    shutil.copytree(source, target)
    weights = load_file(target / "model.safetensors")
    save_file({name: weight.to(dtype) for name, weight in weights.items()}, target / "model.safetensors")
    return target


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        (family, torch.bfloat16)
        for family in ("llama", "gemma3", "phi3", "gpt2", "opt-350m", "llava", "chameleon", "midm")
    ]
    + [("qwen2", torch.float16), ("qwen3", torch.float32)],
)
def test_int8_from_any_checkpoint_is_the_float32_model_rounded_and_has_its_identity(family, dtype, folder, tmp_path):
    path = saved_as(dtype, DATA / "tiny-midm" if family == "midm" else folder(family), tmp_path / "model")
    direct, rounded_later = kvdemo.load_model(path, "cpu", "int8"), load.quantised(kvdemo.load_model(path, "cpu"))
    assert (direct.identity, direct.weight_bytes) == (rounded_later.identity, rounded_later.weight_bytes)
    request = {"context_ids": list(range(5, 45)), "forced_ids": [7, 8, 9], "lanes": [{"strategy": "full"}]}
    ours, theirs = (kvdemo.run(request, model).lanes[0].logprobs for model in (direct, rounded_later))
    assert ours == pytest.approx(theirs, abs=1e-5)


class Float32Matrices(TorchDispatchMode):
    """Notes the most bytes that float32 matrices of that many `numbers` have held at once."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers, self.most, self._held = numbers, 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for tensor in tree_leaves((arguments, result)):
            is_wide = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32 and tensor.is_cpu
            if is_wide and tensor.numel() in self.numbers:
                self._held[StorageWeakRef(tensor.untyped_storage())] = tensor.nbytes
        self._held = {storage: nbytes for storage, nbytes in self._held.items() if not storage.expired()}
        self.most = max(self.most, sum(self._held.values()))
        return result


@pytest.mark.kernels
def test_int8_widens_one_matrix_at_a_time(tmp_path):
    config = hf.LlamaConfig(**SHAPE | {"num_hidden_layers": 12, "intermediate_size": 101})
    hf.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    numbers, most = 101 * config.hidden_size, {}  # each of the 36 matrices of the MLPs has as many
    for dtype in ("float32", "int8"):
        with Float32Matrices({numbers, 2 * numbers}) as watched:
            kvdemo.load_model(tmp_path, "cpu", dtype)
        most[dtype] = watched.most / (4 * numbers)
    assert most["float32"] >= 36 and 1 <= most["int8"] <= 6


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
