"""What all the parts of a recipe have in common."""

from dataclasses import dataclass
from typing import ClassVar

from kvdemo.schema.spec import ModelSpec

# What is computed only for a part that declares it. docs/plugins.md describes each.
NEEDS = (
    "received",
    "logprobs",
    "hidden_states",
    "output_projection",
    "unrotated_keys",
    "rotation",
    "replay",
    "over_context",
    "gradients",
    "probes",
)


@dataclass(frozen=True)
class Part:
    """A frozen dataclass, so that equal parts can share their work."""

    needs: ClassVar[tuple[str, ...]] = ()  # some of NEEDS

    @property
    def name(self) -> str:
        """For messages."""
        return type(self).__name__

    def check(self, spec: ModelSpec, n: int, limit: int) -> None:
        """Refuse, before any work, a context of n tokens on a model with `limit` positions."""
