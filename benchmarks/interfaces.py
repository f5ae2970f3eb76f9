"""Seconds for each feature through each interface that offers it, on a small and a large text.

PYTHONPATH=tests python benchmarks/interfaces.py stories.json [FEATURE …]. Python and the servers have their model
loaded already. A command loads it, so the first row shows how much of a command's time is its start.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driver import Visitor, chromium, new_context, serve
from openai import OpenAI

import kvdemo
from kvdemo.models.model import Model

STORY, CHARACTERS = "the-bird-lover", {"small": 900, "large": 9000}
QUESTION, FOLLOW_UP, TOKENS = "Who lived in the wood?", "What was his disguise?", 16
COLUMNS = ("Python", "Command", "Page", "Route")

Ways = Iterator[tuple[str, Callable[[], object]]]  # what comes before a `yield` is not timed


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "kvdemo", *map(str, arguments)], check=True, capture_output=True)


@dataclass
class Bench:
    model: Model
    visitor: Visitor
    text: str

    def request(self, *strategies: str) -> dict[str, Any]:
        """It is also in request.json and on the page. Its text starts anew, so that no prefill is used again."""
        context, lanes = f"{time.time_ns() % 1000}. {self.text}", [{"strategy": name} for name in strategies]
        request = {"context": context, "question": QUESTION, "expected": "manito", "lanes": lanes}
        request |= {"max_new_tokens": TOKENS, "ignore_eos": True}
        Path("request.json").write_text(json.dumps(request))
        self.visitor.load(request)
        return request

    def stop_the_sliders_runs(self) -> None:
        self.visitor["#stop"].evaluate("button => button.click()")


def compare(bench: Bench) -> Ways:
    request = bench.request("full", "streaming_llm", "snapkv", "prefixkv")
    yield "Python", lambda: kvdemo.run(request, bench.model)
    yield "Command", lambda: command("run", "request.json")
    yield "Page", bench.visitor.generate
    bench.stop_the_sliders_runs()


def export(bench: Bench) -> Ways:
    """Of the run that `compare` has left on the page."""
    report = kvdemo.Report.from_dict(bench.visitor.report())
    yield "Python", lambda: kvdemo.export_html(report, "run.html")
    yield "Page", lambda: bench.visitor.download("save-html")


def sweep(bench: Bench) -> Ways:
    request = bench.request("snapkv")
    yield "Python", lambda: kvdemo.sweep(request, bench.model)
    yield "Command", lambda: command("sweep", "request.json")
    yield "Page", lambda: bench.visitor.study("sweep")


def compress(bench: Bench) -> Ways:
    yield "Python", lambda: kvdemo.compress(bench.model, bench.text, "snapkv").save("cache.safetensors")
    yield "Command", lambda: command("compress", "--context", bench.text, "--strategy", "snapkv", "--out", "other.st")


def ask(bench: Bench) -> Ways:
    """A question to the cache that `compress` has saved, or on the page to the same lane."""
    cache = kvdemo.load_cache("cache.safetensors", bench.model)
    yield "Python", lambda: cache.ask(FOLLOW_UP, max_new_tokens=TOKENS)
    yield "Command", lambda: command("chat", "cache.safetensors", "--question", FOLLOW_UP, "--max-new-tokens", TOKENS)
    bench.request("snapkv")
    bench.visitor.generate()
    bench.stop_the_sliders_runs()
    yield "Page", lambda: bench.visitor.ask(FOLLOW_UP, "old")
    words = [sys.executable, "-m", "kvdemo", "chat", "cache.safetensors", "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        url = next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving"))
        create = OpenAI(base_url=url, api_key="none").chat.completions.create
        create(model="any", messages=[{"role": "user", "content": "Hello"}], max_tokens=2)
        yield "Route", lambda: create(model="any", messages=[{"role": "user", "content": FOLLOW_UP}], max_tokens=TOKENS)


def evaluate(bench: Bench) -> Ways:
    rows = [{"context": bench.text, "question": asked, "answer": "manito"} for asked in (QUESTION, FOLLOW_UP)]
    Path("rows.json").write_text(json.dumps(rows))
    flags = ["--strategy", "snapkv", "--ratios", 0.5, "--max-new-tokens", TOKENS, "--out", "by-command"]
    settings: dict[str, Any] = {"ratios": [0.5], "max_new_tokens": TOKENS, "out": "from-python"}
    yield "Python", lambda: kvdemo.evaluate(bench.model, rows, ["snapkv"], **settings)
    yield "Command", lambda: command("eval", "--data", "rows.json", *flags)


def read(bench: Bench) -> Ways:
    """A document in HTML."""
    Path("story.html").write_text("".join(f"<p>{sentence}.</p>" for sentence in bench.text.split(". ")))

    def upload() -> None:
        bench.visitor.upload("upload-context", Path("story.html").read_bytes(), "story.html")
        bench.visitor.wait_for("#context textarea", "element.value")

    yield "Python", lambda: kvdemo.Request(context=Path("story.html"))
    bench.visitor["#context textarea"].fill("")
    yield "Page", upload


def start(bench: Bench) -> Ways:
    yield "Command", lambda: command("run", "--context", "A", "--expected", "A", "--max-new-tokens", 1)


FEATURES = {one.__name__: one for one in (start, compare, export, sweep, compress, ask, evaluate, read)}


def seconds(work: Callable[[], object]) -> float:
    time.sleep(1)  # for the browser to finish drawing
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main(stories: str, *features: str) -> None:
    [story] = (one for one in json.loads(Path(stories).read_text("utf-8"))["data"] if one["title"] == STORY)
    text = " ".join(paragraph["context"] for paragraph in story["paragraphs"])
    model = kvdemo.load_model(kvdemo.Request.model)
    with serve([model.name]) as app, chromium() as browser:
        visitor = Visitor(new_context(browser).new_page(), app.url)
        warming = Bench(model, visitor, "Warm up.")
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            kvdemo.run(warming.request("full", "snapkv"), model)
        visitor.generate()
        warming.stop_the_sliders_runs()
        for size, characters in CHARACTERS.items():
            print(f"{size}: {len(model.tokenizer.encode(text[:characters])):,} tokens")
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                for name in features or FEATURES:
                    found = {
                        way: seconds(work) for way, work in FEATURES[name](Bench(model, visitor, text[:characters]))
                    }
                    cells = (f"{found[way]:.2f}" if way in found else "" for way in COLUMNS)
                    print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    main(*sys.argv[1:])
