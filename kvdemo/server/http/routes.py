"""The routes under /kvdemo: the page's modules, Plotly, the evidence, and the template of an exported run."""

from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from kvdemo.server.page.evidence import evidence_html
from kvdemo.viz.html_export import PLOTLY, WEB, export_template


def mount() -> Mount:
    routes = [
        Route("/plotly.min.js", lambda request: FileResponse(PLOTLY, media_type="text/javascript")),
        Route("/export.html", lambda request: HTMLResponse(export_template())),
        Route("/evidence.html", lambda request: HTMLResponse(evidence_html())),
        Route("/methods.json", lambda request: FileResponse(WEB.parent / "data" / "methods.json")),
        Mount("/", _Fresh(directory=WEB)),
    ]
    return Mount("/kvdemo", routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])


class _Fresh(StaticFiles):
    """Revalidated on every load, so that no browser mixes the modules of two releases."""

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers["Cache-Control"] = "no-cache"
        return response
