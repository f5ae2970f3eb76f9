"""A Word document (.docx) as HTML, which keeps its paragraphs, lists, tables and footnotes in order."""

import io
import zipfile
from dataclasses import dataclass

import mammoth

from kvdemo.errors import RequestError, brief
from kvdemo.io.text import check_size

MAX_XML_BYTES = 4_000_000  # mammoth is slow, and needs dozens of times as much memory


@dataclass(frozen=True)
class WordBody:
    html: str
    has_equations: bool  # which `html` lacks


def is_word_archive(data: bytes) -> bool:
    """For a zip whose first entries do not give it away, as when a thumbnail comes first."""
    try:
        return any(part.startswith("word/document") for part in zipfile.ZipFile(io.BytesIO(data)).namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def read_body(data: bytes, name: object) -> WordBody:
    try:
        result = mammoth.convert_to_html(
            _unpack_xml(data, name), convert_image=lambda image: [], include_embedded_style_map=False
        )
    except RequestError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise RequestError(f"{name} is not a readable Word document: {brief(str(error), 120)}.") from None
    body = result.value.replace(">↑</a>", "></a>")  # the link back from a footnote
    has_equations = any("oMath" in message.message for message in result.messages)
    return WordBody(f"<pre>{body}</pre>", has_equations)  # <pre> keeps the author's tabs and spaces


def _unpack_xml(data: bytes, name: object) -> io.BytesIO:
    """An archive of the XML parts alone, so that mammoth can only open what has been measured."""
    unpacked = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(unpacked, "w") as target:
        parts = [part for part in source.infolist() if part.filename.endswith((".xml", ".rels"))]
        check_size(sum(part.file_size for part in parts), f"Unzipped and without its pictures, {name}", MAX_XML_BYTES)
        for part in parts:
            with source.open(part) as file:
                target.writestr(part.filename, file.read(part.file_size))
    return unpacked
