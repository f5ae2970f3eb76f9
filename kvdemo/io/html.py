"""The text that a browser would show for an HTML page."""

import copy
import re
from collections import Counter

import lxml.html
import roman
from inscriptis.css_profiles import STRICT_CSS_PROFILE
from inscriptis.html_engine import Inscriptis
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from lxml.html.builder import SPAN

from kvdemo.errors import RequestError
from kvdemo.io import css
from kvdemo.io.omissions import OBJECT, PICTURE, left_out
from kvdemo.io.scripts import lowered, raised
from kvdemo.io.text import Document

_BLOCKS = "section dt dd hr caption summary details form".split()
_CSS = {**STRICT_CSS_PROFILE, **{tag: HtmlElement(display=Display.block) for tag in _BLOCKS}}
_CSS |= {"list": HtmlElement(display=Display.block), "nested": HtmlElement(display=Display.block, padding_inline=2)}
_UNREADABLE = {
    # Not a dot that counts visitors, nor a control's icon.
    PICTURE: "//img[not(@width <= 1)] | //canvas | //svg[not(ancestor::svg | ancestor::a | ancestor::button)]",
    OBJECT: "//iframe | //object | //embed | //video | //audio",
}
_FORMULAS = ("msup", "msub", "msubsup", "mfrac", "msqrt", "mroot")
# A table's row becomes a line with bars between its cells. inscriptis would align them with spaces, which cost tokens.
_LAID_OUT_AS = {
    "//td | //th | //tr/*[not(.//table)]//*[self::p or self::div or self::br] | //li/*[1][self::p]": "span",
    "//li//ol | //li//ul": "nested",
    "//ol | //ul | //li | //table | //tr": "list",
}


def read(html: str, name: str) -> Document:
    page = parse(css.inlined(html))
    css.apply(page)
    missing = Counter({kind: len(page.xpath(path)) for kind, path in _UNREADABLE.items()})
    return Document(to_text(page, name), left_out(missing, name))


def parse(html: str) -> lxml.html.HtmlElement:
    # A saved page may hold a picture of many megabytes in one attribute, which lxml only reads as a huge tree.
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    return lxml.html.document_fromstring(html.encode(), parser)


def to_text(page: lxml.html.HtmlElement, name: str) -> str:
    """It goes by the tags alone."""
    _spell_out(page)
    try:
        text = Inscriptis(page, ParserConfig(css=_CSS)).get_text()
    except RecursionError:
        raise RequestError(f"{name} nests its tags too deeply to be read. Save it as plain text.") from None
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n")))


def _spell_out(page: lxml.html.HtmlElement) -> None:
    """Put what the layout shows into the text."""
    for element in page.xpath("//del | //svg | //canvas | //iframe | //object | //video | //audio"):
        element.drop_tree()
    for element in reversed(list(page.iter("sup", "sub", *_FORMULAS))):  # the inner ones first
        element.text, element[:] = _in_one_line(element), []
    for field in page.xpath("//input[not(@type='hidden' or @type='password')]"):
        field.text = "☐☒"[field.checked] if field.checkable else field.get("value")
    for menu in page.xpath("//select"):
        menu[:] = menu.xpath(".//option[@selected]") or menu.xpath("(.//option)[1]")
    for element in page.xpath("//ol | //ul"):
        _label_items(element)
    for block in page.xpath("//tr/*//*[self::p or self::div or self::br][preceding-sibling::node()]"):
        block.text = f" {block.text or ''}"
    for rows in page.xpath("//*[tr]"):
        _fill_merged_cells(rows)
    for path, tag in _LAID_OUT_AS.items():
        for element in page.xpath(path):
            element.tag = tag
    for element in page.xpath("//*[ancestor::pre]"):  # inscriptis does not pass this on from a parent
        element.set("style", "white-space: pre")


def _in_one_line(element: lxml.html.HtmlElement) -> str:
    """A superscript, a subscript, or a part of a MathML formula."""
    if element.tag in ("sup", "sub"):
        return (raised if element.tag == "sup" else lowered)(element.text_content())
    parts = [part.text_content().strip() for part in element]
    if element.tag == "msqrt":
        return f"√({''.join(parts)})"
    first, second, third = [*parts, "", "", ""][:3]
    if element.tag == "mfrac":
        return f"({'/'.join(part if part.isalnum() else f'({part})' for part in (first, second))})"
    if element.tag == "mroot":
        return f"{raised(second)}√({first})"
    return first + (raised(second) if element.tag == "msup" else lowered(second) + raised(third))


def _number(element: lxml.html.HtmlElement, attribute: str, default: int) -> int:
    return int(found[0]) if (found := re.search(r"-?\d{1,9}", element.get(attribute, ""))) else default


def _label_items(element: lxml.html.HtmlElement) -> None:
    items, kind, step = element.findall("li"), element.get("type", "1"), -1 if "reversed" in element.attrib else 1
    number = _number(element, "start", 1 if step > 0 else len(items)) - step
    for item in items:
        label = str(number := _number(item, "value", number + step))
        if kind.lower() in ("a", "i") and 0 < number < 4000:
            letters = chr(ord("A") + (number - 1) % 26) * ((number + 25) // 26)
            label = letters if kind.lower() == "a" else roman.toRoman(number)
        label = item.get("data-label") or (
            "*" if element.tag == "ul" else f"{label.lower() if kind.islower() else label}."
        )
        item.text = f"{label} {item.text or ''}"


def _fill_merged_cells(rows: lxml.html.HtmlElement) -> None:
    """A cell is repeated in each row that it spans, and leaves its other columns empty."""
    above: dict[int, tuple[lxml.html.HtmlElement, int]] = {}  # by column: a cell, and the first row that it lacks
    for number, row in enumerate(rows.findall("tr")):
        cells = {column: copy.deepcopy(cell) for column, (cell, end) in above.items() if number < end}
        column = 0
        for cell in row.xpath("td | th"):
            for part in [cell, *(SPAN() for _ in range(min(_number(cell, "colspan", 1), 1000) - 1))]:
                while column in cells:
                    column += 1
                cells[column], above[column] = part, (part, number + _number(cell, "rowspan", 1))
        row[:] = [piece for at in range(max(cells, default=-1) + 1) for piece in (SPAN(" | "), cells.get(at, SPAN()))][
            1:
        ]
