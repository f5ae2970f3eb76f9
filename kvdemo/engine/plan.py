"""A request resolved against its model: text as ids, and names as recipes. The engine reads this, never the request."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from kvdemo.engine.lane_plan import LanePlan, resolve_lane
from kvdemo.engine.sizes import check_reachable, estimated_size, nearest_reachable
from kvdemo.errors import RequestError
from kvdemo.limits import MAX_ENDLESS_TOKENS, MAX_TOKENS
from kvdemo.models.model import Model
from kvdemo.models.prompt import Prompt, check_fits, encode
from kvdemo.parts.ranking import Size
from kvdemo.parts.recipes import Recipe
from kvdemo.schema.lane import Lane, naming_lane
from kvdemo.schema.messages import Asked
from kvdemo.schema.request import Query, Request


@dataclass(frozen=True)
class Decoding:
    steps: int  # the most new tokens
    ignore_eos: bool
    temperature: float
    top_p: float
    seed: int
    forced_ids: list[int] | None
    stop: tuple[str, ...] = ()
    top_k: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def of(cls, query: Query) -> "Decoding":
        plain = cls(query.steps, query.ignore_eos, query.temperature, query.top_p, query.seed, query.forced_ids)
        if not isinstance(query, Asked):
            return plain
        names = "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty"
        return replace(plain, stop=tuple(query.stop or ()), **{name: getattr(query, name) for name in names})


@dataclass(frozen=True)
class Plan:
    """It is known to fit its model, and it pickles."""

    prompt: Prompt
    lanes: list[LanePlan]
    decoding: Decoding
    drift: bool = False
    ratio_changes: dict[int, float] = field(default_factory=dict)  # by the new token that they come before
    adjustable: bool = False  # whether someone may move the ratio during the run
    request: Request | None = None  # only to be copied into the report; a question to a kept cache has none

    @classmethod
    def for_question(cls, context: list[int], question: list[int], lane: LanePlan, decoding: Decoding) -> "Plan":
        """For one answer from a checkpoint that has read the `context`."""
        return cls(Prompt(context, question, 0, []), [lane], decoding)

    def may_move(self, lane: LanePlan) -> bool:
        """Whether the lane's ratio can change during the run, so that it may come to hold every entry."""
        return lane.movable and (self.adjustable or bool(self.ratio_changes))

    @property
    def reads_context(self) -> bool:
        """Whether the full context is still needed once the lanes are compressed."""
        return self.drift or any(lane.is_full or self.may_move(lane) for lane in self.lanes)

    @property
    def end(self) -> int:
        """Tokens fed by the end: the last new one is not."""
        return self.prompt.length + self.decoding.steps - 1

    @property
    def recipes(self) -> list[Recipe]:
        return [lane.recipe for lane in self.lanes]

    def vary(self, **fields: Any) -> "Plan":
        """The same prompt with other lanes or decoding `fields`. The caller knows that they fit."""
        assert self.request
        return replace(_plan(self.prompt, self.request.replace(**fields)), adjustable=self.adjustable)

    def within_reach(self, model: Model) -> "Plan":
        return self.vary(
            lanes=[within_reach(model, self.prompt, one) if one.movable else one.lane for one in self.lanes]
        )

    def at_ratio(self, ratio: float) -> "Plan":
        return self.vary(lanes=[lane.lane.at_ratio(ratio) for lane in self.lanes], ratio_changes=[])


def resolve(model: Model, request: Request, max_tokens: int = MAX_TOKENS, on_slider: bool = False) -> Plan:
    """Every refusal that depends on the model comes from here, before any work.

    A lane `on_slider` takes the nearest size that it can reach, since the slider speaks for all lanes at once.
    """
    prompt = encode(model, request, max_tokens)
    check_fits(model, prompt, request.steps, request.forced_ids, max_tokens)
    plan = _plan(prompt, request)
    if any(lane.has_default_size for lane in request.lanes):  # nobody asked for that size
        plan = plan.vary(
            lanes=[within_reach(model, prompt, one) if one.lane.has_default_size else one.lane for one in plan.lanes]
        )
    plan = plan.within_reach(model) if on_slider else plan
    check_lanes(model, prompt, plan.lanes)
    return plan


def is_endless(model: Model, recipe: Recipe, picture: bool) -> bool:
    """Whether a kept cache may pass the model's limit, by moving its sinks along."""
    rotary = model.decoder.rotary and model.spec.rotation_known and not picture
    return bool(rotary and recipe.policy and recipe.policy.endless and model.max_positions < MAX_ENDLESS_TOKENS)


def token_limit(model: Model, recipe: Recipe, picture: bool) -> int:
    """The most tokens that a kept cache can read in all, with its questions and answers."""
    return MAX_ENDLESS_TOKENS if is_endless(model, recipe, picture) else min(model.max_positions, MAX_TOKENS)


def within_reach(model: Model, prompt: Prompt, lane: LanePlan) -> Lane:
    spec, n = model.spec_for(prompt.picture), len(prompt.context)
    size_of = functools.partial(estimated_size, spec, lane.recipe, n, protected=prompt.protected)
    nearest = lane.lane.size and nearest_reachable(Size(lane.lane.size), lane.recipe, n - prompt.protected, size_of)
    return replace(lane.lane, size=min(1.0, nearest)) if nearest else lane.lane


def check_lanes(model: Model, prompt: Prompt, lanes: list[LanePlan], sizes: bool = True) -> None:
    for index, lane in enumerate(lanes):
        with naming_lane(index, lane.title):
            check_lane(lane, model, prompt, sizes)


def check_lane(lane: LanePlan, model: Model, prompt: Prompt, sizes: bool = True) -> None:
    spec, n = model.spec_for(prompt.picture), len(prompt.context)
    lane.recipe.check(spec, n, model.max_positions)
    for need in sorted(lane.recipe.needs & model.decoder.lacks.keys()):
        raise RequestError(
            f"It needs the {need.replace('_', ' ')}, and {model.decoder.lacks[need]}. Choose another strategy."
        )
    if prompt.picture and "logprobs" in lane.recipe.needs:
        raise RequestError("It needs each token's log-probability, and a picture's tokens have none.")
    if sizes and lane.lane.size is not None and not lane.lane.has_default_size:
        size_of = functools.partial(estimated_size, spec, lane.recipe, n, protected=prompt.protected)
        check_reachable(Size(lane.lane.size), lane.recipe, n - prompt.protected, size_of)


def _plan(prompt: Prompt, request: Request) -> Plan:
    lanes = []
    for index, lane in enumerate(request.lanes):
        with naming_lane(index, lane.strategy):
            lanes.append(resolve_lane(lane))
    decoding = Decoding.of(request)
    changes = {change.step: change.ratio for change in request.ratio_changes}
    return Plan(
        prompt, lanes, decoding, request.drift, changes, request=request.replace(lanes=[lane.lane for lane in lanes])
    )
