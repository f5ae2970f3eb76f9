"""The columns that hold a data set's answers, and a warning about any other that may hold them."""

import logging
import re

from kvdemo.errors import brief
from kvdemo.io.table import Cells

_SINGULAR = (
    "answer correct_answer right_answer true_answer expected_answer gold_answer golden_answer reference_answer "
    "accepted_answer ground_truth_answer ground_truth expected_output expected_response expected_result solution target"
).split()
ANSWER_COLUMNS = [*(name + plural for name in _SINGULAR for plural in ("", "s")), "expected", "gold"]  # best first

_LIKE_ANSWERS = re.compile(r"answer|expected|gold|truth|solution|correct")
# These have a meaning of their own, to kvdemo or in a published data set.
_NOT_ANSWERS = re.compile(
    r"|context|question|input|title|task|dataset|max_new_tokens|_?id|index|answer_(prefix|start)|plausible_answers"
)
_MOST_NAMED = 8


def warn_of_unused_answers(rows: list[Cells], has_answers: bool, name: str) -> None:
    """With no answers, any unknown column may hold them. With some, only one whose name says so is suspect."""
    unused: dict[str, None] = {}
    for cells in rows:
        given = [header for header, value in cells if value is not None and value == value]
        used = next((header for header in ANSWER_COLUMNS if header in given), None)
        for header, value in cells:
            if header in given and value != "" and header != used and not _NOT_ANSWERS.fullmatch(header):
                unused[header] = None
    if has_answers:
        unused = {header: None for header in unused if header in ANSWER_COLUMNS or _LIKE_ANSWERS.search(header)}
    if unused:
        listed = ", ".join(map(brief, list(unused)[:_MOST_NAMED])) + ", …" * (len(unused) > _MOST_NAMED)
        state = "takes its answers from another column" if has_answers else "has no column of answers"
        advice = "If the answers are there, make that the only column named 'answer'."
        logging.getLogger(__name__).warning("%s %s, and nothing is scored against %s. %s", name, state, listed, advice)
