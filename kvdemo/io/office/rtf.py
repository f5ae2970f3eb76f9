"""An RTF file, rewritten so that anydoc finds all that it shows."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from kvdemo.io.office import markup
from kvdemo.io.office.fields import drawn_by, tick
from kvdemo.io.omissions import COMMENT, OBJECT, PICTURE
from kvdemo.io.symbols import as_drawn, symbol_font
from kvdemo.io.text import Document

_TOKEN = re.compile(
    r"\\(?P<word>[a-zA-Z]+)(?P<number>-?\d{1,10})? ?|\\'(?P<byte>[0-9a-fA-F]{2})|\\(?P<sign>.)"
    r"|(?P<text>[^\\{}\r\n]+)|.",
    re.DOTALL,
)
_UNREADABLE = {"pict": PICTURE, "object": OBJECT, "annotation": COMMENT}
_MARGINS = [margin + pages for margin in ("header", "footer") for pages in ("", "l", "r", "f")]
# The words that open a group whose text is not the document's.
_ASIDES = {*_UNREADABLE, *"fonttbl stylesheet listtable listtext pntext nonshppict fldinst ffl panose falt".split()}
_UNSEEN = ("v", "deleted", "strike", "striked")
_SCRIPTS = {"super": "superscript", "sub": "subscript", "nosupersub": None}
_BACKSLASH = "\0"  # stands for that of an escaped character in a field's instruction, which has backslashes of its own


@dataclass
class _Field:
    instruction: str = ""
    settings: dict[str, int] = field(default_factory=dict)  # of a form field
    entries: list[str] = field(default_factory=list)  # of a drop-down list
    has_result: bool = False

    def drawn(self) -> str:
        chosen = self.settings.get("ffres", 25)  # 25 means the default
        chosen = self.settings.get("ffdefres", 0) if chosen == 25 else chosen
        if "FORMCHECKBOX" in self.instruction:
            return tick(chosen == 1)
        return self.entries[chosen] if 0 <= chosen < len(self.entries) else drawn_by(self.instruction)


@dataclass(frozen=True)
class _Look:
    font: int | None = None
    script: str | None = None
    position: int = 0  # above the line, in half points
    size: int = 24
    unseen: frozenset[str] = frozenset()  # the words that hide or strike it


@dataclass
class _Group:
    """What holds between a pair of braces. An inner group starts with a copy."""

    look: _Look = _Look()
    aside: str | None = None
    stand_ins: int = 1  # the characters that follow each \u, for readers without Unicode
    in_field: _Field | None = None
    opens: str | None = None  # "field" or one of the margins, if this very group is one
    start: int = 0  # in the output
    words_before: int = 0


def read(data: bytes, name: str) -> Document:
    rewriter = _Rewriter()
    return markup.read(rewriter.rewrite(data.decode("latin-1")).encode("latin-1"), "rtf", name, rewriter.missing)


class _Rewriter:
    def __init__(self) -> None:
        self.missing = Counter[str]()
        self._out: list[str] = []
        self._groups = [_Group()]
        self._fonts: dict[int | None, str] = {}
        self._words: list[str] = []  # the document's text so far
        self._margins: dict[str, str] = {}  # the footers to add at the end, and "" for a header, by their text
        self._switches: set[str] = set()  # the words that put the first and the left pages' margins to use
        self._size_before = self._to_skip = 0

    def rewrite(self, source: str) -> str:
        at = 0
        while token := _TOKEN.match(source, at):
            at, word, number = token.end(), token["word"], int(token["number"] or 1)
            if word == "bin":
                at += max(0, number)
            elif token[0] == "{":
                self._groups.append(replace(self._groups[-1], opens=None, start=len(self._out)))
                self._out.append("{")
            elif token[0] == "}":
                self._close()
            elif word == "u" or token["byte"] or token["text"] or token["sign"] in ("\\", "{", "}"):
                self._out.append(self._characters(token))
            else:
                self._out.append(self._control(word, number, token[0]) if word else token[0])
        return "".join(self._out)

    def _control(self, word: str, number: int, typed: str) -> str:
        """Follow a control word, and return what takes its place."""
        group = self._groups[-1]
        if word in _UNREADABLE and not group.aside:
            self.missing[_UNREADABLE[word]] += 1
        if word in _ASIDES:
            group.aside = word
        if word == "field":
            group.opens, group.in_field = word, _Field()
        elif word in _MARGINS:
            group.opens, group.words_before = word, len(self._words)
            return ""
        elif word in ("titlepg", "facingp"):
            self._switches.add(word)
        elif word == "uc":
            group.stand_ins = number
        elif word == "ffl" and group.in_field:
            group.in_field.entries.append("")
        elif word in ("ffres", "ffdefres") and group.in_field:
            group.in_field.settings[word] = number
        elif word in ("b", "i"):
            return r"\ltrch "  # which changes nothing, but still ends the word before it
        elif (look := _changed(group.look, word, number)) is not None:
            group.look = look
            script = look.script or markup.script_by_position(look.position, look.size, self._size_before)
            flags = int(script == "superscript"), int(script == "subscript"), int(bool(look.unseen))
            return typed * (word in ("f", "plain")) + r"\b{}\i{}\strike{} ".format(*flags)
        return typed

    def _characters(self, token: re.Match[str]) -> str:
        """Follow some text, and return what takes its place."""
        group = self._groups[-1]
        if token["word"]:
            text, self._to_skip = chr(int(token["number"] or 0) % 65536), group.stand_ins
        else:
            text = chr(int(token["byte"], 16)) if token["byte"] else token["text"] or token["sign"]
            text, self._to_skip = text[self._to_skip :], max(0, self._to_skip - len(text))
        if group.aside == "fonttbl":
            self._fonts[group.look.font] = self._fonts.get(group.look.font, "") + text.strip(";")
        elif group.aside in ("fldinst", "ffl") and group.in_field:
            typed = token["sign"] if token["sign"] == "\\" else token[0].replace("\\", _BACKSLASH)
            if group.aside == "ffl":
                group.in_field.entries[-1] += typed
            else:
                group.in_field.instruction += typed
        elif not group.aside:
            self._words.append(text)
            if group.in_field:
                group.in_field.has_result = True
            if not (group.look.script or group.look.position):
                self._size_before = group.look.size
            if symbol_font(font := self._fonts.get(group.look.font)):
                return _escaped(as_drawn(text, font))
        return token[0]

    def _close(self) -> None:
        self._to_skip = 0
        if len(self._groups) == 2:  # the end of the document
            self._out += [r"\par ", *self._margins.values()]
        self._out.append("}")
        group = self._groups.pop() if len(self._groups) > 1 else _Group()
        if group.opens == "field" and group.in_field and not (group.in_field.has_result or group.aside):
            self._out.append(_escaped(group.in_field.drawn(), group.stand_ins))
        elif group.opens in _MARGINS:
            self._place_margin(group, group.opens)

    def _place_margin(self, group: _Group, kind: str) -> None:
        """Each header and footer in use is read once. A header stays where it is, and a footer goes to the end."""
        text = "".join(self._words[group.words_before :])
        needs = {"f": {"titlepg"}, "l": {"facingp"}}.get(kind[len("header") :], set())
        source = "".join(self._out[group.start : -1]) + r"\par}"
        del self._out[group.start :]
        if needs <= self._switches and text not in self._margins and markup.says_more_than_a_number(text):
            self._margins[text] = source if kind.startswith("footer") else ""
            self._out.append(source if kind.startswith("header") else "")


def _changed(look: _Look, word: str, number: int) -> _Look | None:
    """The look after a control word, or None if the word is about something else."""
    if word in _UNSEEN:
        return replace(look, unseen=look.unseen | {word} if number else look.unseen - {word})
    if word in _SCRIPTS:
        return replace(look, script=_SCRIPTS[word] if number else None)
    match word:
        case "plain":
            return _Look()
        case "f":
            return replace(look, font=number)
        case "fs":
            return replace(look, size=number)
        case "up" | "dn":
            return replace(look, position=number if word == "up" else -number)
    return None


def _escaped(text: str, stand_ins: int = 0) -> str:
    """Any text as a group of RTF."""

    def escape(found: re.Match[str]) -> str:
        units = memoryview(found[0].encode("utf-16", "surrogatepass")).cast("h")[1:]
        return "".join(rf"\u{unit} {'?' * stand_ins}" for unit in units)

    escaped = re.sub(r"[^\0 -\[\]-z]", escape, text).replace(_BACKSLASH, "\\")
    return rf"{{\uc{stand_ins} {escaped}}}" if text else ""
