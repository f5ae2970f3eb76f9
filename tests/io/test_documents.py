"""Documents: PDF, Word, RTF and HTML give their text, and anything else is refused by what it is."""

import gzip
import io
import random
import zipfile

import pytest
from conftest import DATA, ROOT
from PIL import Image
from pypdf import PdfReader, PdfWriter
from pypdf.constants import UserAccessPermissions
from pypdf.generic import ArrayObject, ContentStream, DictionaryObject, NameObject

from kvdemo import Report, Request, RequestError
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io.budgets import read_budgets
from kvdemo.io.document import Document, read_document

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
        (["One", None, "Two"], "on page 2 of a.pdf"),
        ([None, "One", None, "Two", None], "on pages 1, 3, 5 of a.pdf"),
        (["One", "Two", *[None] * 25], "21, 22… of a.pdf"),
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


def test_word_gives_an_equation_as_tex():
    power = "<m:sSup><m:e><m:r><m:t>x</m:t></m:r></m:e><m:sup><m:r><m:t>2</m:t></m:r></m:sup></m:sSup>"
    equation = f'<m:oMath xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math">{power}</m:oMath>'
    assert read_document(word(f"<w:p>{run('So ')}{equation}</w:p>"), "a.docx") == Document("So x^{2}")


def styled(text, style):
    return f"<w:r><w:rPr>{style}</w:rPr><w:t>{text}</w:t></w:r>"


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (run("10") + styled("3", '<w:vertAlign w:val="superscript"/>'), "10³"),
        (run("H") + styled("2", '<w:b/><w:vertAlign w:val="subscript"/>') + run("O"), "H₂O"),
        (run("31") + styled("st", '<w:vertAlign w:val="superscript"/>'), "31st"),
        (run("x") + styled("n+1", '<w:vertAlign w:val="superscript"/>'), "x^(n+1)"),
        (styled("10", "<w:b/>") + styled("3", '<w:i w:val="true"/>'), "103"),
        (styled("500", "<w:strike/>") + styled("5", "<w:dstrike/>") + run("200"), "200"),
        (styled("no", '<w:strike w:val="false"/><w:vanish/>') + styled("yes", '<w:vanish w:val="0"/>'), "yes"),
        (run("Due ") + f'<w:fldSimple w:instr="DOCPROPERTY Due">{run("31 March")}</w:fldSimple>', "Due 31 March"),
    ],
)
def test_word_gives_figures_as_it_shows_them(runs, text):
    assert read_document(word(f"<w:p>{runs}</w:p>"), "a.docx") == Document(text)


LEASE = ["3. No pets.\n4. No smoking.", "10³ litres. The fine is 200 euros.\n\nVisible.\n"]
SHARED = {
    "form.pdf": ["Name: Ada Lovelace\nPolicy number: 448812"],
    "fields.docx": ["Due on 31 March, see Table 2.", "☒ Pets allowed  ☐ Smoking allowed", "After.\n\nDue"],
    "contract.docx": ["2. Ending\n\n2.1 Notice is 3 months.\n  (a) by post\n  (b) by email"],
    "lease.docx": [*LEASE, "Rent | May | 900\nRent | June | 950\nWater | May (estimate) | 30"],
    "marks.html": ["10³ litres, price 200. Born in 1990¹²", "5. five\n6. six", "Rent | June | 950\nWater | May | 30"],
    "marks.rtf": ["Café Привет €5", "Rent is 200[1].\n\n 10³ litres", "[1] FOOTNOTE text"],
}


@pytest.mark.parametrize("name", SHARED)
def test_the_shared_files_arrive_as_they_show(name):
    if not (path := ROOT.parent / "shared" / "inputs" / name).is_file():
        pytest.skip("../shared/inputs is absent")
    document = read_document(path.read_bytes(), name)
    assert [part for part in SHARED[name] if part not in document.text] == document.warnings == []


def test_a_pdf_marks_superscripts_and_struck_text_but_not_underlined_text():
    drawn = b"""BT /F 12 Tf 20 200 Td (10) Tj /F 8 Tf 4 Ts (3) Tj /F 12 Tf 0 Ts ( litres) Tj 0 -30 Td (500 200) Tj ET
        0.5 w 20 174 m 40 174 l S 43 168.5 m 63 168.5 l S"""
    assert read_document(pdf(drawn), "a.pdf").text == "10³ litres\n~~500~~ 200"


def rewritten(data, change):
    writer, buffer = PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    change(writer.pages[0])
    writer.write(buffer)
    return buffer.getvalue()


def test_a_stamp_on_a_scan_does_not_pass_for_its_text():
    stamp = PdfReader(io.BytesIO(pdf(b"BT /F 4 Tf 2 2 Td (RECEIVED) Tj ET"))).pages[0]
    with pytest.raises(RequestError, match="needs text recognition"):
        read_document(rewritten(pdf(None), lambda page: page.merge_page(stamp)), "a.pdf")
    [warning] = read_document(rewritten(pdf(None, "Two"), lambda page: page.merge_page(stamp)), "a.pdf").warnings
    assert "only a stamp, could be read on page 1 of" in warning


def test_a_font_that_does_not_name_its_letters_gives_no_garbage():
    def number_the_glyphs(page):
        font, inner = page["/Resources"]["/Font"]["/F"], DictionaryObject()
        inner.update({**font, NameObject("/Subtype"): NameObject("/CIDFontType2")})
        font.update({NameObject("/Subtype"): NameObject("/Type0"), NameObject("/Encoding"): NameObject("/Identity-H")})
        font[NameObject("/DescendantFonts")] = ArrayObject([inner])

    with pytest.raises(RequestError, match="does not name its letters"):
        read_document(rewritten(pdf(b"BT /F 12 Tf 20 200 Td <002b0048004f004f0052> Tj ET"), number_the_glyphs), "a.pdf")


def test_word_is_known_behind_a_large_picture():
    thumbnail = {"docProps/thumbnail.jpeg": random.Random(0).randbytes(5_000_000)}
    assert read_document(word(f"<w:p>{run('Hello')}</w:p>", thumbnail), "upload").text == "Hello"


def test_rtf_reads_as_word_does():
    assert read_document(sample("notes.rtf"), "upload") == read_document(sample("notes.docx"), "upload")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (rb"{\rtf1\ansi\ansicpg1251 \'ea\'eb\'fe\'f7\par}", "ключ"),
        (rb'{\rtf1 See {\field{\*\fldinst{HYPERLINK "a.html"}}{\fldrslt{\ul this}}}.}', "See this."),
        (rb"{\rtf1 a{\pict\pngblip{\*\blipuid 1f}" + b"0a" * 5_000_000 + b"}b}", "ab"),
        (rb"{\rtf1 10{\super 3} {\b 1}\i 2\i0  a\sub 2\nosupersub 3 {\v no}{\deleted 5}\\b}", "10³ 12 a₂3 \\b"),
    ],
    ids=["code page", "link", "large picture", "styles"],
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
        ("10<sup>-3</sup> <s>5</s><del>6</del>7<sup>[2]</sup>", "10⁻³ 7[2]"),
        (
            "<ol type=a start=2><li>x<li value=5>y<ol type=I reversed><li>z<li>w</ol></ol>",
            "b. x\ne. y\n  II. z\n  I. w",
        ),
        ("<table><tr><td colspan=2>a<td rowspan=2>b<tr><td>c<td>d<br>e</table>", "a | | b\nc | d e | b"),
        ("<input value=Ada> <input type=checkbox checked> <select><option>a<option selected>b</select>", "Ada ☒ b"),
    ],
    ids=lambda text: text[:20],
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
    "an Excel workbook.": sample("cases.xls"),
    "a PowerPoint presentation": archive({"ppt/presentation.xml": "<p/>"}),
    "an OpenDocument file": sample("notes.odt"),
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
        ("scan.pdf", pdf(None), "A scan.* needs text recognition"),
        ("cut.pdf", pdf("x")[:200], "cut.pdf is damaged"),
        ("cut.docx", sample("notes.docx")[:3000], "cut.docx is damaged"),
        ("blank.docx", word("<w:p/>"), "holds no text.$"),
        ("blank.txt", b" \r\n", "holds no text.$"),
        ("app.html", b"<script>draw()</script>", "holds no text.$"),
        ("deep.html", b"<b>a" * 3000, "nests its tags too deeply"),
        ("large.rtf", b"{\\rtf1 " + b"a" * 8_000_000, "the limit is 1,000,000"),
        ("bad.rtf", rb"{\rtf1 \u9999999?}", "holds no text"),
        ("long.txt", b"a" * 1_000_001, "1,000,001 characters; the limit is 1,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_document_that_cannot_be_used_names_its_cause(name, content, cause):
    with pytest.raises(RequestError, match=cause):
        read_document(content, name)
