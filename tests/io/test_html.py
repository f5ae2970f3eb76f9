"""An HTML page arrives as a browser shows it."""

import pytest

from kvdemo.io.document import Document, read_document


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
    ("html", "text"),
    [
        ("<style>#a p, .b { DISPLAY : None !important }</style><div id=a><p>no</div><p class=b>no<p>yes", "yes"),
        ("<style>p { display: none } .on { display: block }</style><p>no<p class=on>yes", "yes"),
        ("<style>@media print { p { display: none } } @media screen { b { display: none } }</style><p>yes<b>no", "yes"),
        ("<style>:root { --old: line-through } i { text-decoration: var(--old) }</style><i>8<b>0</b>0</i>850", "850"),
        ("<div style='visibility: hidden'>no<b style='visibility: visible'>yes</b>no</div>", "yes"),
        ("<div style='font-size: 0'>no<b style='font-size: 12px'>yes</b></div>", "yes"),
        ("<body style='display: none'>yes<dialog>no</dialog><datalist><option>no</datalist>", "yes"),
        ("<table><tr><td>Rent<td style='text-decoration: line-through'>800<td>850</table>", "Rent | | 850"),
        ("<style>.up { vertical-align: super }</style>10<span class=up>3</span>", "10³"),
        ("<style>b { display: block }</style><b>3</b><b>50</b>", "3\n50"),
        ("<div style='display: flex'><b>3</b><b>50</b></div><b style='margin-right: 1em'>4</b>60", "3 50\n4 60"),
        ("<div style='white-space: pre-wrap'>3\n50</div>", "3\n50"),
        ("50 <font face=Symbol>m</font>g <span style='font-family: \"Wingdings\", serif'>þ</span>", "50 μg ☑"),
        ("<ruby>川<rp>(<rt>かわ<rp>)</ruby>です", "川です"),
        ("<math><msup><mn>10</mn><mn>3</mn></msup><mo>+</mo><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "10³+(1/2)"),
        ("<math><msqrt><msub><mi>x</mi><mn>1</mn></msub></msqrt><annotation>no</annotation></math>", "√(x₁)"),
    ],
    ids=lambda text: text[:30],
)
def test_html_follows_its_styles(html, text):
    assert read_document(html.encode(), "page.html") == Document(text)


def test_a_linked_style_sheet_is_not_opened(tmp_path):
    (sheet := tmp_path / "sheet.css").write_text("p { display: none }")
    assert read_document(f'<link rel=stylesheet href="{sheet.as_uri()}"><p>yes'.encode(), "page.html").text == "yes"


def test_pictures_and_frames_that_show_are_named():
    html = '<p>One<img src="data:' + "A" * 11_000_000 + '"><img hidden><img width=1><iframe>no</iframe><p>Two'
    html += "<button><svg></svg></button>"
    warning = "The text of page.html leaves out: 1 picture, 1 embedded object."
    assert read_document(html.encode(), "page.html") == Document("One\n\nTwo", [warning])
