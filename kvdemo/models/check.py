"""No family is trusted by its name: at load, a decoder must give the logits that transformers gives."""

import random
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.models.shared_weights import sharing_weights
from kvdemo.steps import Steps, finish

PASSES = (18, 5, 1)  # a prefill, a question and a decoding step
# Passing a real window would take thousands of tokens, so both sides are checked with every window cut to this.
WINDOW = 8
_WINDOW_SETTING = re.compile(r"sliding_window|window_size|attention_chunk_size|index_topk")
# The error of the logits, relative to their spread. In 16 bits, rounding alone makes a few hundredths.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
QUANTISED_TOLERANCE = 0.05  # kernels for quantised weights round differently for one token and for many
BANNED = -1e29  # logits below this are of ids that the model never writes


class Unsupported(Exception):
    """Why a backend cannot run a model, as a clause about "it"."""


@dataclass(frozen=True)
class Reference:
    ids: Tensor  # [token]
    logits: Tensor  # [token, vocabulary]
    tolerance: float


def some_ids(vocabulary: int) -> list[int]:
    return random.Random(0).choices(range(vocabulary // 8, vocabulary // 2), k=sum(PASSES))


@torch.inference_mode()
def hf_logits(hf_model: Any, ids: list[int], **picture: Tensor) -> Reference:
    short = sharing_weights(hf_model)
    config = short.config.get_text_config(decoder=True)
    for owner in (config, *short.get_decoder().modules()):
        for name, value in list(vars(owner).items()):
            if _WINDOW_SETTING.fullmatch(name) and type(value) is int and value > WINDOW:
                setattr(owner, name, WINDOW)
    if hf_model.dtype == torch.float32 or config._attn_implementation != "sdpa":  # SDPA leaves out a soft cap
        config._attn_implementation = "eager"
    tokens = torch.tensor(ids, device=hf_model.device)
    logits = short.forward(input_ids=tokens[None], use_cache=False, return_dict=True, **picture).logits[0].float()
    quantised = getattr(hf_model.config, "quantization_config", None) is not None
    return Reference(tokens, logits, max(TOLERANCE[hf_model.dtype], QUANTISED_TOLERANCE * quantised))


@torch.inference_mode()
def compare(decoder: Decoder, reference: Reference, prefill: tuple[Tensor, Tensor | None] | None = None) -> None:
    """Raise Unsupported if they differ. `prefill` is what Vision.embed made of all but the last passes' tokens."""
    specs = [replace(layer, window=layer.window and min(layer.window, WINDOW)) for layer in decoder.spec.layers]
    count = len(reference.ids)
    lengths = [count - sum(PASSES[1:]), *PASSES[1:]]
    first, position_ids = prefill or (decoder.tokens(reference.ids[: lengths[0]]), None)
    positionings = [Positioning.of(decoder, count, position_ids)]
    prompt, *later = torch.arange(count, device=first.device).split(lengths)

    def read(batch: Batch, entries: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
        def attend(index: int, projected: Tensor) -> Steps[Tensor]:
            layer = Layer.from_projected(specs[index], index, projected, entries.get(index))
            entries[index] = layer.keys, layer.values
            return layer.rows()

        return finish(decoder.forward(batch, attend, slice(None)))

    entries: dict[int, tuple[Tensor, Tensor]] = {}
    batch = Batch(first, prompt, positionings, [{}], position_ids=position_ids)
    logits = [read(batch, entries)]
    read(Batch(first[:2], prompt[:2], positionings, [{}]), {})  # another request, in case a module keeps state
    for positions in later:
        batch = Batch(decoder.tokens(reference.ids[positions]), positions, positionings, batch.states)
        logits.append(read(batch, entries))
    errors = _errors(torch.cat(logits), reference.logits)
    picture, text = errors[: -sum(PASSES)], errors[-sum(PASSES) :]
    stages = {
        "a picture's tokens": picture,
        "the first tokens": text[:WINDOW],
        "later tokens": text[WINDOW : PASSES[0]],
        "tokens that follow a cache": text[PASSES[0] :],
    }
    for stage, stage_errors in stages.items():  # by medians, because a rounding can send one token to another expert
        if len(stage_errors) and not (error := float(stage_errors.median())) <= reference.tolerance:
            raise Unsupported(
                f"with kvdemo's attention its logits differ from transformers' on {stage}, by {error:.1%} of "
                f"their spread, where {reference.tolerance:.1%} is allowed"
            )


def _errors(ours: Tensor, hf_model: Tensor) -> Tensor:
    """[token]."""
    written = (hf_model > BANNED).all(0)
    return (ours - hf_model)[:, written].std(1) / hf_model[:, written].std(1).clamp(min=1e-12)
