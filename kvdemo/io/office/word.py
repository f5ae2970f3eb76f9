"""A Word file, rewritten so that anydoc finds all that it shows."""

import copy
import io
import posixpath
import zipfile
from collections import Counter
from dataclasses import dataclass

from lxml import etree

from kvdemo.io.office import markup
from kvdemo.io.office.fields import drawn_by, tick
from kvdemo.io.office.word_styles import Element, Styles, attribute, is_on, new_child
from kvdemo.io.omissions import COMMENT, OBJECT, PICTURE
from kvdemo.io.symbols import as_drawn
from kvdemo.io.text import Document


@dataclass
class _OpenField:
    start: Element
    instruction: str = ""
    has_result: bool = False


def read(data: bytes, name: str) -> Document:
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        raw = {path: source.read(path) for path in source.namelist() if path.endswith((".xml", ".rels"))}
    parts = {path: etree.fromstring(xml, parser) for path, xml in raw.items() if path.startswith("word/") and xml}
    by_kind = {etree.QName(root).localname: root for path, root in parts.items() if path.count("/") == 1}
    styles, missing = Styles(by_kind.get("styles")), Counter[str]()
    for path, root in parts.items():
        if root is by_kind.get("document"):
            _add_headers_and_footers(root, _related(path, parts), by_kind.get("settings"))
    for root in (by_kind[kind] for kind in ("document", "footnotes", "endnotes") if kind in by_kind):
        missing += _unreadable(root)
        styles.resolve(root)
        _spell_out_signs(root)
        _spell_out_fields(root)
        # anydoc skips a row or a cell that a content control wraps.
        etree.strip_elements(root, "{*}sdtPr", "{*}sdtEndPr", "{*}customXmlPr")
        etree.strip_tags(root, "{*}sdt", "{*}sdtContent", "{*}customXml")
    with zipfile.ZipFile(rewritten := io.BytesIO(), "w") as target:
        for path, xml in raw.items():
            target.writestr(path, etree.tostring(parts[path], encoding="utf-8") if path in parts else xml)
    return markup.read(rewritten.getvalue(), "docx", name, missing)


def _related(path: str, parts: dict[str, Element]) -> dict[str, Element]:
    """The parts that one part refers to, by their ids."""
    links = parts.get(f"word/_rels/{posixpath.basename(path)}.rels", ())
    paths = {link.get("Id"): posixpath.join("/word", link.get("Target", "")).lstrip("/") for link in links}
    return {key: parts[target] for key, target in paths.items() if target in parts}


def _add_headers_and_footers(document: Element, related: dict[str, Element], settings: Element | None) -> None:
    """Each that is in use is read once, before or after the body. A bare page number is not."""
    body, seen = document.find("{*}body"), set()
    has_even_pages = settings is not None and is_on(settings.find("{*}evenAndOddHeaders"))
    top = 0
    for reference in list(document.iter("{*}headerReference", "{*}footerReference")):
        in_use = {"first": is_on(reference.getparent().find("{*}titlePg")), "even": has_even_pages}
        part = related.get(attribute(reference, "id") or "")
        if part is None or not in_use.get(attribute(reference, "type") or "", True):
            continue
        text = "".join(part.itertext("{*}t", with_tail=False))
        if text not in seen and markup.says_more_than_a_number(text):
            seen.add(text)
            if reference.tag.endswith("headerReference"):
                body[top:top], top = list(copy.deepcopy(part)), top + len(part)
            else:
                body.extend(copy.deepcopy(part))


def _unreadable(root: Element) -> Counter[str]:
    """A drawing may come with a fallback for older editors, which is not counted again."""
    kinds = {"blip": PICTURE, "imagedata": PICTURE, "commentReference": COMMENT}
    kinds |= dict.fromkeys(("object", "altChunk", "chart", "relIds"), OBJECT)  # relIds is a SmartArt diagram
    return Counter(
        kinds[etree.QName(element).localname]
        for element in root.iter(*(f"{{*}}{tag}" for tag in kinds))
        if next(element.iterancestors("{*}Fallback", "{*}object", "{*}del"), None) is None
    )


def _spell_out_signs(root: Element) -> None:
    for sign in list(root.iter("{*}noBreakHyphen", "{*}sym")):
        code, font = attribute(sign, "char"), attribute(sign, "font")
        text = as_drawn(chr(int(code, 16)), font) if code else "-"
        sign.getparent().replace(sign, _text(sign.getparent(), text))
    for ruby in list(root.iter("{*}ruby")):  # the letters stay, and the small reading above them goes
        base = "".join(text.text or "" for text in ruby.iterfind("{*}rubyBase//{*}t"))
        ruby.getparent().replace(ruby, _text(ruby.getparent(), base))
    for art in root.iterfind(".//{*}textpath[@string]"):
        for run in art.xpath("ancestor::*[local-name() = 'r'][1]"):
            _text(run, f" {art.get('string')} ")


def _spell_out_fields(root: Element) -> None:
    """A field runs from a "begin" mark to an "end" mark, and may hold other fields."""
    fields: list[_OpenField] = []
    for element in list(root.iter("{*}fldChar", "{*}instrText", "{*}t")):
        mark = attribute(element, "fldCharType")
        if mark == "begin":
            fields.append(_OpenField(element))
        elif not fields:
            continue
        elif element.tag.endswith("instrText"):
            fields[-1].instruction += element.text or ""
        elif mark is None:
            fields[-1].has_result |= bool(element.text)
        elif mark == "end" and not (field := fields.pop()).has_result:
            element.addnext(_text(element.getparent(), _chosen(field.start) or drawn_by(field.instruction)))
    for simple in root.iter("{*}fldSimple"):
        if not any(simple.itertext("{*}t", with_tail=False)):
            _text(new_child(simple, "r"), drawn_by(attribute(simple, "instr") or ""))


def _chosen(start: Element) -> str | None:
    """What a form's check box or drop-down list shows."""
    if (box := start.find(".//{*}checkBox")) is not None:
        checked = box.find("{*}checked")
        return tick(is_on(box.find("{*}default") if checked is None else checked))
    entries = start.findall(".//{*}ddList/{*}listEntry")
    numbers = [attribute(start.find(f".//{{*}}ddList/{{*}}{tag}"), "val") for tag in ("result", "default")]
    number = int(numbers[0] or numbers[1] or 0)
    return attribute(entries[number], "val") if 0 <= number < len(entries) else None


def _text(run: Element, text: str) -> Element:
    """Add text to the end of a run."""
    element = new_child(run, "t")
    element.text = text
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    return element
