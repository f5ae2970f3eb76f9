"""The routes under /kvdemo: the page's modules, Plotly, and the files that the page fetches."""

import functools
import mimetypes
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from kvdemo.server.page.files import page_files
from kvdemo.viz.html_export import PLOTLY, WEB

KEEP = {"Cache-Control": "max-age=31536000, immutable"}


@functools.cache
def page_folder() -> str:
    """The address of the page's files, which changes with their content.

    So a browser can keep the hundred modules without asking about each, and never mixes those of two releases.
    """
    files = [PLOTLY, *sorted(filter(Path.is_file, WEB.rglob("*")))]
    return f"kvdemo/{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"


def mount() -> Mount:
    routes = [
        Route("/plotly.min.js", lambda request: FileResponse(PLOTLY, media_type="text/javascript", headers=KEEP)),
        *(_file_route(name, text) for name, text in page_files().items()),
        Mount("/", _Kept(directory=WEB)),
    ]
    return Mount(f"/{page_folder()}", routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])


def _file_route(name: str, text: Callable[[], str]) -> Route:
    return Route(f"/{name}", lambda request: Response(text(), media_type=mimetypes.guess_type(name)[0]))


class _Kept(StaticFiles):
    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers.update(KEEP)
        return response
