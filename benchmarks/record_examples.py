"""Records the page's examples with the real engine, at every ratio of the slider. `make examples`.

Each is recorded for the CPU's default model and for the Space's, unless it needs a model of its own. Each file is
saved as soon as it is made, so --models and --examples can finish a run that was cut short.
"""

import argparse
import itertools
import time

import kvdemo
from kvdemo.api.recorder import pack
from kvdemo.api.runs import final_report
from kvdemo.engine.decode import Run
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.tracer import Tracer
from kvdemo.models.catalogue import CPU_MODELS, GPU_MODELS, VISION_MODEL
from kvdemo.server.examples import read_examples
from kvdemo.server.recordings import recording_name, save_recording
from kvdemo.server.sessions.sessions import Session
from kvdemo.server.tasks.run_task import RunTask
from kvdemo.server.tasks.slider_runs import BackgroundControls
from kvdemo.viz.saving import report_of

MODELS = (CPU_MODELS[0], VISION_MODEL, GPU_MODELS[0])
POINTED_TO = 3  # heads, which the enlarged lane's overview offers as buttons
MEMORY = 4_000_000_000  # bytes for the slider's runs, and again for every head's attention


def examples_of(name):
    return [example for example in read_examples([name]) if example.own_model or name != VISION_MODEL]


def results(model, task):
    """What a server computes for the task: the run's events, and then the slider's runs."""
    run = Run(model, task.plan, tracer=Tracer(model.spec, task.plan, detail_bytes=MEMORY))
    yield from (events := list(stream_run(run)))
    missing = task.slider_runs.missing(final_report(events), None)
    while missing:
        batch = task.slider_runs.next_batch(model, missing, MEMORY)
        yield from batch.answer(model, run.context, BackgroundControls(lambda: False), MEMORY)
        del missing[: len(batch.ratios)]


def heads_of(log, lanes, context):
    """Choosing a head shows it in every lane, so each lane keeps the heads that any lane's overview points to."""
    overviews, pointed = [log.overview(lane, context) for lane in lanes], set()
    for scores in overviews:
        places = itertools.product(range(len(scores)), range(log.heads))
        pointed.update(sorted(places, key=lambda place: -scores[place[0]][place[1]])[:POINTED_TO])
    rows = {
        f"{layer}.{head}": [pack(log.rows(lane, layer, head, 0)) for lane in lanes] for layer, head in sorted(pointed)
    }
    return {"overviews": overviews, "rows": rows}


def without_times(report):
    """They would be those of whichever machine recorded it."""
    for run in (report, *report["view"]["ladder"]):
        run["timing"] = {name: value for name, value in run["timing"].items() if not name.endswith(("_s", "_ms"))}
    return report


def record(model, request):
    """The report, and the heads by ratio."""
    task, session = RunTask.planned(model, request, {"answered": []}), Session()
    messages = list(task.messages(model, results(model, task), session))
    starts = [one for message in messages for one in message.get("messages", [message]) if one["type"] == "start"]
    context = len(task.plan.prompt.context)
    heads = {
        str(start["ratio"]): heads_of(session.attention[start["id"]], range(len(start["lanes"])), context)
        for start in starts
    }
    return without_times(report_of({"questions": [{"messages": messages}]})), heads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--examples", nargs="+", default=[""], help="how their files' names start, such as 1")
    arguments = parser.parse_args()
    for name in arguments.models:
        model = kvdemo.load_model(name)
        for example in examples_of(name):
            if example.name.startswith(tuple(arguments.examples)):
                began = time.monotonic()
                save_recording(recording_name(example.name, name), *record(model, example.request))
                print(f"{example.title}, {name}: {time.monotonic() - began:.0f} s", flush=True)
        del model


if __name__ == "__main__":
    main()
