"""Strategies by name, the built-in ones and a researcher's own."""

import dataclasses
import importlib
import os
import re
import runpy
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, dataclass_transform

from kvdemo import fields
from kvdemo.errors import RequestError, unknown
from kvdemo.strategies.base import Strategy

S = TypeVar("S", bound=Strategy)

_registry: dict[str, type[Strategy]] = {}
_loaded_plugins: dict[str, list[bytes]] = {}  # each one's code, as it was when loaded


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


@dataclass_transform(kw_only_default=True, frozen_default=True)
def register(cls: type[S]) -> type[S]:
    """Make a Strategy subclass a frozen dataclass, and offer it under its `name`."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    taken = _registry.get(_key(cls.name))
    if taken and (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise RequestError(f"A strategy named {cls.name!r} already exists. Choose another name.")
    if "title" not in vars(cls):
        cls.title = cls.name
    _registry[_key(cls.name)] = cls
    return cls


def load_plugin(source: str) -> None:
    """Run a Python file, or import a module, that registers strategies."""
    if source in _loaded_plugins:
        return
    _loaded_plugins[source], earlier = [], set(sys.modules)
    try:
        runpy.run_path(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        del _loaded_plugins[source]
        raise RequestError(f"The plugin {source} failed to load: {type(error).__name__}: {error}") from error
    _loaded_plugins[source] = [file.read_bytes() for file in _plugin_files(source, set(sys.modules) - earlier)]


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


def source_code(cls: type[Strategy]) -> list[bytes]:
    """The files that define a strategy. Plugins can build on each other, so one from a plugin has those of all."""
    files = [_module_file(base.__module__) for base in cls.__mro__]
    code = [file.read_bytes() for file in files if file and file.is_file()]
    if not cls.__module__.startswith("kvdemo."):
        code += [file for plugin in _loaded_plugins.values() for file in plugin]
    return code


def available() -> dict[str, type[Strategy]]:
    """Every strategy, those of the plugins in KVDEMO_PLUGINS included."""
    for source in filter(None, os.environ.get("KVDEMO_PLUGINS", "").split(",")):
        load_plugin(source.strip())
    return {cls.name: cls for cls in _registry.values()}


def create(name: str, options: Mapping[str, Any]) -> Strategy:
    known = available()
    if _key(name) not in _registry:
        raise unknown("strategy", name, known)
    cls = _registry[_key(name)]
    return fields.build(cls, options, cls.name, noun="option")


def describe(cls: type[Strategy]) -> dict[str, Any]:
    """What the page and the command line show of a strategy, and build its controls from."""
    options = []
    for field in dataclasses.fields(cls):
        kind = fields.without_none(fields.field_types(cls)[field.name])
        type_name = "budgets" if typing.get_origin(kind) is tuple else kind.__name__
        options.append({"name": field.name, "type": type_name, "default": field.default, **field.metadata})
    return {
        "name": cls.name,
        "title": cls.title,
        "paper": cls.paper,
        "summary": cls.summary,
        "evicts": cls().follows_ratio,
        "options": options,
    }
