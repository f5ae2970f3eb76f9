"""The baseline."""

from kvdemo.strategies.base import Strategy
from kvdemo.strategies.registry import register


@register
class Full(Strategy):
    name = "full"
    title = "Full cache"
    summary = "Keeps every token: the answer that the other lanes are measured against."
