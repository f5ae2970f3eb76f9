"""Keeps visitors from Gradio's handling of files and URLs, and from oversized requests."""

import re
from typing import NoReturn

import gradio as gr
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvdemo.limits import MAX_FILE_BYTES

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
