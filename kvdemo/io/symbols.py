"""Text in fonts such as Symbol and Wingdings, which draw "m" as μ and "þ" as a ticked box."""

import re

_FONT = re.compile(r"(?:[A-Z]{6}\+)?(symbol|webdings|wingdings) ?([23]?)(?:MT|[-,]\w+)?", re.IGNORECASE)
_PRIVATE = 0xF000  # Word and PDF files may give such a font's codes from here on
_COMMON_BOXES = str.maketrans("🞎🞏🞐🗆🗹🗷🗵⌧⮽🗸🗶🗴", "☐☐☐☐☑☒☒☒☒✓✗✗")  # a model has seldom seen the table's own


def symbol_font(name: str | None) -> str | None:
    """The symbol font that a name stands for, such as "Symbol" for a PDF's "ABCDEF+SymbolMT", or None."""
    found = _FONT.fullmatch((name or "").strip())
    return found and f"{found[1].capitalize()} {found[2]}".strip()


def as_drawn(text: str, font: str | None) -> str:
    """The characters that a font draws for a text. In any ordinary font, that is the text itself."""
    if not (font := symbol_font(font)):
        return text
    from mammoth.docx.dingbats import dingbats  # few files need it, and it brings all of mammoth along

    codes = (code - _PRIVATE if _PRIVATE <= code < _PRIVATE + 256 else code for code in map(ord, text))
    drawn = (chr(dingbats.get((font, code), ord(letter))) for code, letter in zip(codes, text, strict=True))
    return "".join(drawn).translate(_COMMON_BOXES)
