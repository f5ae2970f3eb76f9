"""PrefixKV's offline step: search budgets on sample prompts, and average them."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from kvdemo.engine.allocation import Allocation
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.errors import RequestError
from kvdemo.io.budgets import average, parse_samples
from kvdemo.io.files import Source, check_output, write_file
from kvdemo.io.journal import KeyedJournal
from kvdemo.io.table import parse_table
from kvdemo.io.text import read_text
from kvdemo.models.model import Model
from kvdemo.models.provenance import digest, model_digest
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.steps import finish


def read_prompts(path: Source) -> list[dict[str, str]]:
    """Request fields for each row of a table, or for each line of a `.txt` file."""
    text = read_text(path)
    if str(path).lower().endswith(".txt"):
        return [{"context": line.strip()} for line in text.split("\n") if line.strip()]
    columns = {"context": ["context", "prompt", "text"], "question": ["question"], "image": ["image"]}
    rows = parse_table(text, path, columns, optional=["question", "image"])
    return [{name: cell for name, cell in row.items() if cell} for row in rows]


class Profiler:
    def __init__(self, model: Model, prompts: list[dict[str, str]], lane: Lane, folder: Path) -> None:
        if not prompts:
            raise RequestError("There are no prompts to profile.")
        self._model, self._lane, self._plans = model, lane, []
        for number, prompt in enumerate(prompts, 1):
            try:
                self._plans.append(resolve(model, Request.from_dict({**prompt, "max_new_tokens": 1})))
            except RequestError as error:
                raise RequestError(f"Prompt {number}: {error}") from None
            if not self._plans[-1].prompt.context:
                raise RequestError(f"Prompt {number} is a single token, which leaves nothing to prune.")
        self.budget_file = folder / f"prefixkv_{Path(model.name).name}_{lane.ratio}.json"
        self.log = KeyedJournal(self.budget_file.with_suffix(".jsonl"), list[float])
        check_output(self.budget_file)
        if self.log.records and (layers := len(self._samples()[0])) != len(model.spec.layers):
            raise RequestError(f"{self.log.path} is for {layers} layers; this model has {len(model.spec.layers)}.")

    def _samples(self) -> list[list[float]]:
        return parse_samples("\n".join(map(json.dumps, self.log.records)), self.log.path)

    def run(self) -> Iterator[None]:
        """Yield after each prompt. The budget file is the average of the whole log, earlier runs included."""
        logged = self.log.key_counts()  # counts, because a prompt that is listed twice weighs twice
        setting = digest(model_digest(self._model), dataclasses.asdict(self._lane))
        for plan in self._plans:
            prompt = plan.prompt
            key = digest(setting, prompt.context, prompt.question, prompt.picture and prompt.picture.pixels.tobytes())
            if logged[key]:
                logged[key] -= 1
            else:
                self.log.add(key, self._search(plan))
            yield
        write_file(self.budget_file, json.dumps(average(self._samples())).encode())

    def _search(self, plan: Plan) -> list[float]:
        """The share that each layer removes."""
        lane, spec = resolve_lane(self._lane), self._model.spec
        context = finish(SharedContext(self._model, plan, [self._lane]).read())
        kept = Allocation(spec, context, lane.recipe, lane.target).counts[:, 0].tolist()
        unpruned = [layer.visible(context.n) for layer in spec.layers]
        return [(whole - count) / whole for whole, count in zip(unpruned, kept, strict=True)]
