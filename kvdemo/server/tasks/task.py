"""The kinds of work that a visitor can start, and the memory that each needs."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from kvdemo.engine.context import Context
from kvdemo.engine.controls import Controls
from kvdemo.engine.footprint import run_room
from kvdemo.engine.prompt import Job
from kvdemo.engine.run import Run
from kvdemo.engine.watch import Watcher
from kvdemo.events import Event
from kvdemo.models.model import Model
from kvdemo.server.tasks.ladder import Ladder, Rung
from kvdemo.studies import alone, sweep, thinking

Kind = Literal["run", "sweep", "alone", "think"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Result = Event | Rung | sweep.Sweep | alone.Alone | thinking.Thought
Results = Generator[Result, None, None]


@dataclass(frozen=True)
class Task:
    """Checked against its model. It pickles."""

    kind: Kind
    job: Job
    drawn: bool = False  # a page draws it, and so needs its masks and attention
    ladder: Ladder | None = None
    study: thinking.Study | None = None
    example: bool = False  # the server's own, and no visitor's

    def open_run(self, model: Model, controls: Controls, context: Context | None = None) -> Run:
        return Run(model, self.job, controls, Watcher(model.geometry, self.job) if self.drawn else None, context)

    def run_study(self, model: Model, controls: Controls) -> Iterator[Result]:
        """Any kind but a run."""
        if self.study:
            return thinking.think(model, self.study, controls)
        return (sweep.sweep if self.kind == "sweep" else alone.time_alone)(model, self.job, controls)

    def room(self, model: Model) -> int:
        """Bytes of keys and values with nothing pruned, and the working copies of strategies that reread."""
        cache = model.geometry.cache_bytes(self.job.end, model.decoder.dtype)
        rereading = len({strategy for lane in self.job.request.lanes if (strategy := lane.build()).passes()})
        lanes = cache * (sweep.LANES_AT_ONCE + 1) if self.kind == "sweep" else run_room(model, self.job)
        return lanes + 4 * rereading * cache
