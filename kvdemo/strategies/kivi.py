"""KIVI (arXiv:2402.02750). The packing itself is the cache's: see cache/packed.py."""

from kvdemo.fields import option
from kvdemo.strategies.base import BITS, Strategy
from kvdemo.strategies.registry import register


@register
class KIVI(Strategy):
    name = "kivi"
    title = "KIVI"
    paper = "https://arxiv.org/abs/2402.02750"
    summary = "Keeps every token, but stores all except the newest in a few bits: smaller, and slower."

    bits: int = option(4, "Bits per stored number", choices=BITS)

    @property
    def storage_bits(self) -> int:
        return self.bits
