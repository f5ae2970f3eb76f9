"""Documents: PDF, Word, RTF and HTML give their text, and anything else is refused by what it is."""

import gzip
import io
import random
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from conftest import DATA
from PIL import Image
from pypdf import PdfWriter
from pypdf.constants import UserAccessPermissions
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from kvdemo import Report, Request, RequestError
from kvdemo.eval.datasets import read_cases
from kvdemo.io.budgets import read_budgets
from kvdemo.io.document import Document, read_document

FILES = DATA / "files"


def sample(name):
    return (FILES / name).read_bytes()


def pdf(*pages, **encryption):
    """A page given as None is a scan: a picture and no text."""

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
        content.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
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


def word(body, first_parts=None):
    """The sample document with another body."""
    with zipfile.ZipFile(FILES / "notes.docx") as file:
        parts = {name: file.read(name) for name in file.namelist()}
    head = parts["word/document.xml"].partition(b"<w:body>")[0]
    parts["word/document.xml"] = head + f"<w:body>{body}</w:body></w:document>".encode()
    return archive({**(first_parts or {}), **parts})


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_a_pdf_gives_its_pages():
    assert read_document(pdf("First page.", "Second page."), "a.pdf") == Document("First page.\n\nSecond page.")
    assert read_document(pdf(r"The \256rst \257oor"), "a.pdf").text == "The first floor"  # set with ligatures


@pytest.mark.parametrize("algorithm", ["RC4-40", "RC4-128", "AES-128", "AES-256"])
def test_a_pdf_locked_only_against_editing_opens(algorithm):
    assert read_document(pdf("Secret.", user_password="", algorithm=algorithm), "a.pdf") == Document("Secret.")
    with pytest.raises(RequestError, match="protected by a password"):
        read_document(pdf("Secret.", user_password="open", algorithm=algorithm), "a.pdf")


@pytest.mark.parametrize(
    ("pages", "warning"),
    [
        (["One", None, "Two"], "Page 2 of a.pdf has no text layer"),
        ([None, "One", None, "Two", None], "Pages 1, 3 and 5 of a.pdf have no text layer"),
        (["One", "Two", *[None] * 25], "21, 22 and 5 more of a.pdf"),
    ],
)
def test_scanned_pages_are_named(pages, warning):
    document = read_document(pdf(*pages), "a.pdf")
    assert document.text == "One\n\nTwo"
    assert len(document.warnings) == 1 and warning in document.warnings[0]


def test_word_gives_paragraphs_tables_and_lists_in_order():
    assert read_document(sample("notes.docx"), "upload") == Document(
        "House notes\n\nThe spare key is under the third flowerpot, by the shed.\n\nRoom | Code\nCafé | 4417\n"
        "1. Water the plants\n2. Feed the cat\n\nЗапасной ключ leży 鍵 🔑\nSecond line"
    )


def test_word_gives_the_text_as_it_now_stands():
    changed = f"<w:p>{run('Code ')}<w:del><w:r><w:delText>11</w:delText></w:r></w:del><w:ins>{run('22')}</w:ins></w:p>"
    control = f"<w:sdt><w:sdtContent><w:p>{run('    if a &lt;b&gt;  c')}</w:p></w:sdtContent></w:sdt>"
    assert read_document(word(changed + control), "a.docx") == Document("Code 22\n\n    if a <b>  c")


def test_word_says_that_equations_are_left_out():
    equation = '<m:oMath xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"/>'
    document = read_document(word(f"<w:p>{run('So')}{equation}</w:p>"), "a.docx")
    assert document == Document("So", ["The equations in a.docx were left out."])


def test_word_is_known_behind_a_large_picture():
    thumbnail = {"docProps/thumbnail.jpeg": random.Random(0).randbytes(5_000_000)}
    assert read_document(word(f"<w:p>{run('Hello')}</w:p>", thumbnail), "upload").text == "Hello"


def test_a_word_file_that_unzips_to_too_much_is_refused_before_it_is_unzipped():
    bomb = word(" " * 50_000_000)
    read_document(sample("notes.docx"), "imports.docx")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=r"Unzipped .* larger than the limit of 4 MB"):
            read_document(bomb, "a.docx")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_rtf_gives_its_text():
    assert read_document(sample("notes.rtf"), "upload") == Document(
        "House notes\nThe spare key is under the third flowerpot, by the shed.\nRoom|Code|\nCafé|4417|\n"
        " 1.\tWater the plants\n 2.\tFeed the cat\nЗапасной ключ leży 鍵 🔑\nSecond line"
    )


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (rb"{\rtf1\ansi\ansicpg1251 \'ea\'eb\'fe\'f7\par}", "ключ"),
        (rb'{\rtf1 See {\field{\*\fldinst{HYPERLINK "a.html"}}{\fldrslt{\ul this}}}.}', "See this."),
        (rb"{\rtf1 a{\pict\pngblip{\*\blipuid 1f}" + b"0a" * 5_000_000 + b"}b}", "ab"),
    ],
    ids=["code page", "link", "picture above the limit"],
)
def test_rtf_as_other_editors_save_it(content, text):
    assert read_document(content, "a.rtf") == Document(text)


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>T</title><style>p {}</style><h1>Keys</h1><script>x()</script><p>A\n  b &amp; c", "Keys\n\nA b & c"),
        ("<p><b>un</b>der<br>it<!-- note --><span hidden>no</span><template>no</template>", "under\nit"),
        ("<section>One</section><section>Two</section>", "One\nTwo"),
        ("<table><tr><th>Room<th><b>Code</b><tr><td><p>Café</p><td>4417</table>", "Room | Code\nCafé | 4417"),
        ('<p style="padding-left: 90em">One<p style="display: none">no<p>Two', "One\n\nTwo"),
        ("<pre><code>if a:\n    b</code></pre>", "if a:\n    b"),
        ("<html><body><p>One</p></body></html><p>Two", "One\n\nTwo"),
        ("<font>a " * 300 + "end", "a " * 300 + "end"),
        ('<p>One<img src="data:' + "A" * 11_000_000 + '"><p>Two', "One\n\nTwo"),
    ],
    ids=["scripts", "inline", "sections", "table", "styles", "pre", "after the end", "unclosed", "large picture"],
)
def test_html_gives_what_a_browser_shows(html, text):
    assert read_document(html.encode(), "page.HTML") == Document(text)


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("windows-1251", "cp1251", "да"),
        ("iso-8859-1", "cp1252", "“é”"),
        ("iso-8859-13", "iso8859-13", "„ąž“"),
        ("shift_jis", "cp932", "鍵\\"),
        ("euc-kr", "cp949", "열쇠"),
        ("iso-8859-1", "utf-8", "Café"),  # a declaration left over from before the page was converted
    ],
)
def test_html_is_read_in_its_declared_charset(declared, encoding, text):
    assert read_document(f'<meta charset="{declared}"><p>{text}'.encode(encoding), "a.htm") == Document(text)


def test_html_with_no_suffix_is_known_by_its_opening():
    assert read_document(b"<!DOCTYPE html><p>One</p>", "-").text == "One"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.md", '<p align="center"><b>Title</b></p>\n\n# Use\n\n<script src="a.js"></script>'),
        ("page.php", "<!DOCTYPE html>\n<p><?php echo 1; ?></p>"),
        ("app.py", 'PAGE = "<html><body>Hi</body></html>"'),
        ("-", "Write <html> first, or {\\rtf1 for RTF."),
    ],
)
def test_text_that_contains_tags_stays_as_typed(name, text):
    assert read_document(text.encode(), name) == Document(text)


NOT_TEXT = {
    "a PNG picture": picture("PNG"),
    "a JPEG picture": picture("JPEG"),
    "a zip archive": archive({"notes.txt": "Hello"}),
    "a gzip archive": gzip.compress(sample("notes.rtf"), mtime=0),
    "an Excel workbook": sample("cases.xlsx"),
    "an Excel 97–2003 workbook": sample("cases.xls"),
    "a PowerPoint presentation": archive({"ppt/presentation.xml": "<p/>"}),
    "an OpenDocument text": sample("notes.odt"),
    "a Word 97–2003 document": sample("notes.doc"),
    "an executable program": b"\x7fELF\x02\x01\x01" + bytes(57),
    "binary data": random.Random(0).randbytes(2000),
    "empty": b"",
}
READERS = {
    "document": lambda path: read_document(path.read_bytes(), path),
    "request": Request.load,
    "report": Report.load,
    "table": read_cases,
    "budgets": read_budgets,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", NOT_TEXT)
def test_anything_else_is_refused_by_what_it_is(kind, reader, tmp_path):
    (tmp_path / "file.txt").write_bytes(NOT_TEXT[kind])
    with pytest.raises(RequestError, match=f"file.txt is {kind}"):
        READERS[reader](tmp_path / "file.txt")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", pdf(None), "A scanned PDF needs text recognition"),
        ("cut.pdf", pdf("x")[:200], "not a readable PDF"),
        ("cut.docx", sample("notes.docx")[:3000], "not a readable Word document"),
        ("blank.docx", word("<w:p/>"), "holds no text.$"),
        ("blank.txt", b" \r\n", "holds no text.$"),
        ("app.html", b"<script>draw()</script>", "holds no text.$"),
        ("deep.html", b"<b>a" * 3000, "nests its tags too deeply"),
        ("many.html", b"<br>" * 100_001, "limit of 100,000 elements"),
        ("large.html", b" " * 16_000_001, "limit of 16 MB"),
        ("large.rtf", b"{\\rtf1 " + b"a" * 8_000_000, "limit of 8 MB"),
        ("bad.rtf", rb"{\rtf1 \u9999999?}", "not a readable RTF file"),
        ("long.txt", b"a" * 1_000_001, "1,000,001 characters; the limit is 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_document_that_cannot_be_used_names_its_cause(name, content, cause):
    with pytest.raises(RequestError, match=cause):
        read_document(content, name)


def test_plain_text_imports_no_reader_of_another_format():
    program = (
        "import sys; from kvdemo.io.document import read_document; read_document(b'Hello', 'a.txt');"
        "print(sorted({'pypdf', 'mammoth', 'lxml', 'inscriptis', 'striprtf', 'olefile', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
