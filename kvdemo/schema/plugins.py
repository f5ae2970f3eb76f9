"""Loading a researcher's own strategies."""

import functools
import importlib
import importlib.metadata
import logging
import os
import runpy
import sys
import uuid
from pathlib import Path

from kvdemo.errors import RequestError

ENTRY_POINTS = "kvdemo.strategies"

_loaded: dict[str, list[bytes]] = {}  # each plug-in's code, as it was when loaded


def _listed() -> list[str]:
    sources = (source.strip() for source in os.environ.get("KVDEMO_PLUGINS", "").split(","))
    return [source for source in sources if source and source not in _loaded]


@functools.cache
def _installed() -> list[str]:
    return sorted({entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)})


def is_plugin(cls: type) -> bool:
    return not cls.__module__.startswith("kvdemo.")


def load_plugins() -> None:
    """Nobody has asked for an installed one, so its failure only warns."""
    for module in _installed():
        try:
            load_plugin(module)
        except RequestError as error:
            _loaded[module] = []
            logging.getLogger(__name__).warning("%s", error)
    for source in _listed():
        load_plugin(source)


def load_plugin(source: str) -> None:
    """Run a Python file, or import a module, that registers strategies."""
    if source in _loaded:
        return
    importlib.import_module("kvdemo.strategies")  # first, or what torch generates would count as the plug-in's code
    _loaded[source], earlier = [], set(sys.modules)
    try:
        runpy.run_path(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        del _loaded[source]
        raise RequestError(f"The plugin {source} failed to load: {type(error).__name__}: {error}") from error
    _loaded[source] = [file.read_bytes() for file in _plugin_files(source, set(sys.modules) - earlier)]


def _plugin_files(source: str, imported: set[str]) -> list[Path]:
    """The plugin's file, and those of the modules that it `imported`, apart from kvdemo and installed libraries."""
    files = {Path(source) if source.endswith(".py") else _module_file(source)}
    for name in imported:
        file, package = _module_file(name), name.partition(".")[0]
        installed = file and any(map(file.is_relative_to, (sys.prefix, sys.base_prefix)))
        if package == source.partition(".")[0] or not (installed or package == "kvdemo"):
            files.add(file)
    return sorted(file for file in files if file and file.is_file())


def _module_file(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")  # a lazy module answers any attribute
    return Path(file) if file else None


def source_code(cls: type) -> list[bytes]:
    """The files that define a class. Plugins can build on each other, so one from a plugin has those of all."""
    files = [_module_file(base.__module__) for base in cls.__mro__]
    code = [file.read_bytes() for file in files if file and file.is_file()]
    if is_plugin(cls):
        if cls.__module__ not in ("<run_path>", *_loaded) and not _module_file(cls.__module__):
            code.append(uuid.uuid4().bytes)  # a notebook's code cannot be read, so it never counts as unchanged
        code += [file for plugin in _loaded.values() for file in plugin]
    return code
