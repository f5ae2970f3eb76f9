"""All HTML is written in jinja2 templates, each beside the module that fills it."""

from typing import Any

import jinja2


def macros(path: str, **names: Any) -> Any:
    """The macros of the template at `path` within kvdemo. They can use the `names`, and escape whatever they print."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvdemo", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= names
    environment.policies["json.dumps_kwargs"] = {}  # `tojson` would sort the keys, whose order may be a menu's
    return environment.get_template(path).module
