"""Questions about a text, which the model writes from one passage at a time. No strategy's probes resemble them."""

import re

from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import Scheduler, stream_together
from kvdemo.errors import RequestError
from kvdemo.models.model import Model
from kvdemo.schema.events import Finished
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request

COUNT, CHARACTERS, TOKENS = 12, 300, 24
LEADS = ("What", "Who", "Where", "What did", "Why", "How")
TASK = "Write one short question that the text above answers."


def make_up(model: Model, text: str) -> list[str]:
    """From passages that are spread evenly over the text."""
    runs = {}
    for number in range(COUNT):
        start, lead = number * max(0, len(text) - CHARACTERS) // (COUNT - 1), LEADS[number % len(LEADS)]
        request = Request(
            context=text[start : start + CHARACTERS],
            question=TASK,
            answer_prefix=f"Question: {lead}",
            lanes=[Lane("full")],
            max_new_tokens=TOKENS,
            drift=False,
        )
        runs[Run(model, resolve(model, request))] = lead
    events = stream_together(Scheduler(model, COUNT), runs)
    written = {run: event.report.lanes[0].text for run, event in events if isinstance(event, Finished)}
    ends = ((lead, re.split(r"[?\n]", written[run])[0].rstrip()) for run, lead in runs.items())
    if not (questions := list(dict.fromkeys(f"{lead}{end}?" for lead, end in ends if end))):
        raise RequestError(f"{model.name} wrote no question about this text. Give some of your own.")
    return questions
