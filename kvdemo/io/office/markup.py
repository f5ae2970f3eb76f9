"""What anydoc finds in a rewritten Word or RTF file, as text. Bold is a superscript there, and italic a subscript."""

import itertools
import re
from collections import Counter
from html import escape
from typing import Any, Literal

import anydoc

from kvdemo.io import html
from kvdemo.io.omissions import left_out
from kvdemo.io.text import Document

_LIST_TYPES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
_PAGE_NUMBER = re.compile(r"\W*(page)?\W*\d{0,4}(\s*(of|/)\s*\d{0,4})?\W*", re.IGNORECASE)


def read(data: bytes, format: Literal["docx", "rtf"], name: str, missing: Counter[str]) -> Document:
    return Document(html.to_text(html.parse(_html(anydoc.to_document(data, format))), name), left_out(missing, name))


def script_by_position(position: float, size: float, size_before: float) -> str | None:
    """Text that was raised or lowered by hand is a script if it was also made smaller. All three are half points."""
    if abs(position) < 4 or size >= size_before:
        return None
    return "superscript" if position > 0 else "subscript"


def says_more_than_a_number(margin: str) -> bool:
    """Whether a header or a footer is worth reading."""
    return not _PAGE_NUMBER.fullmatch(" ".join(margin.split()))


def _tag(node: Any) -> str | None:
    if node.kind != "text":
        return None
    return "del" if node.style.strike else "sup" if node.style.bold else "sub" if node.style.italic else None


def _html(document: anydoc.Document) -> str:
    numbers = {note.id: number for number, note in enumerate(document.notes, 1)}

    def render(nodes: list[Any] | None) -> str:
        """Neighbours of one style share a tag, since an editor may split a superscript into several runs."""
        stretches = ((tag, "".join(map(node_html, stretch))) for tag, stretch in itertools.groupby(nodes or [], _tag))
        return "".join(f"<{tag}>{inner}</{tag}>" if tag else inner for tag, inner in stretches)

    def node_html(node: Any) -> str:
        match node.kind:
            case "text":
                return escape(node.text)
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
