"""How caches fare as they grow, on stories from FairytaleQA in SQuAD's format.

python benchmarks/growth.py fairytaleqa-31.json [PART …]. The first eight stories were for tuning, and are left out.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kvdemo
from kvdemo.api.turns import Begun
from kvdemo.bench.peak_memory import Peak
from kvdemo.cache.memory import Memory
from kvdemo.engine.model_runner import Forward
from kvdemo.engine.sequences import Sequences
from kvdemo.models.model import Model
from kvdemo.schema.messages import Asked, read_messages
from kvdemo.steps import finish

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TUNING, QUESTIONS, ANSWER = 8, 12, 16
THINGS = "locker garage boat safe bicycle cellar attic office shed gate".split()


class Story(NamedTuple):
    title: str
    text: str
    questions: list[str]
    ids: list[int]


def read_stories(path: Path, model: Model, tuning: bool) -> list[Story]:
    stories = []
    for article in json.loads(path.read_text())["data"]:
        text = "\n\n".join(paragraph["context"] for paragraph in article["paragraphs"])
        questions = [asked["question"] for paragraph in article["paragraphs"] for asked in paragraph["qas"]]
        stories.append(Story(article["title"], text, questions, model.tokenizer.encode(text)))
    return stories[:TUNING] if tuning else stories[TUNING:]


def nearest(stories: list[Story], tokens: int, count: int) -> list[Story]:
    return sorted(stories, key=lambda story: abs(len(story.ids) - tokens))[:count]


@torch.inference_mode()
def along(begun: Begun, answer: list[int]) -> Tensor:
    """The log-probabilities [token, vocabulary] before each token of an answer, in one pass."""
    decoder, ids, start = begun.info.model.decoder, begun.following + answer[:-1], begun.start.unpacked()
    end = len(start.ids) + len(ids)
    sequences = Sequences(decoder, len(start.ids), end, end, Memory(decoder.device))
    sequences.positioning, sequences.checkpoints = start.positioning, [start.fork(sequences.room)]
    if len(ids) > len(answer):
        sequences.commit(finish(sequences.read([ids[: -len(answer)]])))
    feeds = [sequences.feed([ids[-len(answer) :]])]
    return finish(Forward(decoder, feeds, logits=len(answer)).run(feeds))[0].logits.log_softmax(-1)


def drift(truth: Tensor, logprobs: Tensor) -> float:
    return float((truth.exp() * (truth - logprobs)).sum(1).mean())


def documents(model: Model, stories: list[Story]) -> Iterator[str]:
    """Time and peak memory above the weights."""
    ids = [token for story in stories for token in story.ids]
    kvdemo.compress(model, ids[:200], "auto")
    for name, strategy, tokens in (("auto", "auto", 2000), ("auto", "auto", 8000), ("a plain prefill", "full", 8000)):
        request = {"context_ids": ids[:tokens], "lanes": [{"strategy": strategy}], "drift": False, "max_new_tokens": 1}
        peak = Peak(model.decoder.device)
        seconds = kvdemo.run(request, model).timing["first_token_s"]
        yield f"{name}, {tokens:,} tokens: {seconds:.1f} s, {(peak.read() or math.nan) / 1e6:.0f} MB"


def parts(model: Model, stories: list[Story], count: int = 3) -> Iterator[str]:
    """Drift along the full cache's answers, for a story that is added in four parts."""
    for story in nearest(stories, 2000, count):
        ids = kvdemo.compress(model, story.text, "full").context_ids
        first, *rest = (part.tolist() for part in torch.tensor(ids).tensor_split(4))
        grown = kvdemo.compress(model, first, "auto")
        for part in rest:
            grown = grown.extend(part)
        full, q4_0 = (kvdemo.compress(model, ids, name) for name in ("full", "q4_0"))
        questions = random.Random(0).sample(story.questions, QUESTIONS)
        drifts: dict[str, list[float]] = {"q4_0": [], "auto": []}
        for question, answer in zip(questions, full.ask(questions, max_new_tokens=ANSWER), strict=True):
            truth = along(full._begin(question, {}), answer.token_ids)
            for name, cache in (("q4_0", q4_0), ("auto", grown)):
                drifts[name].append(drift(truth, along(cache._begin(question, {}), answer.token_ids)))
        theirs, ours = map(fmean, drifts.values())
        yield f"{story.title}, {len(ids):,} tokens: {ours:.4f} at size {grown.size:.4f}, q4_0 {theirs:.4f}"


def answers(model: Model, stories: list[Story], count: int = 2) -> Iterator[str]:
    """500 tokens of a story and 1,000 new ones, which are the story's own, or each lane's samples."""
    for story, sampled in zip(nearest(stories, 2000, count), (False, True), strict=False):
        request: dict[str, Any] = {
            "context": model.tokenizer.decode(story.ids[:500]),
            "question": "Go on with the story.",
        }
        request |= {"max_new_tokens": 1000, "ignore_eos": True}
        request |= {"temperature": 0.8} if sampled else {"forced_ids": story.ids[500:1500]}
        lanes = kvdemo.run(request | {"lanes": [{"strategy": "q4_0"}, {"strategy": "auto"}]}, model).lanes
        for lane in lanes:
            thirds = ", ".join(f"{float(part.mean()):.4f}" for part in torch.tensor(lane.kl).tensor_split(3))
            how = "sampled" if sampled else "forced"
            yield f"{story.title}, {how}, {lane.strategy}: {lane.held_bytes:,} bytes, drift {thirds}"
    for strategy in ("full", "auto"):
        timing = kvdemo.run(request | {"lanes": [{"strategy": strategy}], "drift": False}, model).timing
        yield f"{strategy}: {timing['total_s'] - timing['first_token_s']:.1f} s for 1,000 tokens"


def conversation(_: Model, stories: list[Story]) -> Iterator[str]:
    """60 turns, whose first ten each tell a code. All lanes are given the full cache's answers."""
    model, [story], draw = kvdemo.load_model(LARGER), nearest(stories, 2000, 1), random.Random(0)
    codes = {thing: str(draw.randint(1000, 9999)) for thing in THINGS}
    questions = [f"Please remember that the code for my {thing} is {code}." for thing, code in codes.items()]
    questions += [story.questions[at % len(story.questions)] for at in range(50)]
    replies: list[list[int]] = []
    truths: list[Tensor] = []
    memory = None
    for strategy in ("full", "q4_0", "auto"):
        chat = kvdemo.compress(model, story.text, strategy).chat(memory if strategy == "auto" else None)
        drifts, most, slowest = [], 0, 0.0
        for turn, question in enumerate(questions):
            known = [state for _, state in chat.history.states]
            with torch.inference_mode():
                checked = chat.turns.check(known, chat.messages + read_messages(question), len(chat.messages), Asked())
                begun = finish(chat.turns.begin(known, checked))
            began = time.perf_counter()
            reply = chat.ask(question, max_new_tokens=ANSWER, forced_ids=replies[turn] if memory else None).token_ids
            slowest, most = max(slowest, time.perf_counter() - began), max(most, chat.held_bytes)
            if not memory:
                replies.append(reply)
                truths.append(along(begun, reply))
            else:
                drifts.append(drift(truths[turn], along(begun, reply)))
        memory, found = memory or chat.held_bytes / 1e7, 0
        for thing, code in codes.items():
            prefix = f"The code for your {thing} is"
            found += code in chat.ask(f"What is the code for my {thing}?", answer_prefix=prefix, max_new_tokens=6).text
            chat.undo()
        figures = f"at most {most / 1e6:.1f} MB, drift {fmean(drifts or [0]):.4f}, slowest turn {slowest:.1f} s"
        yield f"{strategy}: {figures}, {found} of 10 codes"


def endless(model: Model, stories: list[Story]) -> Iterator[str]:
    """StreamingLLM with 512 entries over 20,000 tokens. One passage is scored after each part."""
    ids = [token for story in stories[1:] for token in story.ids][:20_000]
    passage, cache = stories[0].ids[:700], kvdemo.compress(model, ids[:2500], "streaming_llm", budget=512)
    for start in range(2500, len(ids) + 1, 2500):
        read = cache.extend(passage[:600])
        logprobs = read.ask(passage[600:601], forced_ids=passage[601:]).logprobs
        yield f"after {start:,} tokens: perplexity {math.exp(-fmean(logprobs)):.2f}, {read.nbytes / 1e6:.1f} MB"
        cache = cache.extend(ids[start : start + 2500]) if start < len(ids) else cache


PARTS = {part.__name__: part for part in (documents, parts, answers, conversation, endless)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--tuning", action="store_true", help="use the first eight stories")
    arguments = parser.parse_args()
    small = kvdemo.load_model(SMALL)
    for part in arguments.parts:
        for line in PARTS[part](small, read_stories(arguments.stories, small, arguments.tuning)):
            print(f"{part}: {line}", flush=True)
