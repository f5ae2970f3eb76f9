"""How long anyone waits during the heaviest work: attention matching's prefill, replay and refit."""

import time
from dataclasses import dataclass, field

from kvdemo.bench.targets import Bench, target
from kvdemo.engine.controls import Controls
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import SERVER_PATIENCE, Scheduler
from kvdemo.schema.events import Finished, Progress
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

SHORT_CONTEXT, SHORT_STEPS = 64, 8


class _TimedControls(Controls):
    """A Stop waits until the run next looks for one, so the longest time between looks is the longest wait."""

    def __init__(self) -> None:
        super().__init__()
        self.longest, self._looked = 0.0, time.perf_counter()

    @property
    def stopped(self) -> bool:
        now = time.perf_counter()
        self.longest, self._looked = max(self.longest, now - self._looked), now
        return False


@dataclass
class _Waits:
    stop: float = 0.0
    refit: float = 0.0
    short_runs: list[float] = field(default_factory=list)  # one arrives in each stage


def measure(bench: Bench) -> list[Row]:
    long, middle = bench.contexts[-1], bench.middle
    waits = _long_run(bench, long)
    rows = target(f"Longest wait for Stop in prefill, replay and refit, {long:,} tokens, s", [waits.stop], "≤", 1)
    rows += target("Another visitor's short run in each of those stages, s", waits.short_runs, "≤", 2, each=True)
    if middle < long and (shorter := _long_run(bench, middle).refit):
        name = f"Refit's time, {long:,} tokens / {middle:,}; the target is attention's growth"
        rows += target(name, [waits.refit / shorter], "≤", round((long / middle) ** 2, 1))
    return rows


def _long_run(bench: Bench, context: int) -> _Waits:
    model, controls, waits = bench.model, _TimedControls(), _Waits()
    heavy = Request(context_ids=bench.ids(context), lanes=[Lane("attention_matching")], max_new_tokens=2)
    light = Request(context_ids=bench.ids(SHORT_CONTEXT), max_new_tokens=SHORT_STEPS, ignore_eos=True)
    scheduler, long = Scheduler(model, slots=2, patience=SERVER_PATIENCE), Run(model, resolve(model, heavy), controls)
    scheduler.add(long)
    began: dict[str, float] = {}  # each stage
    arrived: dict[Run, float] = {}
    while scheduler:
        for run, event in scheduler.step():
            now = time.perf_counter()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Finished) and run is not long:
                waits.short_runs.append(now - arrived[run])
            elif isinstance(event, Progress) and run is long:
                if event.stage not in began:
                    bench.note(f"{context:,} tokens: {event.stage}")
                    began[event.stage], short = now, Run(model, resolve(model, light))
                    arrived[short] = now
                    scheduler.add(short)
                if event.stage.endswith("refitting"):
                    waits.refit = now - began[event.stage] - sum(waits.short_runs[len(began) - 1 :])
    waits.stop = controls.longest
    return waits
