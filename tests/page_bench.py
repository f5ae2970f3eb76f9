"""The page's cost: a run through it against the same run from Python, and the slider. `make page-bench`."""

import contextlib
import random
import statistics
import time

import psutil
from driver import Visitor, chromium, serve

import kvdemo

ROUNDS = 9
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


def main():
    model = kvdemo.load_model(kvdemo.Request.model)
    with serve([model.name]) as app, chromium() as browser:
        visitor, pairs = Visitor(browser, app.url), []
        for seed in range(ROUNDS + 1):  # a new context each time, so that both sides prefill
            visitor.load(request(512, seed))
            time.sleep(1.5)
            page = visitor.page.evaluate(TIMED_RUN)
            assert visitor.finish()[0] == "done"
            time.sleep(1.5)
            with alone():
                began = time.perf_counter()
                kvdemo.run(request(512, seed), model)
                pairs.append((page, time.perf_counter() - began))
        del pairs[0]  # warming up
        show("Through the page, s", [page for page, _ in pairs])
        show("From Python, s", [python for _, python in pairs])
        show("Page / Python", [page / python for page, python in pairs], "target ≤ 1.3")
        for tokens, target in ((512, "target < 100"), (2048, "target < 50"), (8000, "")):
            visitor.load(request(tokens, 0))
            visitor.generate()
            time.sleep(2)
            times = [visitor.page.evaluate(TIMED_SLIDE, value) for value in range(10, 92, 2)]
            show(f"Slider to repainted masks at {tokens:,} tokens, ms", times, target)


if __name__ == "__main__":
    main()
