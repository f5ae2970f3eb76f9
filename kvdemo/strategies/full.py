"""The cache that compresses nothing."""

from kvdemo.parts import Recipe, Strategy, register


@register
class Full(Strategy):
    name = "full"
    title = "Full cache"
    idea = "To compare with"
    summary = "Keeps every token: the answer that the other lanes are measured against."

    def recipe(self) -> Recipe:
        return Recipe()
