"""Pages that need no server, with the page's own views in them: a report as one HTML file, and a site's index."""

import base64
import functools
import os
import posixpath
import re
from pathlib import Path

import plotly

from kvdemo.io.files import write_file
from kvdemo.schema.report import Report
from kvdemo.templates import macros
from kvdemo.viz.opening import page_of
from kvdemo.viz.page_data import common_settings

WEB = Path(__file__).parents[1] / "web"
STYLE_SHEETS = sorted(WEB.glob("styles/*.css"))
TEMPLATE = "viz/html_export.html.jinja"
PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"


def export_html(report: Report, path: str | os.PathLike[str]) -> None:
    """It opens without a server. The attention is in it if the report has kept that."""
    saved: dict[str, object] = page_of(report) | {"settings": common_settings() | {"models": [], "examples": []}}
    write_file(path, _page(saved).encode())


@functools.cache
def export_template() -> str:
    """The same page with no report in it, for a browser to fill."""
    return _page(None)


def site_index(settings: dict[str, object], more_styles: str) -> str:
    """Plotly and the data are files beside it."""
    return str(macros(TEMPLATE).site(settings, [more_styles, *_styles()], _modules()))


def _page(saved: dict[str, object] | None) -> str:
    """The styles, Plotly and the modules are all inside it."""
    return str(macros(TEMPLATE).page(saved, _styles(), PLOTLY.read_text("utf-8"), _modules()))


def _styles() -> list[str]:
    return [sheet.read_text("utf-8") for sheet in STYLE_SHEETS]


def _modules() -> dict[str, str]:
    names = sorted(path.relative_to(WEB).as_posix() for path in WEB.rglob("*.js"))
    return {f"kvdemo/{name}": _inline_module(name) for name in names}


def _inline_module(name: str) -> str:
    """A data URI has no folder, so the module's relative imports become names in the import map."""

    def mapped(match: re.Match[str]) -> str:
        return f'{match[1]}"{posixpath.normpath(posixpath.join("kvdemo", posixpath.dirname(name), match[2]))}"'

    source = re.sub(r'( from |\bimport\()"(\.[^"]+)"', mapped, (WEB / name).read_text("utf-8"))
    return "data:text/javascript;base64," + base64.b64encode(source.encode()).decode()
