"""The page's own routes, and the guard in front of Gradio's."""

import base64
import functools
import json
import re
from pathlib import Path
from typing import Any, NoReturn

import gradio as gr
import plotly
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvdemo.limits import MAX_FILE_BYTES

STATIC = Path(__file__).parent / "static"
PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
MOST_BODY_BYTES = MAX_FILE_BYTES * 3 // 2  # a file in base64, and some room
FILE_ROUTES = re.compile(r"/gradio_api/(upload|file[=/]|proxy=)")  # the page uses none of them


class Guard:
    """Closes Gradio's routes for files and URLs, and refuses an oversized body before it is parsed."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        too_large = f"The request is larger than the limit of {MOST_BODY_BYTES // 10**6} MB."
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MOST_BODY_BYTES:
                raise HTTPException(413, too_large)
            return message

        app = self._app
        if scope["type"] == "http" and FILE_ROUTES.search(scope["path"]):
            app = PlainTextResponse("This server takes and serves no files by path.", 403)
        elif int(dict(scope.get("headers", [])).get(b"content-length", 0)) > MOST_BODY_BYTES:
            app = PlainTextResponse(too_large, 413)
        await app(scope, counted, send)


def forbid_fetching(demo: gr.Blocks) -> None:
    """Gradio downloads any URL that an input offers as a file, whatever the component, before the app sees it."""

    async def refuse(source: object) -> NoReturn:
        raise gr.Error("This server fetches no files or URLs. Put the content into the request.", print_exception=False)

    for block in demo.blocks.values():
        block.async_move_resource_to_block_cache = refuse  # type: ignore[method-assign, assignment]


@functools.cache
def export_template() -> str:
    """A page with the styles, Plotly and the board's modules inside it. The browser adds the report."""

    def inline(source: str) -> str:
        return "data:text/javascript;base64," + base64.b64encode(source.encode()).decode()

    modules = {
        f"kvdemo/{path.name}": inline(path.read_text("utf-8").replace(' from "./', ' from "kvdemo/'))
        for path in STATIC.glob("*.js")
    }
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>kvdemo run</title><style>{(STATIC / 'page.css').read_text('utf-8')}</style>"
        '<body class="kv kv-export"><script type="application/json" id="saved"></script>'
        f"<script>{PLOTLY.read_text('utf-8')}</script>"
        f'<script type="importmap">{json.dumps({"imports": modules})}</script>'
        '<script type="module">import "kvdemo/exported.js";</script></body></html>'
    )


class _Fresh(StaticFiles):
    """Revalidated on every load, so that no browser mixes the modules of two releases."""

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers["Cache-Control"] = "no-cache"
        return response


def app_settings() -> dict[str, Any]:
    """For `launch(app_kwargs=...)`."""

    def plotly_script(request: Request) -> Response:
        return FileResponse(PLOTLY, media_type="text/javascript")

    routes = [
        Route("/plotly.min.js", plotly_script),
        Route("/export.html", lambda request: HTMLResponse(export_template())),
        Mount("/", _Fresh(directory=STATIC)),
    ]
    zipped = [Middleware(GZipMiddleware, compresslevel=3)]
    return {"routes": [Mount("/kvdemo", routes=routes, middleware=zipped)], "middleware": [Middleware(Guard)]}
