"""A sliding window (arXiv:2004.05150). The plain scorer and policy both prefer the newest entries."""

from kvdemo.parts import Policy, Recipe, Scorer, register
from kvdemo.strategies.common.bases import Rolling


@register
class Window(Rolling):
    name = "window"
    title = "Sliding window"
    idea = "Keep the newest"
    paper = "https://arxiv.org/abs/2004.05150"
    summary = "Keeps only the newest tokens, and so loses the first ones, which the model leans on."

    def recipe(self) -> Recipe:
        return Recipe(Scorer(), policy=self.rolling(Policy()))
