"""200 runs with ladders, stops, closed tabs and model switches, against the real server. Run it with `make soak`."""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from caller import Caller
from driver import serve

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
STRATEGIES = ["full", "streaming_llm", "snapkv", "prefixkv", "h2o", "adakv", "kivi"]
ROUND = 20  # runs between two readings
MOST_GROWTH = 0.05  # from the second quarter of the readings to the last


def visit(url, models, seed):
    rng, caller = random.Random(seed), Caller(url)
    request = {
        "model": rng.choice(models),
        "context_ids": rng.choices(range(5, 250), k=rng.randint(50, 400)),
        "lanes": [{"strategy": name} for name in rng.sample(STRATEGIES, 4)],
        "max_new_tokens": 16,
        "ignore_eos": True,
    }
    ending = rng.choice(["finish", "slide", "stop", "close", "close at once"])
    caller.start(request, answered=[]).until(
        lambda: caller.messages if ending == "close at once" else caller.of("step")
    )
    if ending == "slide":
        caller.tell("ratio", ratio=rng.randrange(99) / 100)
    if ending == "stop":
        caller.tell("stop")
    if not ending.startswith("close"):
        # One who stays sees two slider runs, which have to give way to the other visitors.
        caller.until(lambda: caller.of("finished") and len(caller.slider_ratios) >= 2 * (ending == "finish"))
        caller.tell("stop")
        assert caller.finish(), caller.messages[-1]
    caller.close()
    return len(caller.slider_ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    with serve(arguments.models) as app, ThreadPoolExecutor(3) as visitors:
        server, readings = psutil.Process(app.process.pid), []
        for first in range(0, arguments.runs, ROUND):
            extra = sum(visitors.map(lambda seed: visit(app.url, arguments.models, seed), range(first, first + ROUND)))
            time.sleep(3)
            readings.append(server.memory_info().rss / 1e6)
            print(f"{first + ROUND} runs: {readings[-1]:.0f} MB, {server.num_threads()} threads, {extra} slider runs")
            sys.stdout.flush()
        busy, quarter = server.cpu_percent(3), max(1, len(readings) // 4)
        growth = (
            statistics.median(readings[-quarter:]) / statistics.median(readings[quarter:][:quarter] or readings) - 1
        )
        print(f"Growth {growth:+.1%}; {busy:.1f}% of a core in use afterwards; {app.log.count('Traceback')} tracebacks")
        return int(growth > MOST_GROWTH or busy > 10 or "Traceback" in app.log)


if __name__ == "__main__":
    sys.exit(main())
