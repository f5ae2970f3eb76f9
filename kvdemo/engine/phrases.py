"""The words that the engine itself puts to a model, in probes and in replays."""

from dataclasses import dataclass

from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt
from kvdemo.parts.probes import QUESTION_WORDS

REPEAT = "\n\nRepeat the previous context exactly."
REPEAT_FROM = "\n\nRepeat the part of the previous context exactly, starting with"


@dataclass(frozen=True)
class Phrases:
    """As token ids, with all else that probes need besides the text."""

    leads: list[list[int]]  # the question words
    mark: list[int]  # a question mark
    repeat: list[int]
    repeat_from: list[int]
    closing: list[int]  # the chat template's, from a question's end to the answer
    opening: int  # the context's first tokens, which are the chat template's
    seed: int
    max_positions: int

    @classmethod
    def of(cls, model: Model, prompt: Prompt, seed: int) -> "Phrases":
        def encode(text: str) -> list[int]:
            return model.tokenizer.encode(text) if model.tokenizer.reads_text else []

        leads, mark = [encode(f"\n{word}") for word in QUESTION_WORDS], encode("?")
        return cls(
            leads, mark, encode(REPEAT), encode(REPEAT_FROM), prompt.closing, prompt.opening, seed, model.max_positions
        )
