"""How each run of a Word file looks: by its own properties, then its character style, then its paragraph's style."""

from typing import Any

from lxml import etree

from kvdemo.io.office.markup import script_by_position
from kvdemo.io.symbols import as_drawn

Element = Any  # lxml has no annotations
Look = dict[str, str]  # a run's properties by their names in the file, and its "font"

_PROPERTIES = ("vertAlign", "position", "sz", "vanish", "strike", "dstrike")
_CARRIERS = {"superscript": "b", "subscript": "i"}
_OFF = ("0", "false", "off")


def attribute(element: Element | None, name: str) -> str | None:
    """The namespace is ignored, because the strict and the usual form of the format differ in it."""
    items = () if element is None else element.items()
    return next((value for key, value in items if key.rpartition("}")[2] == name), None)


def is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in _OFF


def new_child(parent: Element, tag: str) -> Element:
    return etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, tag))


class Styles:
    def __init__(self, root: Element | None) -> None:
        """`root` is the file's part with the styles. It loses those that anydoc would report."""
        self._looks: dict[str | None, Look] = {}  # by style id, with None for a paragraph that names no style
        self._default: Look = {}
        if root is None:
            return
        self._default = _look(root.find(".//{*}rPrDefault/{*}rPr"))
        styles = {attribute(style, "styleId"): style for style in root.iterfind("{*}style")}
        for key, style in styles.items():
            chain = [style]
            while (base := styles.get(_value(chain[-1], "{*}basedOn") or "")) is not None and base not in chain:
                chain.append(base)
            self._looks[key] = {k: v for ancestor in reversed(chain) for k, v in _look(ancestor.find("{*}rPr")).items()}
            if attribute(style, "type") == "paragraph" and attribute(style, "default") not in (None, *_OFF):
                self._looks[None] = self._looks[key]
        _strip_carriers(root)

    def resolve(self, root: Element) -> None:
        """Give each run its characters as they are drawn, and only the styles that `markup` reads back."""
        runs = [(run, self._of(run)) for run in root.iter("{*}r")]
        _strip_carriers(root)
        size_before = 0.0
        for run, look in runs:
            size = _number(look.get("sz", "20"))
            script = look.get("vertAlign") or script_by_position(_number(look.get("position")), size, size_before)
            unseen = any(look.get(name, "0") not in _OFF for name in ("vanish", "strike", "dstrike"))
            if carrier := "strike" if unseen else _CARRIERS.get(script or ""):
                if run.find("{*}rPr") is None:
                    run.insert(0, new_child(run, "rPr"))
                new_child(run.find("{*}rPr"), carrier)
            else:
                size_before = size
            for text in run.iterfind("{*}t"):
                text.text = as_drawn(text.text or "", look.get("font"))

    def _of(self, run: Element) -> Look:
        paragraph = next(run.iterancestors("{*}p"), run)
        of_paragraph = self._looks.get(_value(paragraph, "{*}pPr/{*}pStyle"), {})
        of_run = self._looks.get(_value(run, "{*}rPr/{*}rStyle") or "", {})
        return self._default | of_paragraph | of_run | _look(run.find("{*}rPr"))


def _look(properties: Element | None) -> Look:
    look = {}
    for child in () if properties is None else properties.iterchildren("{*}*"):
        if (name := child.tag.rpartition("}")[2]) in _PROPERTIES:
            look[name] = attribute(child, "val") or "1"
        elif name == "rFonts" and (font := attribute(child, "asciiTheme") or attribute(child, "ascii")):
            look["font"] = font
    return look


def _value(element: Element, path: str) -> str | None:
    return attribute(element.find(path), "val")


def _number(text: str | None) -> float:
    """A length in half points. One with a unit, as the strict form allows, counts as none."""
    return float(text) if text and text.lstrip("-").isdecimal() else 0.0


def _strip_carriers(root: Element) -> None:
    etree.strip_elements(root, *(f"{{*}}{tag}" for tag in ("b", "bCs", "i", "iCs", "strike", "dstrike")))
