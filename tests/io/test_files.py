"""The readers: files as people save them, and seeded garbage."""

import contextlib
import io
import json
import os

import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kvdemo import Lane, Report, Request, RequestError, limits
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io.budgets import parse_samples, read_budgets
from kvdemo.io.document import read_document
from kvdemo.io.image import parse_picture
from kvdemo.io.table import parse_table
from kvdemo.schema.registry import available

SAVES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}
TABLE = 'context,question,answer\n"Café, then\n“tea”",Which?,tea\nTwo €,How many?,2\n'
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
REQUESTS = st.builds(
    Request,
    context=st.text(min_size=1),
    question=st.text(),
    seed=st.integers(0, 2**63 - 1),
    temperature=st.floats(0, 2),
    lanes=st.lists(st.builds(Lane, st.sampled_from(sorted(available())), st.floats(0, 0.99)), min_size=1, max_size=4),
)


@pytest.fixture
def write(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "file"

    return save


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (Request.load, '{\n"context": "Café “au” lait €"\n}\n'),
        (read_budgets, "[0.25, 0.5]\n[0.75, 0.5]\n"),
        (read_cases, TABLE),
        (lambda path: read_document(path.read_bytes(), "notes").text, "# Café\n\n“Two” – €\n"),
    ],
    ids=["request", "budgets", "table", "document"],
)
def test_every_way_of_saving_reads_alike(read, text, save, write):
    if read == Request.load and save == "windows":  # JSON is Unicode, so its encoding is never guessed
        with pytest.raises(RequestError, match=r"not valid utf-8 text at byte 18\. Save it as UTF-8"):
            read(write(SAVES[save](text)))
        return
    assert read(write(SAVES[save](text))) == read(write(text))


@pytest.mark.parametrize(
    "text",
    [
        'context;question;answer\n"Café, then\n“tea”";Which?;tea\nTwo €;How many?;2\n',
        '"context"\t"question"\t"answer"\n"Café, then\n“tea”"\tWhich?\ttea\nTwo €\tHow many?\t2\n',
        'context | question | answer\n"Café, then\n“tea”"|Which?|tea\nTwo €|How many?|2\n',
        'Cases, May\ncontext;question;answer;who, and why\n"Café, then\n“tea”";Which?;tea\nTwo €;How many?;2\n',
        'context,"my\nnotes",question,answer\n"Café, then\n“tea”",,Which?,tea\nTwo €,,How many?,2\n',
        '{\n "context": "Café, then\\n“tea”",\n "question": "Which?",\n "answer": "tea"\n}\n'
        '{\n "context": "Two €",\n "question": "How many?",\n "answer": 2\n}\n',
        'My cases\n\n Answer ,QUESTION,Context,notes\ntea,Which?,"Café, then\n“tea”",\n,,,\n\n2,How many?,Two €,x',
        '{"Context": "Café, then\\n“tea”", "question": "Which?", "answer": "tea"}\n\n'
        '{"context": "Two €", "question": "How many?", "answer": 2}',
    ],
)
def test_untidy_tables_read_alike(text, write):
    assert read_cases(write(text)) == read_cases(write(TABLE))


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_cases, "context,answer\na,b\n", "header row with the columns: context, question"),
        (read_cases, "context,question,answer,answer\na,b,c,d\n", "two columns named 'answer'"),
        (read_cases, "context,question,answer\na,b,c,d\n", "Line 2 .* 4 cells under 3"),
        (read_cases, "context,question,answer\na,,c\n", "Line 2 .* no question.* perplexity"),
        (read_cases, '# My cases\n{"context": "a"}\n{"context": "b"}', "a comment at line 1, column 1"),
        (read_cases, '{"context": "a"}\n// next\n{"context": "b"}', "a comment at line 2, column 1"),
        (read_cases, '{"context": "a"}\n{"context": b}\n{"context": "c"}', "not valid JSON.* line 2, column 13"),
        (read_cases, 'My cases\n{"context": "a"}\n', "not valid JSON.* line 1, column 1, near 'My cases"),
        (read_budgets, "# profiled today\n[0.5]\n[0.5]", "a comment at line 1, column 1"),
        (Request.load, '{\n  /* short */ "context": "a"}', "a comment at line 2, column 3"),
        (read_cases, TABLE + "Three\0,How many?,3\n", "NUL character in line 5"),
        (read_budgets, "[0.5, 50]", "layer 1 the ratio 50"),
        (read_budgets, "[0.5]\n[0.5, 0.5]", "mixes budgets for 1 and 2 layers"),
        (Request.load, '{"context": "a",\n}', "line 2, column 1"),
        (Request.load, '{"context": "a", "context": "b"}', "'context' twice"),
        (Request.load, '{"context": "a", "top_p": NaN}', "top_p must be a number, not nan"),
        (Request.load, "[" * 100_000, "nested more than 32"),
        (Request.load, '{"contxt": "a"}', "'contxt'. Did you mean 'context'"),
        (Request.load, '{"context": "a", "format": 3}', "up to 2, not 3"),
        (Request.load, '{"context": "\\ud83d"}', "half of a Unicode character"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(read, content, message, write):
    with pytest.raises(RequestError, match=message):
        read(write(content))


def test_a_profiling_log_may_be_lines_or_one_array(write):
    for text in ("[0.25, 0.5]\n[0.75, 0.5]\n", "[\n [0.25, 0.5],\n [0.75, 0.5]\n]"):
        assert read_budgets(write(text)) == [0.5, 0.5]


def test_a_table_of_one_column_keeps_its_commas():
    rows = parse_table('prompt\nOne, two; three\n"Four,\nfive"\n', "prompts", {"context": ["prompt"]})
    assert rows == [{"context": "One, two; three"}, {"context": "Four,\nfive"}]


def test_names_and_ratios_are_read_leniently_but_never_guessed():
    assert Lane("Streaming-LLM", "50%") == Lane("streaming_llm", 0.5)
    for arguments, message in [
        (("snapkv", 50), "write 0.5 or 50%"),
        (("snapkv", 1.0), "from 0 to 0.99"),
        (("snapvk",), "'snapvk'. Did you mean 'snapkv'"),
        (("snapkv", 0.5, None, {"windw": 4}), "'windw'. Did you mean 'window'"),
        (("snapkv", 0.5, 8), "not both"),
    ]:
        with pytest.raises(RequestError, match=message):
            Lane(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ('```json\n{"context": "x"}\n```', "line 1, column 1, near '```json"),
        ('{"context": "x",}', '"x",}'),
        ('{"format": "1", "context": "x"}', "format must be a whole number"),
    ],
)
def test_a_damaged_request_shows_the_cause(text, message, tmp_path):
    (tmp_path / "request.json").write_text(text)
    with pytest.raises(RequestError, match=message):
        Request.load(tmp_path / "request.json")


@pytest.mark.parametrize(
    ("mode", "format", "scale"),
    [
        ("RGB", "JPEG", 40),
        ("CMYK", "JPEG", 1),
        ("L", "JPEG", 1),
        ("RGBA", "PNG", 1),
        ("P", "PNG", 1),
        ("RGBA", "WEBP", 1),
    ],
)
def test_phone_photos_come_out_upright(mode, format, scale):
    upright, exif, buffer = Image.new("RGB", (60 * scale, 100 * scale), "white"), Image.Exif(), io.BytesIO()
    upright.paste("black", (0, 0, 60 * scale, 30 * scale))
    exif[0x0112] = 6
    upright.rotate(90, expand=True).convert(mode).save(buffer, format, exif=exif)
    picture = parse_picture(buffer.getvalue(), "photo")
    assert picture.mode == "RGB" and picture.width < picture.height <= 2048
    assert max(picture.getpixel((5, 5))) < 30 and min(picture.getpixel((5, picture.height - 5))) > 225


def test_transparency_is_white_and_a_pixel_bomb_is_refused():
    clear, bomb = io.BytesIO(), io.BytesIO()
    Image.new("RGBA", (4, 4)).save(clear, "PNG")
    assert parse_picture(clear.getvalue(), "logo").getpixel((0, 0)) == (255, 255, 255)
    Image.new("1", (12_000, 12_000)).save(bomb, "PNG")
    with pytest.raises(RequestError, match="120 million pixels"):
        parse_picture(bomb.getvalue(), "map")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7\n", "is a PDF, not a picture"),
        (b"\0\0\0\x10ftypheic\0\0\0\0", "is a HEIC picture, which cannot be read"),
        (b"\x89PNG\r\n\x1a\n", "is damaged"),
    ],
)
def test_a_file_that_is_no_readable_picture_is_refused_by_what_it_is(content, cause):
    with pytest.raises(RequestError, match=cause):
        parse_picture(content, "photo")


def test_a_file_past_its_limit_is_refused_unread(write):
    for read, limit in ((read_budgets, limits.MAX_FILE_BYTES), (Report.load, limits.MAX_REPORT_BYTES)):
        os.truncate(path := write("["), limit + 1)
        with pytest.raises(RequestError, match="larger than the limit"):
            read(path)
    with pytest.raises(RequestError, match="limit is 1,000,000"):
        Request(context="a" * (limits.MAX_CHARACTERS + 1))


@given(REQUESTS)
def test_a_request_survives_json(request):
    assert Request.from_dict(json.loads(json.dumps(request.to_dict()))) == request


@given(st.data(), JSON)
def test_any_damage_to_a_report_or_its_request_is_read_or_refused_in_words(data, garbage):
    report = node = json.loads((DATA / "report-format-1.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = garbage
    for reader in (Report, Request):
        try:
            saved = json.dumps(reader.from_dict(report).to_dict())
        except RequestError:
            continue
        # What was accepted must open again, with every value as it was.
        assert json.dumps(reader.from_dict(json.loads(saved)).to_dict()) == saved


@given(JSON.map(json.dumps) | st.text() | st.lists(st.floats(0, 1), min_size=1).map(json.dumps))
def test_a_budget_file_gives_ratios_or_is_refused_in_words(text):
    with contextlib.suppress(RequestError):
        samples = parse_samples(text, "budgets")
        assert samples and all(sample and 0 <= min(sample) <= max(sample) <= 1 for sample in samples)
