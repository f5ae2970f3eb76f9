"""The fields of Word and RTF files that store no result, because the editor draws them anew each time."""

import re

from kvdemo.io.symbols import as_drawn

_SYMBOL = re.compile(r"SYMBOL\s+(0x[0-9a-f]{1,4}|\d{1,5})(?:.*\\f\s*(?:\"([^\"]*)\"|(\S+)))?", re.IGNORECASE)
_RUBY = re.compile(r"EQ\s.*\\o(?:\\a\w)?\(\\s\\up ?\d+\(.*\)[,;](.*)\)", re.IGNORECASE)
_BUTTON = re.compile(r"(?:MACRO|GOTO)BUTTON\s+\S+\s+(.*)", re.IGNORECASE)
_FRACTION = re.compile(r"EQ\s+\\f\((\w+)[,;](\w+)\)$", re.IGNORECASE)


def tick(checked: bool) -> str:
    return "☒" if checked else "☐"


def drawn_by(instruction: str) -> str:
    """What a field shows. That is nothing for most, such as an index entry, and U+FFFD for an intricate equation."""
    instruction = instruction.strip()
    if symbol := _SYMBOL.match(instruction):
        code = int(symbol[1], 16 if "x" in symbol[1].lower() else 10)
        return as_drawn(chr(code), symbol[2] or symbol[3])
    if found := _RUBY.match(instruction) or _BUTTON.match(instruction):
        return found[1]
    if fraction := _FRACTION.match(instruction):
        return f"({fraction[1]}/{fraction[2]})"
    return "\ufffd" if instruction.upper().startswith("EQ ") else ""
