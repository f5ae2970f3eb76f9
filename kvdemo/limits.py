"""Input limits. Each is checked before the work that it guards, and nothing is cut to fit."""

import os

from kvdemo.errors import RequestError

MAX_RATIO = 0.99
MAX_LANES = 16
MAX_CHARACTERS = 1_000_000
MAX_TOKENS = 32_768
MAX_ENDLESS_TOKENS = 131_072  # for a cache that may pass its model's limit
MAX_MESSAGES = 10_000
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_NEW_TOKENS = 4_096
MAX_FILE_BYTES = 64_000_000
MAX_DATA_BYTES = 1_000_000_000  # a data set for eval
MAX_REPORT_BYTES = 2_000_000_000  # a report lists every kept position, and any that kvdemo wrote must open
MAX_ATTENTION_BYTES = 4_000_000_000  # that a run keeps when it is asked to
MAX_PIXELS = 120_000_000
MAX_JSON_DEPTH = 32
MAX_READER_SECONDS = 20  # to read a document, a picture or a Parquet file
MAX_READER_BYTES = 1_000_000_000


def megabytes(variable: str, default: int) -> int:
    """A memory budget from the environment, in bytes."""
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise RequestError(f"{variable} must be a whole number of megabytes, not {text!r}.")
    return int(text) * 10**6
