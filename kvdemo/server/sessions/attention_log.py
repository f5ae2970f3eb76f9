"""A run's attention by layer and head. It stays on the server, and the browser asks for the slice on show."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray

from kvdemo.engine.tracer import encode_attention
from kvdemo.schema.attention_codes import decode_attention
from kvdemo.schema.events import Step


class AttentionLog:
    def __init__(self) -> None:
        self._rows: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # per lane, per token [layer, head, end]
        self.nbytes = 0

    def add(self, step: Step) -> None:
        for token in step.tokens:
            if token.frame and token.frame.detail is not None:
                self._rows[token.lane].append(token.frame.detail)
                self.nbytes += token.frame.detail.nbytes

    @property
    def heads(self) -> int:
        """How many heads it tells apart: 1 where a long run is kept per layer, and 0 where nothing is kept."""
        return int(self._rows[0][0].shape[1]) if self._rows.get(0) else 0

    def rows(self, lane: int, layer: int, head: int | None, first: int) -> NDArray[np.uint8]:
        """[token, position], from new token `first` on. Without a head, the layer's average."""
        rows = [row[layer] for row in self._rows.get(lane, [])[first:]]
        if not rows:
            return np.zeros((0, 0), np.uint8)
        codes = np.stack(rows)
        if head is not None and self.heads > 1:
            return codes[:, head]
        return encode_attention(torch.from_numpy(decode_attention(codes).mean(1)))
