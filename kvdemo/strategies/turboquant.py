"""TurboQuant (arXiv:2504.19874), the variant that minimises squared error."""

from kvdemo.parts import Codebook, Format, RandomRotation, option, register
from kvdemo.strategies.common.bases import Quantised


@register
class TurboQuant(Quantised):
    name = "turboquant"
    title = "TurboQuant"
    idea = "Store fewer bits or channels"
    paper = "https://arxiv.org/abs/2504.19874"
    summary = "Keeps every token: it rotates each vector at random, and rounds its numbers to the best few levels."

    bits: int = option(4, "Bits per stored number", choices=(1, 2, 3, 4))

    @classmethod
    def formats(cls, bits: int) -> tuple[Format, Format]:
        return Codebook(bits, rotation=RandomRotation()), Codebook(bits, rotation=RandomRotation())
