"""How to put a lane into service: with an engine's flags, or else through kvdemo's own."""

from dataclasses import replace

from kvdemo.schema.lane import Lane
from kvdemo.schema.report import LaneReport
from kvdemo.schema.storage import UNQUANTISED, Storage
from kvdemo.verdicts.records import Serving

LLAMA_CPP_TYPES = {UNQUANTISED, "q8_0", "q4_0"}
BLOCK, ROTATED_BLOCK = 32, 64  # what llama.cpp needs a head's width to be a multiple of, to quantise and to rotate
OWN_CODE = "serve it with kvdemo chat --port, or call for_generate."


def serving(lane: Lane, result: LaneReport) -> Serving | None:
    """None for the full cache, which every engine runs."""
    settings, storage = lane.settings, lane.storage
    if lane.is_full:
        return None
    if settings and settings.own_format:
        widths = result.details.get("head_widths")
        widths = [head_dim for head_dim in widths if isinstance(head_dim, int)] if isinstance(widths, list) else []
        if result.details.get("latent"):  # its values are a part of its keys
            storage = replace(storage, values=storage.keys)
        late = not getattr(settings, "while_reading", False)
        if {storage.keys, storage.values} <= LLAMA_CPP_TYPES:
            return _llama_cpp(storage, widths, late)
        if storage.keys == storage.values == "fp8" and not storage.rotate:
            return _with_flags("vLLM", "--kv-cache-dtype fp8", late)
        if storage.keys == storage.values == "turboquant":
            return Serving(None, None, f"vLLM's turboquant types differ from the paper's. For this one, {OWN_CODE}")
    return Serving(None, None, f"To use it elsewhere, {OWN_CODE}")


def _llama_cpp(storage: Storage, widths: list[int], late: bool) -> Serving:
    block, task = (ROTATED_BLOCK, "rotate") if storage.rotate else (BLOCK, "quantise")
    if odd := [head_dim for head_dim in widths if head_dim % block]:
        return Serving(None, None, f"llama.cpp cannot {task} heads of width {odd[0]}, so {OWN_CODE}")
    flags = f"--cache-type-k {storage.keys} --cache-type-v {storage.values}"
    flags += "" if storage.values == UNQUANTISED else " --flash-attn on"
    more = ", and set LLAMA_ATTN_ROT_DISABLE=1" * (storage.rotate is False)
    if storage.keys != storage.values:  # or else its attention falls back to the CPU
        more += ". On CUDA, build it with -DGGML_CUDA_FA_QUANTS=all: a default build is quick only with equal types"
    return _with_flags("llama.cpp", flags, late, more)


def _with_flags(engine: str, flags: str, late: bool, more: str = "") -> Serving:
    warning = f" Unlike this lane, {engine} already quantises during the prefill." * late
    return Serving(engine, flags, f"Start {engine} with {flags}{more}.{warning}")
