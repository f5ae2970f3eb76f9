"""Questions about a text, which the model writes from one passage at a time. No strategy's probes resemble them."""

import re
from statistics import fmean

from kvdemo.api.cache import Cache
from kvdemo.api.questions import answers
from kvdemo.engine.context import Context
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import Decoding, Plan, resolve
from kvdemo.engine.scheduler import Scheduler, stream_together
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt, encode_query, frame
from kvdemo.schema.events import Finished
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Query, Request

COUNT, CHARACTERS, TOKENS = 12, 300, 24
FEW, ANSWER_TOKENS = 4, 16  # to check one cache
LEADS = ("What", "Who", "Where", "What did", "Why", "How")
TASK = "Write one short question that the text above answers."


def make_up(model: Model, text: str, count: int = COUNT) -> list[str]:
    """From passages that are spread evenly over the text. There are none if the model writes none."""
    runs = {}
    for number in range(count):
        start, lead = number * max(0, len(text) - CHARACTERS) // (count - 1), LEADS[number % len(LEADS)]
        request = Request(
            context=text[start : start + CHARACTERS],
            question=TASK,
            answer_prefix=f"Question: {lead}",
            lanes=[Lane("full")],
            max_new_tokens=TOKENS,
            drift=False,
        )
        runs[Run(model, resolve(model, request))] = lead
    events = stream_together(Scheduler(model, count), runs)
    written = {run: event.report.lanes[0].text for run, event in events if isinstance(event, Finished)}
    ends = ((lead, re.split(r"[?\n]", written[run])[0].rstrip()) for run, lead in runs.items())
    return list(dict.fromkeys(f"{lead}{end}?" for lead, end in ends if end))


def drift_on_made_up_questions(cache: Cache, text: str, full: Context) -> tuple[float, int] | None:
    """The mean drift of short answers from the `full` cache's, and the number of questions that they answer."""
    model, info, ids, runs = cache.model, cache.info, cache.context_ids, []
    full.checkpoints[info.lane.key] = cache.checkpoint.unpacked()
    for question in make_up(model, text, FEW) if text.strip() and model.tokenizer.reads_text else ():
        query = Query(question=question, max_new_tokens=ANSWER_TOKENS, seed=info.seed)
        following = encode_query(model, frame(model, info.system, info.picture), info.tail, query)
        if len(ids) + len(following) + ANSWER_TOKENS <= model.max_positions:
            prompt = Prompt(ids, following, 0, [], protected=full.protected)
            runs.append(Run(model, Plan(prompt, [info.lane], Decoding.of(query), drift=True), start=full))
    drifts = [end.answer.drift or 0.0 for _, end in answers(runs)] if runs else []
    return (fmean(drifts), len(drifts)) if drifts else None
