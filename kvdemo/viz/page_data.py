"""What the page's views are told, both on a server and in an exported file."""

from typing import Any

from kvdemo import limits
from kvdemo.calculator.shapes import SHAPES
from kvdemo.schema.attention_codes import ATTENTION_DECADES
from kvdemo.schema.groups import described
from kvdemo.schema.request import FORMAT, Request
from kvdemo.validation import controls, plain


def common_settings() -> dict[str, Any]:
    return {
        "numbers": {control["name"]: control for control in controls(Request) if control["low"] is not None},
        "maxPercent": round(100 * limits.MAX_RATIO),
        "strategies": described(),
        "shapes": {name: plain(shape) for name, shape in SHAPES.items()},
        "decades": ATTENTION_DECADES,
        "format": FORMAT,
    }
