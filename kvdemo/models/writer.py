"""Encoding a text in pieces."""

from kvdemo.models.tokenizer import Tokenizer

TAIL = 64  # characters that can change how the text after them is encoded


class Writer:
    """Encodes a prompt piece by piece, as it would encode whole wherever the cut allows."""

    def __init__(self, tokenizer: Tokenizer, before: str = "") -> None:
        self._tokenizer = tokenizer
        self.before = before  # the end of the text so far

    def start(self, opening: str, context: str) -> list[int]:
        if self._tokenizer.spells_special(context):
            return self.add(opening) + self.add(context, literal=True)
        return self.add(opening + context)

    def add(self, text: str, literal: bool = False) -> list[int]:
        if not text:
            return []
        before, self.before = self.before, (self.before + text)[-TAIL:]
        if literal and self._tokenizer.spells_special(text):
            return self._tokenizer.encode(text, literal=True)
        # On its own, a piece would get SentencePiece's leading space.
        head, whole = self._tokenizer.encode(before), self._tokenizer.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else self._tokenizer.encode(text)
