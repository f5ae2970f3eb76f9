"""A reader in a process of its own, with a cap on its time and memory. A small file can unpack to any size."""

import contextlib
import faulthandler
import math
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.limits import MAX_FILE_BYTES, MAX_READER_BYTES, MAX_READER_SECONDS

T = TypeVar("T")
Abandoned = Callable[[], bool]

POLL_SECONDS = 0.01
_readers = threading.Semaphore(2)  # so that many uploads at once take no more memory than two


def capped(reader: Callable[[bytes, str], T], data: bytes, name: object, abandoned: Abandoned = bool) -> T:
    """`reader(data, name)`. It ends as soon as `abandoned()` says that nobody waits for it."""
    import psutil

    shares = max(1, math.ceil(len(data) / MAX_FILE_BYTES))  # only a data set can have more than one
    seconds, memory = shares * MAX_READER_SECONDS, shares * MAX_READER_BYTES
    # It gets this process's import paths and no other, so it finds the same kvdemo.
    paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    program = f"import sys; sys.path[:] = {paths!a}; from {__name__} import serve; serve({2 * seconds})"
    with _readers, ThreadPoolExecutor(1) as thread:
        # On Windows, a virtual environment's python only starts this one, whose memory would then go unseen.
        python = getattr(sys, "_base_executable", sys.executable) if sys.platform == "win32" else sys.executable
        child = psutil.Popen([python, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        reply, began = thread.submit(child.communicate, pickle.dumps((reader, data, str(name)))), time.monotonic()
        try:
            while wait([reply], POLL_SECONDS).not_done:
                if abandoned():
                    raise KVDemoError(f"Nobody waits for {name} any more.")
                if time.monotonic() - began > seconds:
                    raise RequestError(f"Reading {name} takes longer than the limit of {seconds} seconds.")
                with contextlib.suppress(psutil.Error):  # it has just ended
                    if child.memory_info().rss > memory:
                        raise RequestError(f"Reading {name} takes more than the limit of {memory // 10**6:,} MB.")
        finally:
            with contextlib.suppress(psutil.Error):
                child.kill()
    if not (output := reply.result()[0]):
        raise RequestError(f"{name} is damaged: its reader crashed.")
    if isinstance(result := pickle.loads(output), KVDemoError):
        raise result
    return result


def serve(seconds: float) -> None:
    """The other process's side. It ends itself after `seconds`, in case its caller has been killed."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    reader, data, name = pickle.load(sys.stdin.buffer)
    try:
        result = reader(data, name)
    except KVDemoError as error:
        result = error
    except Exception as error:  # a damaged file can fail anywhere in a parser
        result = RequestError(f"{name} is damaged, and cannot be read: {brief(str(error), 120)}.")
    pickle.dump(result, sys.stdout.buffer)
