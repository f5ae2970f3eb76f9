"""Word and RTF files arrive as they show, or with a warning that names what is missing."""

import random

import pytest
from document_makers import part, run, sample, styled, word

from kvdemo.io.document import Document, read_document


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
        (rb"{\rtf1 10{\super 3} {\b 1}\i 2\i0  a\sub 2\nosupersub 3 {\v no}{\deleted 5}\\b}", "10³ 12 a₂3 \\b"),
    ],
    ids=["code page", "link", "styles"],
)
def test_rtf_as_other_editors_save_it(content, text):
    assert read_document(content, "a.rtf") == Document(text)


def field(instruction, form=""):
    marks = f'<w:fldChar w:fldCharType="begin"><w:ffData>{form}</w:ffData></w:fldChar>'
    pieces = marks, f"<w:instrText>{instruction}</w:instrText>", '<w:fldChar w:fldCharType="end"/>'
    return "".join(f"<w:r>{piece}</w:r>" for piece in pieces)


MENU = '<w:listEntry w:val="weekly"/><w:listEntry w:val="monthly"/>'
RAISED = '<w:vertAlign w:val="superscript"/>'


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (
            styled("\uf06d\uf0b4", '<w:rFonts w:ascii="Symbol"/>')
            + styled("m", '<w:rFonts w:ascii="Segoe UI Symbol"/>'),
            "μ×m",
        ),
        ('<w:r><w:rPr><w:rFonts w:ascii="Symbol"/></w:rPr><w:sym w:font="Symbol" w:char="F0B4"/></w:r>', "×"),
        (run("50 ") + field(r'SYMBOL 109 \f "Symbol" \s 10') + run("g"), "50 μg"),
        (r'<w:fldSimple w:instr="SYMBOL 0xFE \f Wingdings"/>', "☑"),
        (field(r"EQ \* jc2 \o\ad(\s\up 9(かわ),川)") + field('XE "river"'), "川"),
        (run("1") + field(r"EQ \f(1,2)"), "1(1/2)"),
        (field("MACROBUTTON NoMacro Your name"), "Your name"),
        (field("FORMCHECKBOX", '<w:checkBox><w:default w:val="1"/></w:checkBox>'), "☒"),
        (field("FORMCHECKBOX", '<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>'), "☐"),
        (field("FORMDROPDOWN", f"<w:ddList>{MENU}</w:ddList>"), "weekly"),
        (run("x") + styled("n", RAISED) + styled("+1", RAISED), "x^(n+1)"),
        (run("10") + styled("3", '<w:position w:val="8"/><w:sz w:val="14"/>'), "10³"),
        (run("10") + styled("3", '<w:position w:val="8"/>'), "103"),
        (run("1") + styled("2", "<w:vanish></w:vanish>") + styled("3", "<w:strike w:val='0'></w:strike>"), "13"),
        ('<w:r><w:pict><v:shape><v:textpath string="SALE"/></v:shape></w:pict></w:r>', " SALE"),
    ],
    ids=lambda text: text[-12:],
)
def test_word_gives_what_it_draws_and_does_not_store_as_text(runs, text):
    assert read_document(word(f"<w:p>{runs}</w:p>"), "a.docx") == Document(text)


def test_a_run_looks_as_its_styles_say():
    looks = {"Greek": '<w:rFonts w:ascii="Symbol"/>', "Up": RAISED, "Gone": "<w:strike/>", "Strong": "<w:b/>"}
    styles = "".join(f'<w:style w:styleId="{key}"><w:rPr>{look}</w:rPr></w:style>' for key, look in looks.items())
    styles += '<w:style w:styleId="Unit"><w:basedOn w:val="Greek"/></w:style>'
    texts = {"Strong": "10", "Up": "3", "Unit": "m", "Gone": "no"}
    body = f"<w:p>{''.join(styled(text, f'<w:rStyle w:val={key!r}/>') for key, text in texts.items())}</w:p>"
    body += f"""<w:p><w:pPr><w:pStyle w:val="Gone"/></w:pPr>{run("no")}{styled("yes", "<w:strike w:val='0'/>")}</w:p>"""
    assert (
        read_document(word(body, replaced={"word/styles.xml": part("styles", styles)}), "a.docx").text == "10³μ\n\nyes"
    )


def test_word_gives_the_rows_and_cells_within_a_content_control():
    def controlled(inner):
        return f"<w:sdt><w:sdtPr/><w:sdtContent>{inner}</w:sdtContent></w:sdt>"

    item, cost, rent, sum_due = (f"<w:tc><w:p>{run(text)}</w:p></w:tc>" for text in ("Item", "Cost", "Rent", "950"))
    table = f"<w:tbl><w:tr>{item}{cost}</w:tr>{controlled(f'<w:tr>{rent}{controlled(sum_due)}</w:tr>')}</w:tbl>"
    assert read_document(word(table), "a.docx") == Document("Item | Cost\nRent | 950")


def test_headers_and_footers_in_use_are_read_once():
    margins = [("header", "default", "Acme"), ("header", "first", "Unused"), ("header", "default", "Acme")]
    margins += [("footer", "default", "Page 1 of 3"), ("footer", "default", "Call 555")]
    parts = {f"word/{at}.xml": part("hdr", f"<w:p>{run(text)}</w:p>") for at, (*_, text) in enumerate(margins)}
    links = "".join(f'<Relationship Id="m{at}" Type="margin" Target="{at}.xml"/>' for at in range(len(margins)))
    parts["word/_rels/document.xml.rels"] = f"<Relationships>{links}</Relationships>"
    used = "".join(f'<w:{kind}Reference w:type="{pages}" r:id="m{at}"/>' for at, (kind, pages, _) in enumerate(margins))
    docx = word(f"<w:p>{run('Body')}</w:p><w:sectPr>{used}</w:sectPr>", replaced=parts)
    groups = "".join(rf"{{\{kind}{'f' * (pages == 'first')} \pard {text}\par}}" for kind, pages, text in margins)
    for data in (docx, rf"{{\rtf1{groups}\pard Body}}".encode()):
        assert read_document(data, "upload") == Document("Acme\n\nBody\n\nCall 555")


def rtf(body):
    fonts = r"{\fonttbl{\f0 Arial;}{\f1\fcharset2{\*\panose 05}Symbol;}{\f2 Wingdings{\*\falt Arial};}}"
    return rf"{{\rtf1\ansi{fonts}{body}}}".encode()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r"{\f1 \'b0\'a3\u-3987\'6d}m \f2\'fe\plain m", "°≤μm ☑m"),
        (r"\f1\uc2\u-3987??a", "μα"),
        (r"1\_2 10{\up6\fs14 3} {\v\strike0 no}{\striked1 no}x{\super n}{\super +1}", "1-2 10³ x^(n+1)"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\ffres25\ffdefres1}}}{\fldrslt}} Yes", "☒ Yes"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\ffres0\ffdefres1}}}{\fldrslt}} Yes", "☐ Yes"),
        (r"{\field{\*\fldinst FORMDROPDOWN{\*\formfield{\ffres1{\*\ffl tea}{\*\ffl caf\'e9}}}}{\fldrslt}}", "café"),
        (r"{\field{\*\fldinst SYMBOL 109 \\f Symbol}{\fldrslt\f1 m}}g", "μg"),
    ],
)
def test_rtf_gives_what_it_draws_and_does_not_store_as_text(body, text):
    assert read_document(rtf(body), "a.rtf") == Document(text)


@pytest.mark.parametrize(
    ("data", "missing"),
    [
        (rtf(r"a{\pict\pngblip{\*\blipuid 1f}" + "0a" * 5_000_000 + "}b"), "1 picture"),
        (rtf(r"a{\*\shppict{\pict\bin2 }{}}{\nonshppict{\pict 0a}}b"), "1 picture"),
        (rtf(r"a{\object{\*\objdata 00}{\result{\pict 0a}}}{\*\annotation Why?}b"), "1 embedded object, 1 comment"),
        (word(f"<w:p>{run('ab')}{'<w:r><w:pict><v:imagedata/></w:pict></w:r>' * 2}</w:p>"), "2 pictures"),
        (word(f"<w:p>{run('ab')}<w:r><w:object><v:imagedata/></w:object></w:r></w:p>"), "1 embedded object"),
        (word(f"<w:p>{run('ab')}<w:r><w:commentReference/></w:r></w:p><w:altChunk/>"), "1 comment, 1 embedded object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_text_is_named(data, missing):
    assert read_document(data, "upload") == Document("ab", [f"The text of upload leaves out: {missing}."])


def test_a_sign_of_an_unknown_font_is_marked_and_named():
    sign = '<w:r><w:sym w:font="Acme Signs" w:char="F041"/></w:r>'
    assert read_document(word(f"<w:p>{run('50 ')}{sign}{run('g')}</w:p>"), "a.docx") == Document(
        "50 \ufffdg", ["a.docx has 1 sign that no font names, marked \ufffd. The first is in '50 \ufffdg'."]
    )
