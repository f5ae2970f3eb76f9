"""What a person can change while a run goes on."""

from collections.abc import MutableSequence

from kvdemo.errors import KVDemoError
from kvdemo.steps import Steps, T
from kvdemo.validation import parse_ratio


class Stopped(KVDemoError):
    """The run was stopped before its first token."""


class Controls:
    """Set `ratio` or call `stop` from any thread; the run looks before every step."""

    def __init__(self, cells: MutableSequence[float] | None = None, first: int = 0) -> None:
        """The state is two numbers from `first` on. In shared memory, they reach a forked worker too."""
        self._cells = [-1.0, 0.0] if cells is None else cells
        self._first = first

    @property
    def ratio(self) -> float | None:
        value = self._cells[self._first]
        return None if value < 0 else value

    @ratio.setter
    def ratio(self, value: float | str | None) -> None:
        self._cells[self._first] = -1.0 if value is None else parse_ratio(value)

    @property
    def stopped(self) -> bool:
        return bool(self._cells[self._first + 1])

    def stop(self) -> None:
        self._cells[self._first + 1] = 1.0

    def reset(self) -> None:
        self._cells[self._first], self._cells[self._first + 1] = -1.0, 0.0

    def check(self) -> None:
        if self.stopped:
            raise Stopped("Stopped before the first token.")

    def guard(self, steps: Steps[T]) -> Steps[T]:
        """The same steps, given up as soon as `stop` is called."""
        while True:
            self.check()
            try:
                event = next(steps)
            except StopIteration as end:
                return end.value
            yield event
