"""A run's attention by layer and head. It stays on the server, and the browser asks for the slice on show."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from kvdemo.schema.attention_codes import decode_peak
from kvdemo.schema.events import Step

SINK = 14  # a position whose mean code over all heads and tokens is above this is looked at whatever the word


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
        """[token, position], from new token `first` on. Without a head, the layer's peak."""
        rows = [row[layer] for row in self._rows.get(lane, [])[first:]]
        if not rows:
            return np.zeros((0, 0), np.uint8)
        return np.stack(rows)[:, head] if head is not None and self.heads > 1 else np.stack(rows).max(1)

    def overview(self, lane: int, context: int) -> list[list[float]]:
        """[layer, head]: its strongest look into the context, as the mean over the answer. Sinks do not count."""
        codes = np.stack(self._rows[lane])[..., :context]
        sinks = codes.mean((0, 1, 2)) > SINK
        return decode_peak(codes[..., ~sinks].max(3, initial=0)).mean(0).round(3).tolist()
