"""Long work as a generator that pauses often, so that it can be stopped and can share the machine."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

# It yields None to pause, or an event to pause and pass on. It returns its result.
Steps = Generator[Any, None, T]


def finish(steps: Steps[T]) -> T:
    """Do all the steps at once."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
