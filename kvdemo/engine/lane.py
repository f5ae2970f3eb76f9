"""One lane of a run: its cache or its row of the full cache, and what it has written."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvdemo.engine.pruned import Pruned
from kvdemo.events import Token
from kvdemo.models.text_stream import TextStream
from kvdemo.report import LaneReport, to_positions
from kvdemo.request import Lane
from kvdemo.sizes import Storage
from kvdemo.strategies import Strategy


@dataclass(eq=False)
class LaneState:
    spec: Lane
    strategy: Strategy
    storage: Storage
    pruned: Pruned | None  # None for `full`, which is a row of the reference cache
    kept: Tensor  # [layer, kv_head, context]
    text: TextStream
    details: dict[str, Any]
    reference_row: int | None  # the row of the full cache that reads this lane's tokens
    ratio: float | None
    tokens: list[Token] = field(default_factory=list)
    finish: str | None = None
    final_kept: Tensor | None = None

    @cached_property
    def movable(self) -> bool:
        return self.spec.movable

    @cached_property
    def size(self) -> float:
        return self.storage.size_of(self.kept.numpy())

    @property
    def departed(self) -> bool:
        return any(token.departs for token in self.tokens)

    def close(self, reason: str, seen: int) -> None:
        self.finish = reason
        everything = torch.ones((*self.kept.shape[:2], seen), dtype=torch.bool)
        self.final_kept = self.pruned.cache.held(seen).cpu() if self.pruned else everything

    def report(self, drift: bool) -> LaneReport:
        assert self.finish and self.final_kept is not None
        tokens, built = self.tokens, self.pruned.built if self.pruned else self.kept
        return LaneReport(
            strategy=self.strategy.name,
            ratio=self.spec.ratio if self.strategy.follows_ratio or self.spec.options.get("profile") else 0.0,
            achieved_ratio=1 - int(self.kept.sum()) / self.kept.numel() if self.kept.numel() else 0.0,
            token_ids=[token.id for token in tokens],
            text="".join(token.text for token in tokens),
            logprobs=[token.logprob for token in tokens],
            kl=[token.kl or 0.0 for token in tokens] if drift else None,
            kept=to_positions(self.kept.numpy()),
            final_kept=to_positions(self.final_kept.numpy()),
            cache_bytes=tokens[-1].cache_bytes,
            index_bytes=self.pruned.cache.index_bytes if self.pruned else 0,
            size=self.size,
            held_bytes=self.storage.held_bytes(built.numpy(), self.final_kept.numpy()),
            pieces=[token.text for token in tokens],
            first_divergence=next((index for index, token in enumerate(tokens) if token.departs), None),
            attention_lost=[token.attention_lost or 0.0 for token in tokens] if drift else None,
            finish=self.finish,
            details=self.details,
        )
