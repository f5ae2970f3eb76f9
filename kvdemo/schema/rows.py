"""A row of a table of results, as pandas takes it."""

import dataclasses
import json
from typing import Any

from kvdemo.schema.lane import Lane

Row = dict[str, Any]


def lane_fields(lane: Lane) -> Row:
    """`setting` tells a strategy's settings apart, and `name` adds the amount. `options` has the defaults too."""
    options = dataclasses.asdict(lane.settings) if lane.settings else lane.options
    return {
        "name": lane.label,
        "setting": lane.setting,
        "strategy": lane.strategy,
        "ratio": lane.ratio or 0.0,
        "target_size": lane.size,
        "budget": lane.budget,
        "options": json.loads(json.dumps(options, default=repr)),
    }
