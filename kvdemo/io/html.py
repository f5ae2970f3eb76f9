"""The text that a browser would show for an HTML page."""

import re

import lxml.etree
import lxml.html
from inscriptis.css_profiles import STRICT_CSS_PROFILE
from inscriptis.html_engine import Inscriptis
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from lxml.html.builder import SPAN

from kvdemo.errors import RequestError

MAX_ELEMENTS = 100_000

_CSS = {
    **STRICT_CSS_PROFILE,
    **{tag: HtmlElement(display=Display.block) for tag in "section dt dd hr caption summary details form".split()},
    "ul": HtmlElement(display=Display.block, padding_inline=2),
    "ol": HtmlElement(display=Display.block, padding_inline=3),
    "unseen": HtmlElement(display=Display.none),
}
# Elements, and the tag that each is laid out as. A table's row becomes a line with bars between its cells, because
# inscriptis would align the columns with spaces, and those cost tokens.
_LAID_OUT_AS = {
    "//tr/*[count(*) = 1]/p": "span",
    "//*[self::td or self::th]": "span",
    "//*[self::table or self::tr]": "div",
    "//body//*[@hidden or self::template or self::noscript or self::svg]": "unseen",
    "//body//*[contains(translate(@style, ' ', ''), 'display:none')]": "unseen",
}
_END_OF_PAGE = re.compile(r"</(body|html)\s*>", re.IGNORECASE)  # lxml stops here, where a browser reads on


def html_to_text(html: str, name: object) -> str:
    # A saved page may hold a picture of many megabytes in one attribute, which lxml only reads as a huge tree.
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    try:
        page = lxml.html.document_fromstring(_END_OF_PAGE.sub("", html).encode(), parser)
    except lxml.etree.ParserError:  # there is no element at all
        return ""
    if sum(1 for _ in page.iter()) > MAX_ELEMENTS:
        raise RequestError(f"{name} has more than the limit of {MAX_ELEMENTS:,} elements. Save it as plain text.")
    _prepare_layout(page)
    try:
        text = Inscriptis(page, ParserConfig(css=_CSS)).get_text()
    except RecursionError:
        raise RequestError(f"{name} nests its tags too deeply to be read. Save it as plain text.") from None
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n")))


def _prepare_layout(page: lxml.html.HtmlElement) -> None:
    for cell in page.xpath("//tr/*[self::td or self::th][position() > 1]"):
        cell.addprevious(SPAN(" | "))
    for path, tag in _LAID_OUT_AS.items():
        for element in page.xpath(path):
            element.tag = tag
    lxml.etree.strip_attributes(page, "style")  # margins would turn into any number of spaces and blank lines
    for element in page.xpath("//*[ancestor::pre]"):  # inscriptis does not pass this on from a parent
        element.set("style", "white-space: pre")
