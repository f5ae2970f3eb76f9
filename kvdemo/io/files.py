"""Reading and writing files. A file appears whole or not at all, and never in place of its command's input."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from kvdemo.errors import RequestError
from kvdemo.limits import MAX_FILE_BYTES

Source = str | os.PathLike[str]

CHAT_KEY = "kvdemo_chat_format"  # in the metadata of a saved chat

_inputs: ContextVar[list[os.stat_result]] = ContextVar("kvdemo_inputs")


def check_size(size: int, name: object, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise RequestError(f"{name} is larger than the limit of {limit // 10**6:,} MB.")


def read_bytes(path: Source, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a file, or standard input for `-`."""
    mark_input(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                check_size(size := os.fstat(file.fileno()).st_size, path, limit)
                data = file.read(size or limit + 1)  # a pipe has no size
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"Cannot read {str(path)[:200]}: {getattr(error, 'strerror', error)}.") from None
    check_size(len(data), path, limit)
    return data


@contextlib.contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within it, no file that has been read or marked can be written, under any name."""
    token = _inputs.set(_inputs.get([]))
    try:
        yield
    finally:
        _inputs.reset(token)


def mark_input(path: Source) -> None:
    """For a file that another library reads, or that is read only later."""
    with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):  # whoever reads it will say why
        _inputs.get([]).append(os.fstat(sys.stdin.fileno()) if path == "-" else Path(path).expanduser().stat())


def check_output(path: Source, is_chat: bool = False) -> None:
    """Refuse what `write_file` would, before the work that comes first. Only a chat may replace a saved chat."""
    target = Path(path).expanduser()
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise RequestError(f"Cannot write {path}: name a file in a folder that exists.")
    if os.path.isfile(target) and any(os.path.samestat(target.stat(), stat) for stat in _inputs.get([])):
        raise RequestError(f"Writing {path} would overwrite the input that it names. Choose another name.")
    if not is_chat and os.path.isfile(target) and saved_chat_metadata(target):
        raise RequestError(f"{path} is a saved chat, whose turns would be lost. Choose another name, or delete it.")


def saved_chat_metadata(path: Source) -> dict[str, str]:
    """The metadata of the saved chat at `path`. It is empty if there is no such file, or if it is of another kind."""
    from safetensors import SafetensorError, safe_open

    if os.path.isfile(target := Path(path).expanduser()):
        with contextlib.suppress(OSError, SafetensorError), safe_open(target, "numpy") as file:
            return metadata if CHAT_KEY in (metadata := file.metadata() or {}) else {}
    return {}


@contextlib.contextmanager
def writing_alone(path: Source) -> Iterator[None]:
    """Within it, no other process that asks the same can have the file. It is refused at once."""
    from filelock import FileLock, Timeout

    name = hashlib.sha256(os.fsencode(Path.home()) + os.fsencode(Path(path).expanduser().resolve())).hexdigest()[:32]
    lock = FileLock(Path(tempfile.gettempdir(), f"kvdemo-{name}.lock"), blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise RequestError(f"Another chat is writing to {path}. End that one first, or choose another name.") from None
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror or error}.") from None
    try:
        yield
    finally:
        lock.release()


def write_file(path: Source, data: bytes, is_chat: bool = False) -> None:
    """An earlier file stays until the new one is whole, and passes on its permissions. A symbolic link is followed.

    A process that is killed meanwhile leaves a hidden folder `.kvdemo-…` beside it, which can be deleted.
    """
    check_output(path, is_chat)
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror or error}.") from None


def _replace(target: Path, data: bytes) -> None:
    """The draft gets a private folder, since a temporary file would not have a new file's usual permissions."""
    with tempfile.TemporaryDirectory(prefix=".kvdemo-", dir=target.parent) as folder:
        with open(draft := Path(folder, "draft"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
