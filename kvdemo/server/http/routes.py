"""The routes under /kvdemo: the page's modules, Plotly, and the template of an exported run."""

import base64
import functools
import json
import posixpath
import re
from pathlib import Path
from typing import Any

import plotly
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

WEB = Path(__file__).parents[2] / "web"
STYLE_SHEETS = sorted(WEB.glob("styles/*.css"))
PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"


def mount() -> Mount:
    routes = [
        Route("/plotly.min.js", lambda request: FileResponse(PLOTLY, media_type="text/javascript")),
        Route("/export.html", lambda request: HTMLResponse(export_template())),
        Mount("/", _Fresh(directory=WEB)),
    ]
    return Mount("/kvdemo", routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])


@functools.cache
def export_template() -> str:
    """A page with the styles, Plotly and the modules inside it. The browser adds the report."""
    names = [path.relative_to(WEB).as_posix() for path in WEB.rglob("*.js")]
    modules = {f"kvdemo/{name}": _inline_module(name) for name in names}
    styles = "".join(sheet.read_text("utf-8") for sheet in STYLE_SHEETS)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>kvdemo run</title><style>{styles}</style>"
        '<body class="kv kv-export"><script type="application/json" id="saved"></script>'
        f"<script>{PLOTLY.read_text('utf-8')}</script>"
        f'<script type="importmap">{json.dumps({"imports": modules})}</script>'
        '<script type="module">import "kvdemo/exported.js";</script></body></html>'
    )


def _inline_module(name: str) -> str:
    """A data URI has no folder, so the module's relative imports become names in the import map."""

    def mapped(match: re.Match[str]) -> str:
        return f' from "{posixpath.normpath(posixpath.join("kvdemo", posixpath.dirname(name), match[1]))}"'

    source = re.sub(r' from "(\.[^"]+)"', mapped, (WEB / name).read_text("utf-8"))
    return "data:text/javascript;base64," + base64.b64encode(source.encode()).decode()


class _Fresh(StaticFiles):
    """Revalidated on every load, so that no browser mixes the modules of two releases."""

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers["Cache-Control"] = "no-cache"
        return response
