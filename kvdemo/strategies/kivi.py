"""KIVI (arXiv:2402.02750). Its codes are in cache/formats, as its keys need a store of their own."""

from kvdemo.parts import Format, KiviKeys, KiviValues, Recipe, Strategy, option, register


@register
class KIVI(Strategy):
    name = "kivi"
    title = "KIVI"
    idea = "Store fewer bits or channels"
    paper = "https://arxiv.org/abs/2402.02750"
    summary = "Keeps every token, but stores all except the newest in a few bits."

    bits: int = option(4, "Bits per stored number", choices=(2, 4, 8))

    def recipe(self) -> Recipe:
        return Recipe()

    @classmethod
    def formats(cls, bits: int) -> tuple[Format, Format]:
        return KiviKeys(bits), KiviValues(bits)
