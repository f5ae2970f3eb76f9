"""A plain sliding window (Longformer, arXiv:2004.05150), put on a model that was not trained with one."""

from kvdemo.strategies.base import Rolling
from kvdemo.strategies.registry import register


@register
class Window(Rolling):
    name = "window"
    title = "Sliding window"
    paper = "https://arxiv.org/abs/2004.05150"
    summary = "Keeps only the newest tokens, and so loses the first ones, which the model leans on."
