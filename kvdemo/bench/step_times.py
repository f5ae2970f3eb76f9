"""The time of a decoding step: with quantised caches, in bfloat16, and for the lanes that the page opens with."""

from collections.abc import Iterator
from statistics import median

from kvdemo.bench.baseline import token_times
from kvdemo.bench.targets import Bench, target
from kvdemo.engine.decode import Run
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.models.model import Model
from kvdemo.schema.events import Event, Finished, Step
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.schema.rows import Row

STEPS = 64
# A CPU's goals on the longest context. Elsewhere, no lane is to be slower than the full cache.
FORMATS = {"q8_0": 0.75, "q4_0": 0.75, "kivi": 0.75, "fp8": 1.0, "turboquant": 1.0, "auto": 0.75}
OPENING = [Lane("full"), Lane("q4_0"), Lane("kvzip", 0.9), Lane("auto", 0.9)]


class _Prompt:
    """A context that is read only once, however often it is answered."""

    def __init__(self, bench: Bench, model: Model, tokens: int) -> None:
        self._model = model
        self._run: Run | None = None
        self._request = Request(context_ids=bench.ids(tokens), max_new_tokens=bench.steps or STEPS, ignore_eos=True)

    def steps(self, lanes: list[Lane], drift: bool = False) -> Iterator[Event]:
        """A run that has written its first token."""
        plan = resolve(self._model, self._request.replace(lanes=lanes, drift=drift))
        self._run = Run(self._model, plan, start=self._run.context if self._run else None, keep=lambda lane: drift)
        events = stream_run(self._run)
        next(event for event in events if isinstance(event, Step))
        return events


def _step_seconds(*runs: Iterator[Event]) -> list[float]:
    """The mean, so that work which only some steps do counts too. The runs take turns, step by step."""
    *_, last = zip(*runs, strict=True)
    reports = [event.report for event in last if isinstance(event, Finished)]
    return [report.timing["decode_s"] / (report.request.steps - 1) for report in reports]


def formats(bench: Bench) -> Iterator[Row]:
    for tokens in sorted({bench.middle, bench.contexts[-1]}):
        prompt, names = _Prompt(bench, bench.model, tokens), ("full", *FORMATS)
        rounds = [_step_seconds(*(prompt.steps([Lane(name)]) for name in names)) for _ in range(bench.repeats)]
        bench.note(f"{tokens:,} tokens: a step of the full cache takes {1000 * median(r[0] for r in rounds):.1f} ms")
        for index, name in enumerate(FORMATS, 1):
            ratios = [times[index] / times[0] for times in rounds]
            goal = 1.0 if tokens == bench.middle else bench.goal(FORMATS[name], 1.0)
            yield from target(f"Step of a {name} lane / of the full cache, {tokens:,} tokens", ratios, "≤", goal)


def bfloat16(bench: Bench) -> Iterator[Row]:
    if bench.model.decoder.device.type != "cpu":
        return
    models = [bench.load(dtype) for dtype in ("bfloat16", "float32")]
    for tokens in dict.fromkeys([bench.contexts[0], bench.middle]):
        prompts = [_Prompt(bench, model, tokens) for model in models]
        rounds = [_step_seconds(*(prompt.steps([Lane("full")]) for prompt in prompts)) for _ in range(bench.repeats)]
        ratios = [narrow / wide for narrow, wide in rounds]
        yield from target(f"Step in bfloat16 / in float32, {tokens:,} tokens", ratios, "≤", 1.0)


def opening(bench: Bench) -> Iterator[Row]:
    tokens, ratios = bench.contexts[0], []
    prompt = _Prompt(bench, bench.model, tokens)
    for _ in range(bench.repeats):
        [ours] = _step_seconds(prompt.steps(OPENING, drift=True))
        hf_model = token_times(bench.hf_model, bench.ids(tokens), bench.steps or STEPS, static=False)
        ratios.append(ours * (len(hf_model) - 1) / (hf_model[-1] - hf_model[0]))
    name = f"Step of the page's opening four lanes / transformers' step, {tokens:,} tokens"
    yield from target(name, ratios, "≤", bench.goal(0.5, 0.25))
