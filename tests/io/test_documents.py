"""The sample documents give their text, and anything else is refused by what it is."""

import gzip
import random

import pytest
from document_makers import archive, pdf, picture, sample, word

from kvdemo import Report, Request, RequestError
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io.budgets import read_budgets
from kvdemo.io.document import Document, read_document

STEPS = "First, switch off the power.\nSecond, open the cover.\nThird, change the fuse."
COLUMNS = (
    "1. The tenant must pay\nthe water bill and may not\nkeep a dog.\n"
    "2. The landlord must pay\nthe roof repairs and may\nenter on a day's notice."
)
WHOLE = {
    "no-break-hyphen.docx": "Take 1-2 tablets.",
    "symbols.docx": "Give 50 μg a day.\n\nStore at −20 °C, for ≤ 3 days.\n\nPets: ☐ Yes ☑ No\n\n"
    "Typed in the font: 50 μg.",
    "symbols.rtf": "Give 50 μg a day.\n\nGive 50 μg a day.",
    "form-fields.docx": "Pets: ☐ Yes ☒ No\n\nRent is paid monthly.",
    "bold-long-tags.docx": "The rent is 950 euros, due monthly.",
    "ruby.docx": "川です",
    "ruby.rtf": "川です",
    "classes.html": "The rent is 850 euros.",
    "form.pdf": "Application form\nName: Ada Lovelace\nPolicy number: 448812",
    "ticked-boxes.pdf": "☐ Pets allowed\n☒ Parking included\n☐ Furnished\nSmoker: ☐ Yes ☒ No",
    "drawn-boxes.pdf": "Pets: ☐ Yes ☒ No\nRent is paid monthly.",
    "columns.pdf": COLUMNS,
    "columns-with-field.pdf": f"{COLUMNS}\nSigned by: Ada Example",
    "landscape-with-field.pdf": STEPS,
    "turned-90.pdf": STEPS,
    "arabic.pdf": "سلام",
    "tex-accents.pdf": "Ms Müller met Renée in Zürich.",
    "unnamed-sign.pdf": "The lemma holds whenever x ≠ y, and fails otherwise.",
    "empty-cells.pdf": "Date | Item | Paid out | Paid in\n3 May | Acme Ltd | 120.00 |\n4 May | Birch Ltd | | 75.00",
    "blank-page.pdf": "Chapter one.\n\nChapter two.",
}
LEASE = ["HEADER ACME\n\nLease", "3. No pets.\n4. No smoking.", "10³ litres. The fine is 200 euros.\n\nVisible.\n"]
PRINTED = [
    "السلام عليكم ورحمة الله، الإيجار 950 يورو في الشهر لا أكثر.",
    "שכר הדירה הוא 950 אירו",
    "He said سلام to the office staff.\n10³ ",
    "~~800~~ 850",
    "Date | Item | Paid out | Paid in | Balance\n3 May | Acme Ltd, for the repair of the roof | 120.00 | | 880.00\n"
    "4 May | Birch Ltd and all of its many daughters | | 75.00 | 955.00\n| Fee | 5 | | 950.00\nThank you.",
]
IN_PART = {
    "fields.docx": ["Due on 31 March, see Table 2.", "☒ Pets allowed  ☐ Smoking allowed", "After.\n\nDue"],
    "contract.docx": ["2. Ending\n\n2.1 Notice is 3 months.\n  (a) by post\n  (b) by email"],
    "lease.docx": [*LEASE, "Rent | May | 900\nRent | June | 950\nWater | May (estimate) | 30"],
    "marks.html": ["10³ litres, price 200. Born in 1990¹²", "5. five\n6. six", "Rent | June | 950\nWater | May | 30"],
    "marks.rtf": ["Café Привет €5", "Rent is 200[1].\n\n 10³ litres", "[1] FOOTNOTE text"],
    "printed-by-chromium.pdf": PRINTED,
    "printed-by-libreoffice.pdf": [*PRINTED, "(בחודש)"],
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_sample_arrives_as_it_shows(name):
    assert read_document(sample(name), name) == Document(WHOLE[name])


@pytest.mark.parametrize("name", IN_PART)
def test_a_longer_sample_keeps_its_meaning(name):
    document = read_document(sample(name), name)
    assert [part for part in IN_PART[name] if part not in document.text] == document.warnings == []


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
