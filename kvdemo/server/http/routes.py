"""The routes under /kvdemo: the page's modules, Plotly, and the files that the page fetches."""

import mimetypes
from collections.abc import Callable
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from kvdemo.server.page.files import page_files
from kvdemo.viz.html_export import PLOTLY, WEB


def mount() -> Mount:
    routes = [
        Route("/plotly.min.js", lambda request: FileResponse(PLOTLY, media_type="text/javascript")),
        *(_file_route(name, text) for name, text in page_files().items()),
        Mount("/", _Fresh(directory=WEB)),
    ]
    return Mount("/kvdemo", routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])


def _file_route(name: str, text: Callable[[], str]) -> Route:
    return Route(f"/{name}", lambda request: Response(text(), media_type=mimetypes.guess_type(name)[0]))


class _Fresh(StaticFiles):
    """Revalidated on every load, so that no browser mixes the modules of two releases."""

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers["Cache-Control"] = "no-cache"
        return response
