"""Short digests of what a journalled result depends on."""

import hashlib
import json

from kvdemo.engine.guard import Guarded
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.models.folder import model_files
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane
from kvdemo.schema.plugins import source_code


def digest(*parts: object) -> str:
    """The parts are JSON's types, and bytes."""
    text = json.dumps(parts, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def strategy_digest(lane: Lane) -> str:
    """Of the code of a lane's strategy, and of its recipe's parts and formats."""
    plan = resolve_lane(lane)
    parts = [plan.lane.settings, *plan.recipe.parts, plan.recipe.encoding.keys, plan.recipe.encoding.values]
    return digest([source_code(type(part.part if isinstance(part, Guarded) else part)) for part in parts])


def model_digest(model: Model) -> str:
    """Of its precision, and of a folder's files or a Hub model's revision. A model in memory may differ from both."""
    files = {}
    for path in model_files(model.name):
        with path.open("rb") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(f"torch.{model.precision}", files or model.revision, *model.fingerprint.rows * model.adopted)
