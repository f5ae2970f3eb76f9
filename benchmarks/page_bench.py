"""The page's cost: a run against the same run from Python, the slider, and its extra runs. `make page-bench`."""

import contextlib
import json
import random
import statistics
import time
from pathlib import Path

import psutil
from caller import Caller
from driver import Visitor, chromium, new_context, serve

import kvdemo
from kvdemo.server.tasks.slider_runs import RATIOS

ROUNDS, PAIRS = 9, 21  # a single pair of the page and Python varies by a tenth
# From the click until the status says "done" and the maps' last redraw has been painted.
TIMED_RUN = """() => new Promise((done) => {
  const status = document.getElementById("status"), began = performance.now();
  const watcher = new MutationObserver(() => {
    if (status.dataset.state === "busy") return;
    watcher.disconnect();
    setTimeout(() => requestAnimationFrame(() => setTimeout(() => done((performance.now() - began) / 1000))));
  });
  watcher.observe(status, {attributeFilter: ["data-state"]});
  document.getElementById("generate").click();
})"""
# From the slider's event until the next frame has been painted.
TIMED_SLIDE = """(value) => new Promise((done) => {
  const slider = document.querySelector("#ratio input[type=range]"), began = performance.now();
  slider.value = value;
  slider.dispatchEvent(new Event("input", {bubbles: true}));
  requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
})"""


def request(tokens, seed):
    ids = random.Random(seed).choices(range(100, 30_000), k=tokens)
    return {"context_ids": ids, "max_new_tokens": 64, "ignore_eos": True}


@contextlib.contextmanager
def alone():
    """Pause the server and the browser, which are never quite idle."""
    children = psutil.Process().children(recursive=True)
    try:
        for child in children:
            child.suspend()
        yield
    finally:
        for child in children:
            child.resume()


def show(name, values, target=""):
    print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f}) {target}", flush=True)


def page_against_python(visitor, model):
    visitor.stop_listening()  # or Playwright would spend the model's cores on reporting each request to this process
    pairs = []
    for seed in range(PAIRS + 1):  # a new context each time, so that both sides prefill
        visitor.load(request(512, seed))
        time.sleep(1.5)
        page = visitor.page.evaluate(TIMED_RUN)
        assert visitor.finish()[0] == "done"
        visitor["#stop"].click()  # the slider's runs, which have begun
        time.sleep(1.5)
        with alone():
            began = time.perf_counter()
            kvdemo.run(request(512, seed), model)
            pairs.append((page, time.perf_counter() - began))
    del pairs[0]  # warming up
    show("Through the page, s", [page for page, _ in pairs])
    show("From Python, s", [python for _, python in pairs])
    show("Page / Python", [page / python for page, python in pairs], "target ≤ 1.3")


def slider(visitor):
    def slide_to(percents):
        return [visitor.page.evaluate(TIMED_SLIDE, percent) for percent in percents]

    stored = sorted(round(100 * ratio) for ratio in RATIOS)
    between = [percent for percent in range(11, 92, 2) if percent not in stored]
    for tokens, target in ((512, "target < 100"), (2048, "target < 50"), (8000, "")):
        visitor.load({**request(tokens, 0), "max_new_tokens": 64 if tokens < 8000 else 16})
        visitor.generate()
        time.sleep(2)
        show(f"Slider while its runs arrive, at {tokens:,} tokens, ms", slide_to(between), target)
        visitor.wait_for_slider_runs()
        show(f"Slider between stored ratios at {tokens:,} tokens, ms", slide_to(between), target)
        show(f"Slider to a stored ratio at {tokens:,} tokens, ms", slide_to(stored * 3), target)


def slider_runs_cost(url):
    """The time to a run's last answer, with its own slider runs and behind another visitor's, against neither."""

    def seconds(caller, seed, answered):
        began = time.perf_counter()
        caller.start(request(512, seed), answered=answered).until(lambda: caller.of("finished"))
        return time.perf_counter() - began

    rounds = []
    with contextlib.closing(Caller(url)) as one, contextlib.closing(Caller(url)) as other:
        for seed in range(100, 100 + 3 * ROUNDS, 3):
            plain, with_own = seconds(one, seed, None), seconds(one, seed + 1, [])
            time.sleep(1 + random.random())  # a slider run is under way
            rounds.append((with_own / plain, seconds(other, seed + 2, None) / plain))
            one.tell("stop")
            one.finish()
    show("A run with its slider runs / without", [with_slider for with_slider, _ in rounds], "target ≤ 1.1")
    show("A run during another's slider runs / alone", [behind for _, behind in rounds], "target ≤ 1.1")


def whole_slider(url):
    """From a run's last answer to the slider's, against the run itself. The texts differ, so that none is reused."""
    example = json.loads((Path(kvdemo.__file__).parent / "data/examples/1-buried-fact.json").read_text("utf-8"))[
        "request"
    ]
    with contextlib.closing(Caller(url)) as caller:
        for name, lanes, goal in (
            ("first example", example["lanes"], 2.5),
            ("full and auto", [{"strategy": "full"}, {"strategy": "auto"}], 5),
        ):
            ratios = []
            for number in range(ROUNDS):
                began, changes = (
                    time.perf_counter(),
                    {"context": f"{number} {goal} {example['context']}", "lanes": lanes},
                )
                caller.start(example | changes, answered=[]).until(lambda: caller.of("finished"))
                answered = time.perf_counter()
                caller.finish()
                ratios.append((time.perf_counter() - answered) / (answered - began))
                print(f"{name}: {answered - began:.2f} s, then {time.perf_counter() - answered:.2f} s for the slider")
            show(f"The whole slider / its own run, {name}", ratios, f"target ≤ {goal}")


def main():
    model = kvdemo.load_model(kvdemo.Request.model)
    with serve([model.name]) as app, chromium() as browser:
        visitor = Visitor(new_context(browser).new_page(), app.url)
        visitor.wait_for_slider_runs()
        page_against_python(visitor, model)
        slider(visitor)
        visitor.context.close()
        slider_runs_cost(app.url)
        whole_slider(app.url)


if __name__ == "__main__":
    main()
