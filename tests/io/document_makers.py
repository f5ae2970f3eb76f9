"""Small PDF and Word files, made for one test each."""

import io
import zipfile

from conftest import DATA
from PIL import Image
from pypdf import PdfWriter
from pypdf.constants import UserAccessPermissions
from pypdf.generic import ContentStream, DictionaryObject, NameObject

FILES = DATA / "files"


def sample(name):
    return (FILES / name).read_bytes()


def pdf(*pages, **encryption):
    """A page is a text, the bytes that draw it, or None for a scan: a picture and no text."""

    def names(**values):
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v for k, v in values.items()}
        )

    writer, buffer = PdfWriter(), io.BytesIO()
    for text in pages:
        if text is None:
            writer.append(io.BytesIO(picture("PDF")))
            continue
        page, content = writer.add_blank_page(300, 300), ContentStream(None, writer)
        page[NameObject("/Resources")] = names(
            Font=names(F=names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica"))
        )
        content.set_data(text if isinstance(text, bytes) else f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if encryption:
        writer.encrypt(owner_password="owner", permissions_flag=UserAccessPermissions.PRINT, **encryption)
    writer.write(buffer)
    return buffer.getvalue()


def picture(format):
    buffer = io.BytesIO()
    Image.new("RGB", (40, 40), "grey").save(buffer, format)
    return buffer.getvalue()


def archive(parts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in parts.items():
            file.writestr(name, content)
    return buffer.getvalue()


def word(body, first_parts=None, replaced=None):
    """The sample document with another body."""
    with zipfile.ZipFile(FILES / "notes.docx") as file:
        parts = {name: file.read(name) for name in file.namelist()}
    head = parts["word/document.xml"].partition(b"<w:body>")[0]
    parts["word/document.xml"] = head + f"<w:body>{body}</w:body></w:document>".encode()
    return archive({**(first_parts or {}), **parts, **(replaced or {})})


def part(tag, content):
    """A part of a Word file."""
    return f'<w:{tag} xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">{content}</w:{tag}>'


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def styled(text, style):
    return f"<w:r><w:rPr>{style}</w:rPr><w:t>{text}</w:t></w:r>"


def rewritten(data, change):
    writer, buffer = PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    change(writer.pages[0])
    writer.write(buffer)
    return buffer.getvalue()
