"""StreamingLLM (arXiv:2309.17453). Entries keep their true positions; the paper renumbers them."""

from torch import Tensor

from kvdemo.strategies.base import Rolling, sinks_option
from kvdemo.strategies.budget import Ranking
from kvdemo.strategies.registry import register


@register
class StreamingLLM(Rolling):
    name = "streaming_llm"
    title = "StreamingLLM"
    paper = "https://arxiv.org/abs/2309.17453"
    summary = (
        "Keeps the newest tokens and the first few, the “sinks”, where a model puts attention that it has no use for."
    )

    sinks: int = sinks_option()

    def rank(self, scores: Tensor) -> Ranking:
        return Ranking(scores, self.sinks)

    def least(self) -> int:
        return self.sinks

    def anchors(self, keep: Tensor) -> list[int]:
        return [self.sinks] * len(keep)
