"""The strategies as menus and lists show them: grouped by idea, each with its controls."""

from typing import Any

from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.registry import FULL, STORAGE_OPTIONS, Strategy, available
from kvdemo.validation import controls

# The order of the headings. A strategy with a new idea comes after these.
IDEAS = (
    "To compare with",
    "Refit what stays",
    "Store fewer bits or channels",
    "Keep what a replay reads",
    "Keep what the last tokens read",
    "Keep what the whole text reads",
    "Keep unusual keys and values",
    "Score again while writing",
    "Keep the newest",
    "Refine, removing nothing",
)
PLUGINS = "Plug-ins"


def described() -> dict[str, dict[str, Any]]:
    """Every strategy by name, group after group."""
    return {cls.name: _describe(cls, group) for cls, group in grouped().items()}


def grouped() -> dict[type[Strategy], str]:
    """Every strategy with its group, in that same order."""
    groups = {cls: PLUGINS if is_plugin(cls) else cls.idea for cls in available().values()}
    order = [*dict.fromkeys([*IDEAS, *groups.values()])]
    return dict(sorted(groups.items(), key=lambda item: order.index(item[1])))


def _describe(cls: type[Strategy], group: str) -> dict[str, Any]:
    options = sorted(controls(cls), key=lambda control: control["name"] in STORAGE_OPTIONS)
    options = [control | {"choices": cls.choices().get(control["name"], control["choices"])} for control in options]
    return {
        "name": cls.name,
        "title": cls.title,
        "group": group,
        "paper": cls.paper,
        "summary": cls.summary,
        "evicts": cls().follows_ratio,
        "amountOptions": list(cls.amount_options),
        "options": [] if cls.name == FULL else options,  # with a format, it becomes that format's strategy
    }
