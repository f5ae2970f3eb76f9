"""What a page's styles do to its text: they hide it, strike it, raise it, part it, or draw it in a symbol font."""

import re
from typing import NamedTuple

import css_inline
from lxml.html import HtmlElement

from kvdemo.io.symbols import as_drawn

_DECLARATION = re.compile(r"([\w-]+)\s*:\s*([^;!]*)")
_ZERO = re.compile(r"0*\.?0+([a-z]+|%)?")
# What a browser does with these where the page has no rule of its own.
_UNSEEN = "[hidden], template, noscript, datalist, dialog:not([open]), rt, rp, annotation, annotation-xml"
_STRUCK = ("del", "s", "strike")
_INLINE = "a b big cite code em font i label mark small span strong time u".split()
_BLOCK_OUTSIDE_TABLES = "(self::div | self::p)[not(ancestor::tr)]"
_BLOCK_DISPLAYS = ("block", "flex", "grid", "list-item", "table", "table-row")


class _Inherited(NamedTuple):
    struck: bool = False
    invisible: bool = False
    sizeless: bool = False
    font: str | None = None


def inlined(html: str) -> str:
    """The page with its style sheets moved into `style` attributes. A linked sheet is never fetched."""
    defaults = f"<style>{_UNSEEN} {{ display: none }}</style>"
    return css_inline.inline(defaults + html, link_tags="remove", media_type="screen", resolve_css_variables=True)


def apply(page: HtmlElement) -> None:
    """Change the text and the tags as the `style` attributes say, and take those away."""
    pending = [(body, _Inherited()) for body in page.iterfind("body")]
    while pending:
        element, outer = pending.pop()
        style = {key: value.strip() for key, value in _DECLARATION.findall(element.attrib.pop("style", "").lower())}
        if element.tag == "body":  # a page may hide it all until its scripts have run
            style = {}
        if style.get("display") == "none":
            element.drop_tree()
            continue
        look = _inherited(element, style, outer)
        if look.struck or look.invisible or look.sizeless:  # the element stays, since it may be a table's cell
            _change_text(element, None)
        elif look.font:
            _change_text(element, look.font)
        _lay_out(element, style)
        pending += [(child, look) for child in element]


def _inherited(element: HtmlElement, style: dict[str, str], outer: _Inherited) -> _Inherited:
    lines = style.get("text-decoration", "") + style.get("text-decoration-line", "")
    visibility, size = style.get("visibility", "inherit"), style.get("font-size", "inherit")
    fonts = style.get("font-family") or element.get("face")
    return _Inherited(
        struck=outer.struck or "line-through" in lines or (element.tag in _STRUCK and not lines),
        invisible=outer.invisible if visibility == "inherit" else visibility in ("hidden", "collapse"),
        sizeless=outer.sizeless and "font" not in style if size == "inherit" else bool(_ZERO.fullmatch(size)),
        font=fonts.split(",")[0].strip("'\" ") if fonts else outer.font,
    )


def _change_text(element: HtmlElement, font: str | None) -> None:
    """Give the element's own text as a font draws it. With no font, it is not drawn."""
    element.text = font and as_drawn(element.text or "", font)
    for child in element:
        child.tail = font and as_drawn(child.tail or "", font)


def _lay_out(element: HtmlElement, style: dict[str, str]) -> None:
    display = style.get("display", "")
    if display.endswith(("flex", "grid")):  # its children stand apart, even with no space between their tags
        for child in element:
            child.tail = f" {child.tail or ''}"
    if style.get("white-space") in ("pre", "pre-wrap", "pre-line") and element.xpath(_BLOCK_OUTSIDE_TABLES):
        element.tag = "pre"
    elif element.tag in (*_INLINE, *_STRUCK):
        script = {"super": "sup", "sub": "sub"}.get(style.get("vertical-align", ""))
        element.tag = script or ("div" if display in _BLOCK_DISPLAYS else "span")
        if display == "table-cell" or not _ZERO.fullmatch(style.get("margin-right", "0")):
            element.tail = f" {element.tail or ''}"
        if not _ZERO.fullmatch(style.get("margin-left", "0")):
            element.text = f" {element.text or ''}"
