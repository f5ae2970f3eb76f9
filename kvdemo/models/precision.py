"""Lower precision than float32, and what it costs: its drift from float32 on a fixed text.

A lane's own drift is from the full cache in the same precision, and so never includes this.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvdemo.attention.layer import Layer
from kvdemo.cache.formats.base import TokenFormat
from kvdemo.cache.formats.ggml import KEY_ROTATION, Q4Blocks
from kvdemo.models.decoder import Batch, Decoder, Positioning
from kvdemo.models.shared_weights import with_weights_as
from kvdemo.models.tokenizer import Tokenizer
from kvdemo.steps import Steps, finish

TEXT = (
    "The ferry leaves the island twice a day, at seven in the morning and at four in the afternoon. In winter "
    "the second crossing is often cancelled, because the harbour is too shallow at low tide and the wind comes from "
    "the north. People who work on the mainland therefore keep a room there, and come home only at the weekend. "
    "Last year the council asked whether a bridge would be cheaper than a new boat, and the answer surprised everyone."
)
MOST_TOKENS = 96


@dataclass(frozen=True)
class Float32Reference:
    """What the model in float32 expects after each token of the text."""

    ids: Tensor  # [token]
    logprobs: Tensor  # [token, vocabulary], on the CPU

    def drift(self, decoder: Decoder) -> float:
        return _drift(self.logprobs, _logprobs(decoder, self.ids))


def key_drift(decoder: Decoder, tokenizer: Tokenizer, most: int) -> float:
    """What q4_0 on the keys alone costs. Large biases, as Qwen2.5's keys have, leave its few levels too far apart."""
    if not tokenizer.reads_text:
        return 0.0
    ids = torch.tensor(tokenizer.encode(TEXT)[: min(MOST_TOKENS, most)])
    return _drift(_logprobs(decoder, ids), _logprobs(decoder, ids, Q4Blocks(rotation=KEY_ROTATION)))


@torch.inference_mode()
def _logprobs(decoder: Decoder, ids: Tensor, keys: TokenFormat | None = None) -> Tensor:
    def attend(index: int, projected: Tensor) -> Steps[Tensor]:
        layer = Layer.from_projected(decoder.spec.layers[index], index, projected)
        layer.keys = keys.round_trip(layer.keys) if keys else layer.keys
        return layer.rows()

    ids = ids.to(decoder.device)
    positions, positioning = torch.arange(len(ids), device=ids.device), Positioning.of(decoder, len(ids), None)
    batch = Batch(decoder.tokens(ids), positions, [positioning], [{}])
    return finish(decoder.forward(batch, attend, slice(None))).log_softmax(-1).cpu()


def _drift(truth: Tensor, logprobs: Tensor) -> float:
    """Mean KL per token, as a lane's drift is."""
    return max(0.0, float(((truth - logprobs) * truth.exp()).nan_to_num().sum(1).mean()))


@torch.no_grad()
def float32_reference(hf_model: Any, tokenizer: Tokenizer) -> Float32Reference | None:
    """None where it cannot be done."""
    config = hf_model.config.get_text_config(decoder=True)
    if getattr(hf_model.config, "quantization_config", None) or not tokenizer.reads_text:
        return None
    most = min(MOST_TOKENS, getattr(config, "max_position_embeddings", None) or MOST_TOKENS)
    wide, ids = with_weights_as(hf_model, Tensor.float), torch.tensor(tokenizer.encode(TEXT)[:most])
    try:
        logits = wide.forward(input_ids=ids[None].to(hf_model.device), use_cache=False, return_dict=True).logits[0]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        logging.getLogger(__name__).warning("The drift from float32 cannot be measured: %r", error)
        return None
    return Float32Reference(ids, logits.float().log_softmax(-1).cpu())
