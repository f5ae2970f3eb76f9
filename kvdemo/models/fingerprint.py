"""What a model computes on a few fixed tokens: some of its logits, keys and values, with a sketch of its weights.

It is computed in float32, from weights that are rounded to 16 bits. So precision and device do not change it.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.models.check import BANNED
from kvdemo.models.shared_weights import sharing_weights, with_weights_as
from kvdemo.models.weight_sketch import plain_weights, same_weights, sketch

TOKENS, SAMPLES = 24, 8
FURTHEST = 1000  # position, so that slow rotary frequencies show too
# The mean difference that is allowed, as a share of the numbers' size. Another processor makes up to 3e-5.
TOLERANCE = 3e-4
ROUNDED_TWICE = 0.08  # a float32 checkpoint that was loaded in float16 makes 0.03
ROUNDED_PRODUCTS = 0.02  # with quantised weights or TF32, each kernel rounds in its own way
MOST_REMEMBERED = 16

_remembered: dict[bytes, "Fingerprint"] = {}


@dataclass(frozen=True)
class Fingerprint:
    rows: list[list[float]]
    rounding: str  # "float16" or "products", if either has rounded in a way that cannot be repeated
    weights: str = ""  # their sketch

    def matches(self, other: "Fingerprint") -> bool:
        if list(map(len, self.rows)) != list(map(len, other.rows)) or not same_weights(self.weights, other.weights):
            return False
        if "products" in (roundings := {self.rounding, other.rounding}):
            return self.distance(other) <= ROUNDED_PRODUCTS
        return self.distance(other) <= (TOLERANCE if len(roundings) == 1 else ROUNDED_TWICE)

    def distance(self, other: "Fingerprint") -> float:
        ours, theirs = (torch.tensor(one.rows, dtype=torch.float64) for one in (self, other))
        return float(((ours - theirs).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-9)).mean())


def fingerprint(hf_model: Any) -> Fingerprint:
    """It takes a pass that converts every weight."""
    coarse = getattr(hf_model.config, "quantization_config", None) or torch.get_float32_matmul_precision() != "highest"
    rounding = "products" if coarse else "float16" if hf_model.dtype == torch.float16 else ""
    rows = _observe(with_weights_as(hf_model, lambda weight: weight.bfloat16().half().float().nan_to_num_()))
    return Fingerprint(
        [[float(f"{number:.7g}") for number in row] for row in rows.tolist()], rounding, sketch(hf_model)
    )


def current_fingerprint(hf_model: Any) -> Fingerprint:
    """For a model that its owner may change. While nothing has, this takes a plain pass and a sum of each weight."""
    sums = torch.stack([weight.sum(dtype=torch.float32) for weight in plain_weights(hf_model).values()]).cpu()
    key = hashlib.sha256(_observe(sharing_weights(hf_model)).numpy().tobytes() + sums.numpy().tobytes()).digest()
    if not (found := _remembered.get(key)):
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = fingerprint(hf_model)
    return found


@torch.inference_mode()
def _observe(model: Any) -> Tensor:
    """[row, SAMPLES]: a row of logits for each token, and then the last token's key and value in each layer."""
    config = model.config.get_text_config(decoder=True)
    switch = getattr(config, "original_max_position_embeddings", None) or 0  # past it, LongRoPE has other frequencies
    last = min(max(FURTHEST, switch), (getattr(config, "max_position_embeddings", None) or FURTHEST) - 1)
    steps = torch.arange(TOKENS, device=model.device)
    ids = (steps * 1237 + 101) % min(config.vocab_size, 30_000)
    positions = steps.clamp(max=last).maximum(steps**4 * last // (TOKENS - 1) ** 4)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    with torch.autocast(model.device.type, enabled=False):
        output = model.forward(
            **{name: tensor[None] for name, tensor in inputs.items()}, use_cache=True, return_dict=True
        )
    logits = output.logits[0, :, ids[:SAMPLES]].float()
    logits = logits.where(logits > BANNED, 0)
    rows = list(logits - logits.mean(1, keepdim=True))
    for layer in output.cache.layers:
        for vectors in (getattr(layer, side, None) for side in ("keys", "values")):
            if vectors is not None and vectors.ndim == 4 and len(last_entry := vectors[0, :, -1:].flatten()):
                rows.append(last_entry[steps[:SAMPLES] * 37 % len(last_entry)].float())
    return torch.stack(rows).nan_to_num().cpu()
