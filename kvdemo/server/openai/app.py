"""/v1/chat/completions and /v1/models, and who may call them."""

import asyncio
import contextlib
import hmac
import ipaddress
import socket
import time
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from kvdemo.api.chat import Chat
from kvdemo.errors import KVDemoError, RequestError
from kvdemo.io.json import json_text, parse_json
from kvdemo.server.openai.protocol import ApiError, Ending, Order, Reply, event, read_order
from kvdemo.server.openai.worker import Job, News, Worker

MOST_BODY_BYTES = 4_000_000


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Before the model is loaded, so that a port that is taken fails at once."""
    if not (key or is_loopback(host)):
        raise RequestError(f"Anyone who can reach {host} could read the document. Set KVDEMO_API_KEY or --api-key.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise RequestError(f"Cannot listen on {host}, port {port}: {error}.") from None


def server_for(chat: Chat, key: str | None) -> uvicorn.Server:
    """Call its `run` with the socket from `listen`."""
    config = uvicorn.Config(_Route(chat, key).app, log_level="warning", timeout_graceful_shutdown=1)
    return uvicorn.Server(config)


class _Route:
    def __init__(self, chat: Chat, key: str | None) -> None:
        self._worker, self._key, self._created = Worker(chat), key, int(time.time())
        self.app = Starlette(
            routes=[Route("/v1/models", self._models), Route("/v1/chat/completions", self._complete, methods=["POST"])],
            exception_handlers=dict.fromkeys((ApiError, KVDemoError, HTTPException, ClientDisconnect), _failure),
            lifespan=self._lifespan,
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        self._worker.close()

    def _admit(self, request: Request) -> None:
        """A page can reach loopback from its own site, or by pointing its own name there."""
        if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "Requests from web pages are refused.")
        if not self._key and not is_loopback(request.url.hostname or ""):
            raise ApiError(403, "Without a key, the server answers only as localhost or 127.0.0.1.")
        given = request.headers.get("authorization", "")
        if self._key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {self._key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        model = {"id": self._worker.model.name, "object": "model", "created": self._created, "owned_by": "kvdemo"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        self._admit(request)
        order = read_order(parse_json(json_text(await _body(request), "The body"), "The body"), self._worker.model)
        loop, news, reply = asyncio.get_running_loop(), asyncio.Queue[News](), Reply(self._worker.model.name)

        def tell(item: News) -> None:
            loop.call_soon_threadsafe(news.put_nowait, item)

        self._worker.submit(job := Job(order, tell))
        # With the body read, the next message is that the client has left, or that the reply has ended.
        _watchers.add(watcher := asyncio.ensure_future(request.receive()))
        watcher.add_done_callback(lambda _: job.controls.stop())
        watcher.add_done_callback(_watchers.discard)
        pieces = []
        while isinstance(item := await news.get(), str):
            if order.stream:  # from the first token on, so that a refusal has its own status
                return StreamingResponse(_events(reply, order, job, item, news), media_type="text/event-stream")
            pieces.append(item)
        if isinstance(item, Exception):
            raise ApiError.of(item)
        return JSONResponse(reply.whole("".join(pieces), item))


_watchers: set[object] = set()  # the event loop holds its tasks only weakly


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise ApiError(413, f"The request is larger than the limit of {MOST_BODY_BYTES // 10**6} MB.")
    return bytes(body)


async def _events(reply: Reply, order: Order, job: Job, item: News, news: asyncio.Queue[News]) -> AsyncIterator[str]:
    more = {"usage": None} if order.with_usage else {}
    try:
        yield reply.chunk({"role": "assistant", "content": ""}, **more)
        while isinstance(item, str):
            if item:
                yield reply.chunk({"content": item}, **more)
            item = await news.get()
        if not isinstance(item, Ending):
            yield event(ApiError.of(item).body)
            return
        yield reply.chunk({}, item.reason, **more)
        if order.with_usage:
            yield reply.chunk(None, usage=item.usage)
        yield "data: [DONE]\n\n"
    finally:
        job.controls.stop()


def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. There are POST /v1/chat/completions and GET /v1/models.")
    failure = ApiError.of(error)
    return JSONResponse(failure.body, failure.status)
