"""One cap on a reader's time and memory, whatever a small file unpacks to."""

import io
import os
import time

import pandas as pd
import psutil
import pytest
from PIL import Image

from kvdemo import KVDemoError, RequestError
from kvdemo.eval.datasets.layouts import read_cases
from kvdemo.io import capped
from kvdemo.io.image import parse_picture


def endless(data, name):
    time.sleep(600)


def greedy(data, name):
    held = b"x" * 400_000_000
    endless(held, name)


def crashing(data, name):
    os._exit(3)


@pytest.mark.parametrize(
    ("reader", "limit", "value", "message"),
    [
        (endless, "MAX_READER_SECONDS", 1, "longer than the limit of 1 seconds"),
        (greedy, "MAX_READER_BYTES", 300_000_000, "more than the limit of 300 MB"),
        (crashing, "MAX_READER_SECONDS", 60, "a.pdf is damaged"),
    ],
)
def test_a_reader_past_its_cap_is_refused_and_ended(reader, limit, value, message, monkeypatch):
    monkeypatch.setattr(capped, limit, value)
    before = psutil.Process().children()
    with pytest.raises(RequestError, match=message):
        capped.capped(reader, b"x", "a.pdf")
    assert psutil.Process().children() == before


def test_a_reader_ends_when_nobody_waits():
    answers = iter([False] * 3 + [True])
    with pytest.raises(KVDemoError, match="Nobody waits"):
        capped.capped(endless, b"x", "a.pdf", answers.__next__)


def test_a_small_transparent_picture_of_many_pixels_is_capped(monkeypatch):
    Image.new("1", (10_000, 10_000)).save(file := io.BytesIO(), "PNG", transparency=0)
    monkeypatch.setattr(capped, "MAX_READER_BYTES", 300_000_000)
    with pytest.raises(RequestError, match="limit of 300 MB"):
        parse_picture(file.getvalue(), "logo.png")


def test_rows_that_repeat_a_context_hold_it_once(tmp_path):
    rows = pd.DataFrame({"context": pd.Categorical([" word" * 20_000] * 500), "question": "What?", "answer": "word"})
    rows.to_parquet(tmp_path / "data")
    assert len({id(case.context) for case in read_cases(tmp_path / "data")}) == 1
