"""Choosing tokens. Every row gets the same random draws, so only the cache makes lanes differ."""

import torch
from torch import Tensor

from kvdemo.engine.plan import Decoding


class Sampler:
    def __init__(self, decoding: Decoding, device: torch.device) -> None:
        self._temperature, self._top_p = decoding.temperature, decoding.top_p
        self._generator = torch.Generator(device).manual_seed(decoding.seed)

    def choose(self, logprobs: Tensor) -> Tensor:
        """[row, vocabulary] → [row]."""
        if self._temperature < 1e-6:
            return logprobs.max(-1).indices
        scores = logprobs / self._temperature
        if self._top_p < 1:
            ordered, order = scores.softmax(-1).sort(descending=True)
            outside = ordered.cumsum(-1) - ordered >= max(self._top_p, 1e-9)
            scores = scores.masked_fill(outside.scatter(-1, order, outside), -torch.inf)
        # Gumbel noise per token id: rows that nearly agree then nearly always pick alike.
        noise = torch.rand(
            scores.shape[-1], generator=self._generator, dtype=torch.float32, device=scores.device
        ).clamp_(min=1e-20)
        return (scores - (-noise.log()).log()).max(-1).indices
