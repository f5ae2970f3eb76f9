"""A PDF arrives as it shows, or with a warning that names what is missing."""

import io

import pytest
from document_makers import pdf, rewritten, sample
from pypdf import PdfReader, PdfWriter
from pypdf.generic import ArrayObject, ContentStream, DictionaryObject, NameObject, read_object

from kvdemo import RequestError
from kvdemo.io.document import Document, read_document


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


def test_a_pdf_marks_superscripts_and_struck_text_but_not_underlined_text():
    drawn = b"""BT /F 12 Tf 20 200 Td (10) Tj /F 8 Tf 4 Ts (3) Tj /F 12 Tf 0 Ts ( litres) Tj 0 -30 Td (500 200) Tj ET
        0.5 w 20 174 m 40 174 l S 43 168.5 m 63 168.5 l S"""
    assert read_document(pdf(drawn), "a.pdf").text == "10³ litres\n~~500~~ 200"


def test_a_line_over_a_picture_is_read_and_does_not_pass_for_the_whole_page():
    stamp = PdfReader(io.BytesIO(pdf(b"BT /F 4 Tf 2 2 Td (RECEIVED) Tj ET"))).pages[0]
    for pages, text in ([None], "RECEIVED"), ([None, "Two"], "RECEIVED\n\nTwo"):
        document = read_document(rewritten(pdf(*pages), lambda page: page.merge_page(stamp)), "a.pdf")
        [warning] = document.warnings
        assert document.text == text and "leaves out the large pictures on page 1. Any words" in warning


def test_a_font_that_does_not_name_its_letters_gives_no_garbage():
    def number_the_glyphs(page):
        font, inner = page["/Resources"]["/Font"]["/F"], DictionaryObject()
        inner.update({**font, NameObject("/Subtype"): NameObject("/CIDFontType2")})
        font.update({NameObject("/Subtype"): NameObject("/Type0"), NameObject("/Encoding"): NameObject("/Identity-H")})
        font[NameObject("/DescendantFonts")] = ArrayObject([inner])

    with pytest.raises(RequestError, match="does not name its letters"):
        read_document(rewritten(pdf(b"BT /F 12 Tf 20 200 Td <002b0048004f004f0052> Tj ET"), number_the_glyphs), "a.pdf")


def drawn(*texts):
    """The bytes that draw each text at its x and y."""
    return "".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET " for x, y, text in texts).encode()


def annotated(page, *annotations, rotation=0):
    """A page with annotations. Each is written as a PDF writes a dictionary's content."""
    writer, buffer = PdfWriter(clone_from=io.BytesIO(pdf(page))), io.BytesIO()
    fields = ArrayObject()
    for text in annotations:
        annotation = read_object(io.BytesIO(f"<</Type/Annot {text}>>".encode()), writer)
        added = writer.add_annotation(0, annotation)
        if "/Widget" in text:
            fields.append(added.indirect_reference)
    writer.root_object[NameObject("/AcroForm")] = DictionaryObject({NameObject("/Fields"): fields})
    writer.pages[0].rotate(rotation)
    writer.write(buffer)
    return buffer.getvalue()


def typed(name, rectangle, value, more=""):
    return f"/Subtype/Widget /FT/Tx /T({name}) /Rect[{rectangle}] /V({value}) {more}"


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_each_value_stands_by_its_label_however_the_page_is_turned(rotation):
    page = drawn(
        (20, 250, "Name:"), (150, 250, "Age:"), (20, 220, "Town of birth"), (20, 170, "Paid"), (20, 140, "End")
    )
    fields = [
        typed("age", "180 246 220 262", "36"),
        typed("name", "60 246 148 262", "Ada"),
        typed("town", "20 200 200 216", "London"),
        "/Subtype/Widget /FT/Ch /Ff 131072 /T(paid) /Rect[60 166 148 182] /V(m) /Opt[[(w)(weekly)][(m)(monthly)]]",
        typed("hidden", "60 136 100 152", "no", "/F 2"),
        typed("password", "110 136 150 152", "no", "/Ff 8192"),
    ]
    assert read_document(annotated(page, *fields, rotation=rotation), "a.pdf") == Document(
        "Name: Ada Age: 36\nTown of birth London\nPaid monthly\nEnd"
    )


def test_a_form_whose_text_runs_up_the_page_is_read_upright():
    page = b"0 1 -1 0 300 0 cm " + drawn((20, 250, "Name:"), (20, 220, "Age:"))
    fields = typed("name", "38 60 54 148", "Ada"), typed("age", "68 60 84 148", "36")
    assert read_document(annotated(page, *fields, rotation=90), "a.pdf") == Document("Name: Ada\nAge: 36")


def test_what_a_reader_typed_or_struck_on_the_page_is_read_and_a_comment_is_named():
    notes = [
        "/Subtype/FreeText /Rect[60 246 148 262] /Contents(Ada)",
        "/Subtype/StrikeOut /Rect[20 218 37 229] /QuadPoints[20 229 37 229 20 218 37 218]",
        "/Subtype/Text /Rect[200 200 220 220] /Contents(Why?)",
    ]
    document = read_document(annotated(drawn((20, 250, "Name:"), (20, 220, "800 850")), *notes), "a.pdf")
    assert document == Document("Name: Ada\n~~800~~ 850", ["The text of a.pdf leaves out: 1 comment."])


def test_the_boxes_of_a_printed_form_are_ticked_by_a_stroke_or_a_letter():
    boxes = (
        b"20 249 9 9 re S 20 229 9 9 re S 20 209 9 9 re S 21 233 m 24 230 l 28 237 l S 1 0 0 rg 20 189 9 9 re B 0 g "
    )
    labels = drawn((34, 250, "Pets"), (34, 230, "Parking"), (34, 210, "Garden"), (34, 190, "Legend"), (21, 210, "X"))
    assert read_document(pdf(boxes + labels), "a.pdf") == Document("☐ Pets\n☒ Parking\n☒ Garden\nLegend")


def test_an_empty_cell_keeps_figures_at_the_right_under_headings_at_the_left():
    rows = [(20, 250, "Item"), (100, 250, "Out"), (200, 250, "In"), (20, 236, "Rent"), (160, 236, "950")]
    rows += [(20, 222, "Pay"), (260, 222, "75"), (20, 208, "Thanks")]
    assert read_document(pdf(drawn(*rows)), "a.pdf").text == "Item | Out | In\nRent | 950 |\nPay | | 75\nThanks"


def test_an_accent_joins_only_the_letter_that_it_stands_over():
    page = drawn((20, 250, r"\302"), (19, 250, "E"), (20, 230, "c"), (21, 230, r"\313"), (20, 210, "a^b ~c"))
    assert read_document(pdf(page), "a.pdf").text == "É\nç\na^b ~c"


def test_a_sign_that_its_font_does_not_name_is_marked_and_named():
    data = sample("unnamed-sign.pdf").replace(b"(= y,", b"(5 y,")
    document = read_document(data, "a.pdf")
    assert "x \ufffd5 y" in document.text and "has 1 sign that no font names" in document.warnings[0]


def test_a_symbol_font_that_names_its_own_codes_is_read_as_it_is_drawn():
    def name_private_codes(page):
        codes = ContentStream(None, None)
        codes.set_data(b"begincmap 1 beginbfchar <6d> <f06d> endbfchar endcmap")
        font = page["/Resources"]["/Font"]["/F"]
        font[NameObject("/BaseFont")] = NameObject("/ABCDEF+SymbolMT")
        font[NameObject("/ToUnicode")] = page.pdf._add_object(codes)

    assert read_document(rewritten(pdf("50 m"), name_private_codes), "a.pdf") == Document("50 μ")


def test_a_page_is_blank_only_if_it_shows_nothing():
    assert read_document(pdf("One", b"1 g 0 0 300 300 re f", " "), "a.pdf") == Document("One")
    [warning] = read_document(pdf("One", b"20 20 m 60 90 l 90 20 l f"), "a.pdf").warnings  # as outlined letters are
    assert warning.startswith("No text could be read on page 2 of a.pdf.")
    with pytest.raises(RequestError, match=r"a\.pdf holds no text\.$"):
        read_document(pdf(b" "), "a.pdf")


def test_a_scan_whose_text_was_recognised_gets_no_warning():
    text = PdfReader(io.BytesIO(pdf(b"BT /F 1 Tf 3 Tr 2 38 Td 2 TL " + b"(The rent is 950 euros.) ' " * 15 + b"ET")))
    document = read_document(rewritten(pdf(None), lambda page: page.merge_page(text.pages[0])), "a.pdf")
    assert document == Document("\n".join(["The rent is 950 euros."] * 15))


def test_an_attached_file_is_named():
    data = rewritten(pdf("See within."), lambda page: page.pdf.add_attachment("terms.txt", b"No pets."))
    assert read_document(data, "a.pdf").warnings == ["The text of a.pdf leaves out: 1 attached file."]
