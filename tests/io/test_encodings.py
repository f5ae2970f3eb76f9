"""Bytes to text: encodings old and new, long files, and the warning where the encoding is a guess."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvdemo import RequestError
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io.document import Document, read_document
from kvdemo.io.text import decode, logged

RUSSIAN = "Запасной ключ лежит под третьим цветочным горшком."
POLISH = "Zapasowy klucz leży pod trzecią doniczką, tuż obok drzwi."
JAPANESE = "予備の鍵は三番目の植木鉢の下にあります。"
FRENCH = "La clé de secours est cachée sous le troisième pot, à côté de l’entrée."
FILLER = "The night porter swept the long corridor before breakfast.\n"
SAMPLES = [
    ("cp1251", "Запасной ключ"),
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("cp1250", "leży"),
    ("cp1250", POLISH),
    ("cp1252", FRENCH),
    ("cp1252", FILLER + "Add ½ cup."),  # "œ cup" in ISO-8859-15
    ("cp1253", "Το εφεδρικό κλειδί είναι κάτω από την τρίτη γλάστρα."),
    ("cp1254", "Yedek anahtar üçüncü saksının altında, kapının yanında duruyor."),
    ("cp1255", "המפתח הרזרבי נמצא מתחת לעציץ השלישי."),
    ("cp1256", "المفتاح الاحتياطي تحت أصيص الزهور الثالث."),
    ("shift_jis", JAPANESE + " C:\\keys ~1"),
    ("cp932", JAPANESE + "①"),  # a sign that only the superset has
    ("euc_jp", JAPANESE),
    ("gbk", "备用钥匙在第三个花盆下面，请不要告诉别人。"),
    ("big5", "備用鑰匙在第三個花盆下面，請不要告訴別人。"),
    ("euc_kr", "여분의 열쇠는 세 번째 화분 아래에 있습니다."),
    *((encoding, RUSSIAN) for encoding in "utf-8-sig utf-16 utf-32 utf-32-le utf-32-be".split()),
    *((encoding, FRENCH) for encoding in ("utf-16-le", "utf-16-be")),  # with no byte order mark
    ("utf-16", f"{JAPANESE} 🔑"),
    *(("cp1252", text) for text in ("Costs £5", "Where is the café?", "It’s “fine” – really…", "Store at 20 °C")),
]


@pytest.mark.parametrize(("encoding", "text"), SAMPLES, ids=[encoding for encoding, _ in SAMPLES])
def test_a_document_arrives_whole(encoding, text):
    assert read_document(text.encode(encoding), "notes.txt").text == text


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", RUSSIAN), ("cp932", JAPANESE), ("cp1252", FRENCH)])
def test_tables_arrive_whole(encoding, text, tmp_path):
    (tmp_path / "cases.csv").write_bytes(f'context,question,answer\n"{text}",Where?,3\n'.encode(encoding))
    assert read_cases(tmp_path / "cases.csv")[0].context == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(encoding):
    text = FILLER * 10_000 + FRENCH
    assert decode(text.encode(encoding), "notes").text == text


@pytest.mark.parametrize("shift", range(3))
def test_utf_8_is_whole_wherever_a_sample_would_cut_it(shift):
    text = "a" * shift + JAPANESE * 20_000
    assert read_document(text.encode(), "notes") == Document(text)


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mERROR\x1b[0m disk full",
        "page one\x0cpage two",
        "1 +AGE- 2 ~{<:Ky~}",  # also valid UTF-7 and HZ
        "MZ is a car maker. BM is not.",
        '<meta charset="shift_jis"> C:\\keys ~1',
        "# coding: cp1251\nprint('é')",
    ],
)
def test_utf_8_that_looks_like_something_else_stays_as_typed(text):
    assert read_document(text.encode(), "notes.txt") == Document(text)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")))
def test_any_utf_8_stays_as_typed(text):
    assert decode(text.encode(), "notes").text == text


def test_a_guess_is_named(caplog):
    data = "Запасной ключ".encode("cp1251")
    warning = "a.txt is not valid UTF-8, and was read as Windows-1251. If letters look wrong, save it as UTF-8."
    assert read_document(data, "a.txt").warnings == [warning]
    logged(decode(data, "a.txt"))
    assert caplog.messages == [warning]


@pytest.mark.parametrize(("encoding", "text"), [("cp866", RUSSIAN), ("iso8859-2", POLISH), ("mac-roman", FRENCH)])
def test_an_older_encoding_is_not_misread_in_silence(encoding, text):
    (warning,) = decode(text.encode(encoding), "a.txt").warnings
    assert "If letters look wrong, save it as UTF-8" in warning


def test_text_whose_encoding_cannot_be_told_is_refused():
    with pytest.raises(RequestError, match=r"unknown encoding\. Save it as UTF-8"):
        decode(RUSSIAN.encode("utf-16-le"), "a.txt")


def test_utf_8_with_a_stray_byte_is_not_misread_in_silence():
    (warning,) = read_document(RUSSIAN.encode() * 20 + b"\xe9 and more", "a.txt").warnings
    assert "is not valid UTF-8" in warning


def test_utf_8_that_ends_within_a_character_is_refused():
    with pytest.raises(RequestError, match="not valid utf-8 text at byte 57"):
        decode(JAPANESE.encode()[:-1], "notes")
