"""Word (.docx) and RTF files as HTML, by way of anydoc.

It resolves bold, italic and struck text, but not superscripts, subscripts or hidden text. So each file is first
respelled to have those three in place of the others.
"""

import io
import re
import zipfile
from html import escape
from typing import Any

import anydoc

_WORD_STYLES = {
    rb"<w:[bi](Cs)?( [^>]*)?/>|<w:d?strike w:val=.(0|false|off)./>": b"",
    rb"<w:vertAlign w:val=.superscript.": b"<w:b",
    rb"<w:vertAlign w:val=.subscript.": b"<w:i",
    rb"<w:vertAlign w:val=.baseline.": b'<w:b w:val="0"/><w:i w:val="0"',
    rb"<w:(vanish|dstrike)\b": b"<w:strike",
}
_RTF_STYLES = {b"b": b"ltrch", b"i": b"ltrch", b"super": b"b", b"sub": b"i", b"nosupersub": rb"b0\i0"}
_RTF_STYLES |= dict.fromkeys((b"v", b"deleted"), b"strike")
_LIST_TYPES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def is_word(data: bytes) -> bool:
    """Also one that is cut short, and so has lost its list of parts."""
    return data.startswith(b"PK") and b"word/document" in data


def from_word(data: bytes) -> str:
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(respelled := io.BytesIO(), "w") as target:
        for name in (name for name in source.namelist() if name.endswith((".xml", ".rels"))):
            part = source.read(name)
            for style, other in _WORD_STYLES.items():
                part = re.sub(style, other, part)
            target.writestr(name, part)
    return _html(anydoc.to_document(respelled.getvalue(), "docx"))


def from_rtf(data: bytes) -> str:
    respelled = re.sub(rb"\\(\\|[a-z]+)", lambda word: b"\\" + _RTF_STYLES.get(word[1], word[1]), data)
    return _html(anydoc.to_document(respelled, "rtf"))


def _html(document: anydoc.Document) -> str:
    numbers = {note.id: number for number, note in enumerate(document.notes, 1)}

    def render(nodes: list[Any] | None) -> str:
        return "".join(map(node_html, nodes or []))

    def node_html(node: Any) -> str:
        match node.kind:
            case "text":
                tag = "del" if node.style.strike else "sup" if node.style.bold else "sub" if node.style.italic else "b"
                return f"<{tag}>{escape(node.text)}</{tag}>"
            case "heading" | "paragraph":
                return f"<p>{render(node.content)}</p>"
            case "list":
                listed, tag = node.list, "ul" if node.list.marker == "bullet" else "ol"
                items = (
                    f'<li data-label="{escape(i.marker_label or "")}">{render(i.blocks)}</li>' for i in listed.items
                )
                return f'<{tag} start={listed.start} type="{_LIST_TYPES.get(listed.marker)}">{"".join(items)}</{tag}>'
            case "table":
                return f"<table>{''.join(f'<tr>{render(row)}</tr>' for row in node.table.grid)}</table>"
            case "origin":
                return f"<td colspan={node.cell.col_span} rowspan={node.cell.row_span}>{render(node.cell.blocks)}</td>"
            case "note_ref":
                return f"[{numbers.get(node.note_id, '')}]"
            case "footnote" | "endnote":
                return f'<ol><li data-label="[{numbers[node.id]}]">{render(node.blocks)}</li></ol>'
            case "checkbox":
                return "☒ " if node.checked else "☐ "
            case "math" | "code_block":
                return escape(node.text) + "<br>" * isinstance(node, anydoc.Block)
        inner = getattr(node, "content", None) or getattr(node, "blocks", None)
        return "<br>" if node.kind == "line_break" else render(inner)

    return f"<pre>{render(document.blocks)}{render(document.notes)}</pre>"  # <pre> keeps the author's tabs and spaces
