"""Long work as a generator that pauses often, so that it can be stopped and can share the machine."""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

T = TypeVar("T")

# It yields None to pause, or an event to pause and pass on. It returns its result.
Steps = Generator[Any, None, T]


def finish(steps: Steps[T], between: Callable[[], None] | None = None) -> T:
    """Do all the steps at once."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        if between:
            between()


def quietly(steps: Steps[T]) -> Steps[T]:
    """The same steps, with a pause in place of each event."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        yield


def pause() -> Steps[None]:
    yield


class _Abandoned(BaseException):
    """Unwinds work whose steps will not be taken."""


def from_callbacks(work: Callable[[Callable[[Steps[Any]], Any]], T]) -> Steps[T]:
    """Steps for `work` that is no generator, such as a transformers model's forward pass.

    It is given a function like `finish`, and pauses wherever the steps that it hands to that do. It has a thread
    of its own for its stack, which runs only while the caller waits. A greenlet would not do: only the thread that
    began one can resume it, and a web framework reads each event of a stream on whichever of its threads is free.
    """
    news: SimpleQueue[tuple[Literal["pause", "result", "error"], Any]] = SimpleQueue()
    go_on: SimpleQueue[bool] = SimpleQueue()

    def take(steps: Steps[Any]) -> Any:
        while True:
            try:
                news.put(("pause", next(steps)))
            except StopIteration as end:
                return end.value
            if not go_on.get():
                raise _Abandoned

    def main() -> None:
        try:
            news.put(("result", work(take)))
        except _Abandoned:
            pass
        except BaseException as error:
            news.put(("error", error))

    thread = threading.Thread(target=main, daemon=True)
    thread.start()
    try:
        while (latest := news.get())[0] == "pause":
            yield latest[1]
            go_on.put(True)
    finally:
        go_on.put(False)
    thread.join()
    if latest[0] == "error":
        raise latest[1]
    return latest[1]
