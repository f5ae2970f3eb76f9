"""Superscripts and subscripts as plain text, so that 10³ does not become 103."""

import re

_PLAIN = "0123456789+-−=()"
_SPELT_IN_LINE = re.compile(r"st|nd|rd|th|\[.*\]|\W*")  # "31st", a citation's "[2]", and signs such as "®"


def raised(text: str) -> str:
    return _scripted(text, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾", "^")


def lowered(text: str) -> str:
    return _scripted(text, "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎", "_")


def _scripted(text: str, small: str, mark: str) -> str:
    if set(word := text.strip()) <= set(_PLAIN):
        return text.translate(str.maketrans(_PLAIN, small))
    if _SPELT_IN_LINE.fullmatch(word):
        return text
    return text.replace(word, mark + (word if word.isalnum() else f"({word})"))
