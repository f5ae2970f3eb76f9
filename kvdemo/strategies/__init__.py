"""The strategies, one to a file, and the budgeting that they share."""

import importlib

from kvdemo.strategies.base import Evicting, Refitting, Rolling, Strategy
from kvdemo.strategies.budget import Budget, Ranking
from kvdemo.strategies.layer import Layer
from kvdemo.strategies.registry import available, create, describe, load_plugin, register

__all__ = [
    "Budget",
    "Evicting",
    "Layer",
    "Ranking",
    "Refitting",
    "Rolling",
    "Strategy",
    "available",
    "create",
    "describe",
    "load_plugin",
    "register",
]

# In the order that menus list them.
BUILT_IN = (
    "full",
    "window",
    "streaming_llm",
    "h2o",
    "snapkv",
    "prefixkv",
    "random",
    "tova",
    "knorm",
    "keydiff",
    "observed_attention",
    "expected_attention",
    "pyramidkv",
    "adakv",
    "kvzip",
    "attention_matching",
    "kivi",
    "deep_thinking",
)
for _module in BUILT_IN:
    importlib.import_module(f"{__name__}.{_module}")
