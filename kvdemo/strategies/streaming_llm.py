"""StreamingLLM (arXiv:2309.17453): a sliding window that spares the attention sinks."""

from kvdemo.parts import Policy, Recipe, Scorer, register
from kvdemo.strategies.common.bases import Rolling, sinks_option


@register
class StreamingLLM(Rolling):
    name = "streaming_llm"
    title = "StreamingLLM"
    idea = "Keep the newest"
    paper = "https://arxiv.org/abs/2309.17453"
    summary = (
        "Keeps the newest tokens and the first few, the “sinks”, where a model puts attention that it has no use for."
    )

    sinks: int = sinks_option()

    def recipe(self) -> Recipe:
        return Recipe(Scorer(sinks=self.sinks), policy=self.rolling(Policy(sinks=self.sinks, endless=True)))
