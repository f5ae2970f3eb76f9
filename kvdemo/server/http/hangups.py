"""Notices a client that hangs up before its result. Gradio does not tell a function that is already running.

A client POSTs its call. The result comes in the reply, or else in a stream that the client then GETs, and names by the
event id in that reply or by its session hash.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any
from weakref import WeakSet

import gradio as gr
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ANSWERED_DIRECTLY = re.compile(r"/gradio_api/((run|api)/[^/]+|component_server)/?$")
QUEUED = re.compile(r"/gradio_api/(queue/join|call(/v2)?/run)/?$")
STREAM = re.compile(r"/gradio_api/(queue/data|call(/v2)?/run/(?P<event_id>[^/]+))$")
SCOPE_KEY = "kvdemo.call"


class Call:
    """Its stream can be dropped before the stream's name is known, so both are kept until they meet."""

    def __init__(self) -> None:
        self.hung_up: Future[None] = Future()
        self._streams: set[str] = set()
        self._dropped: set[str] = set()

    def expect_stream(self, name: str) -> None:
        self._streams.add(name)
        if name in self._dropped:
            self.hang_up()

    def drop_stream(self, name: str) -> None:
        self._dropped.add(name)
        if name in self._streams:
            self.hang_up()

    def hang_up(self) -> None:
        with contextlib.suppress(InvalidStateError):  # it already has
            self.hung_up.set_result(None)


def call_of(request: Any) -> Call:
    """Of Starlette's request."""
    return (request and request.scope.get(SCOPE_KEY)) or Call()


def hang_up_of(caller: gr.Request) -> Future[None]:
    """Completes if the client of this call hangs up."""
    call = call_of(caller.request)
    if caller.session_hash:
        call.expect_stream(caller.session_hash)
    return call.hung_up


class HangUps:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._calls: WeakSet[Call] = WeakSet()  # each lives as long as Gradio holds its request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope.get("method"), scope.get("path", "")
        if method == "POST" and QUEUED.search(path):
            await self._queue(scope, receive, send)
        elif method == "POST" and ANSWERED_DIRECTLY.search(path):
            call = scope[SCOPE_KEY] = Call()
            await self._watch(scope, receive, send, call.hang_up)
        elif method == "GET" and (stream := STREAM.search(path)):
            name = stream["event_id"] or QueryParams(scope["query_string"]).get("session_hash", "")
            await self._watch(scope, receive, send, lambda: self._drop_stream(name))
        else:
            await self._app(scope, receive, send)

    def _drop_stream(self, name: str) -> None:
        for call in self._calls:
            call.drop_stream(name)

    async def _queue(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = scope[SCOPE_KEY] = Call()
        self._calls.add(call)

        async def noting_event_id(message: Message) -> None:
            if (body := message.get("body", b"")).startswith(b'{"event_id"'):
                call.expect_stream(json.loads(body)["event_id"])
            await send(message)

        await self._app(scope, receive, noting_event_id)

    async def _watch(self, scope: Scope, receive: Receive, send: Send, on_hang_up: Callable[[], None]) -> None:
        """Once the app has the request's body, listen for the disconnect in its place."""
        listener: asyncio.Task[Message] | None = None
        answered = False

        async def listen() -> Message:
            while (message := await receive())["type"] != "http.disconnect":
                pass
            if not answered:
                on_hang_up()
            return message

        async def receiving() -> Message:
            nonlocal listener
            if listener:
                return await asyncio.shield(listener)
            message = await receive()
            if not message.get("more_body"):
                listener = asyncio.create_task(listen())
            return message

        async def sending(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.body":
                # After close_stream, the session's next call may already be on its way.
                answered |= not message.get("more_body") or b'"close_stream"' in message.get("body", b"")[:64]
            await send(message)

        if scope["method"] == "GET":
            listener = asyncio.create_task(listen())
        try:
            await self._app(scope, receiving, sending)
        finally:
            if listener:
                listener.cancel()
