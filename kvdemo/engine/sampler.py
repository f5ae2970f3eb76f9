"""Choosing tokens, with transformers' processors. All rows get the same random draws, so only caches differ."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from kvdemo.cache.transfer import upload
from kvdemo.engine.plan import Decoding


class Sampler:
    def __init__(self, decoding: Decoding, prompt: list[int], device: torch.device) -> None:
        self._temperature, self._generator = decoding.temperature, torch.Generator(device).manual_seed(decoding.seed)
        self._warpers: list[Any] = [TopKLogitsWarper(decoding.top_k)] if decoding.top_k else []
        self._warpers += [TopPLogitsWarper(decoding.top_p)] * (decoding.top_p < 1)
        self._penalty: Any = decoding.repetition_penalty != 1 and RepetitionPenaltyLogitsProcessor(
            float(decoding.repetition_penalty)
        )
        self._seen = set(prompt) if self._penalty else set()
        self._presence, self._frequency = decoding.presence_penalty, decoding.frequency_penalty
        self._written = Counter[int]()

    def choose(self, logits: Tensor) -> Tensor:
        """[row, vocabulary] → [row]. With a penalty there is one row, as only a kept cache's questions have one."""
        if self._penalty:
            logits = self._penalty(upload([list(self._seen)], logits.device), logits)
        if self._written and (self._presence or self._frequency):  # as OpenAI defines them: on the answer's own tokens
            tokens, counts = upload(list(self._written.items()), logits.device).T
            logits = logits.index_add(1, tokens, -(self._presence + self._frequency * counts[None].to(logits.dtype)))
        if self._temperature < 1e-6:
            return logits.max(-1).indices
        scores = logits.log_softmax(-1) / self._temperature
        for warper in self._warpers:
            scores = warper(None, scores)
        # Gumbel noise per token id: rows that nearly agree then nearly always pick alike.
        noise = torch.rand(
            scores.shape[-1], generator=self._generator, dtype=torch.float32, device=scores.device
        ).clamp_(min=1e-20)
        return (scores - (-noise.log()).log()).max(-1).indices

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._written[token] += 1
