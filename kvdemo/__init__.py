"""See what KV-cache compression does to a language model. The names below are the whole public API."""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# Torch reads this when it is imported. On a Mac's GPU, it then does on the CPU whatever it has no kernel for.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

# Imported on first use: torch takes seconds, and a bad request should not wait for it.
_EXPORTS = {
    "api.runs": ("run", "stream"),
    "api.batcher": ("Batcher",),
    "api.compression": ("compress", "load_cache", "start_chat", "load_chat"),
    "api.cache": ("Cache",),
    "api.chat": ("Chat",),
    "api.contract": ("check_strategy",),
    "api.reader": ("find_answer",),
    "engine.controls": ("Controls",),
    "models.load": ("load_model",),
    "schema.request": ("Request",),
    "schema.lane": ("Lane",),
    "schema.report": ("Report",),
    "schema.events": ("Progress", "Step", "Finished"),
    "schema.registry": ("register", "Evicting", "Strategy"),
    "parts.resolve": ("recipe",),
    "attention.layer": ("Layer",),
    "verdicts.judge": ("verdict",),
    "studies.sweep_rows": ("sweep",),
    "eval.evaluate": ("evaluate", "Results"),
    "eval.grid": ("grid",),
    "viz.figures": ("mask_figure", "attention_figure"),
    "viz.html_export": ("export_html",),
    "errors": ("KVDemoError", "RequestError"),
    "validation": ("option",),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __dir__() -> list[str]:
    return [*__all__, "parts", "__version__"]


def __getattr__(name: str) -> Any:
    if name == "parts":
        return importlib.import_module("kvdemo.parts")
    for module, names in _EXPORTS.items():
        if name in names:
            importlib.import_module("kvdemo.viz.notebook").show_reports_in_notebooks()
            return getattr(importlib.import_module(f"kvdemo.{module}"), name)
    raise AttributeError(f"module 'kvdemo' has no attribute {name!r}")
