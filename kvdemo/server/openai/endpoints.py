"""/v1/chat/completions and /v1/models, and who may call them."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import logging
import re
import socket
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from kvdemo.api.chat import Chat
from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.io.json import json_text, parse_json
from kvdemo.server.openai.protocol import ApiError, Ending, Order, Reply, event, read_order
from kvdemo.server.openai.worker import Job, News, Worker

MOST_BODY_BYTES = 4_000_000
KEEP_ALIVE_SECONDS = 5.0

log = logging.getLogger(__name__)  # one line for each request, with nothing of its content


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


def read_origins(given: Sequence[str], key: str | None) -> list[str]:
    """Any page can have the origin "null", so that, like "*", needs a key."""
    for origin in (origins := [origin.rstrip("/").lower() if origin != "file://" else origin for origin in given]):
        if origin in ("*", "null") and not key:
            raise RequestError(f"With the origin {origin}, any web page could read the document. Set --api-key too.")
        if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/\s]*", origin):
            raise RequestError(f"{brief(origin)} is not an origin, such as http://localhost:3000 or app://obsidian.md.")
    return origins


def server_for(chat: Chat, key: str | None, origins: Sequence[str] = ()) -> uvicorn.Server:
    """Call its `run` with the socket from `listen`. Of pages and desktop apps, only those at `origins` may call it."""
    config = uvicorn.Config(_Route(chat, key, origins).app, log_level="warning", timeout_graceful_shutdown=1)
    return uvicorn.Server(config)


class _Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """In ASCII, because an error may quote half of a Unicode character, which UTF-8 cannot hold."""
        return json.dumps(content).encode()


class _Route:
    def __init__(self, chat: Chat, key: str | None, origins: Sequence[str]) -> None:
        self._worker, self._key, self._origins, self._created = Worker(chat), key, origins, int(time.time())
        cors = Middleware(
            CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"], allow_private_network=True
        )
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/completions", self._complete, methods=["POST"]),
            ],
            middleware=[cors] if origins else [],
            exception_handlers=dict.fromkeys((ApiError, KVDemoError, HTTPException, ClientDisconnect), _failure),
            lifespan=self._lifespan,
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        self._worker.close()

    def _admit(self, request: Request) -> None:
        """A page can reach loopback from its own site, or by pointing its own name there."""
        origin = request.headers.get("origin")
        from_a_page = origin or request.headers.get("sec-fetch-site", "none") != "none"
        if from_a_page and not {origin, "*"} & set(self._origins):
            raise ApiError(
                403, "Requests from web pages and desktop apps are refused, unless --allow-origin names them."
            )
        if not self._key and not is_loopback(request.url.hostname or ""):
            raise ApiError(403, "Without a key, the server answers only as localhost or 127.0.0.1.")
        given = request.headers.get("authorization", "")
        if self._key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {self._key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        model = {"id": self._worker.model.name, "object": "model", "created": self._created, "owned_by": "kvdemo"}
        log.info("%s models: 200", _now())
        return _Json(model if request.path_params.get("name") else {"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        self._admit(request)
        body = parse_json(json_text(await _body(request), "The body"), "The body")
        order = read_order(body, self._worker.model, legacy := "/chat/" not in request.url.path)
        loop, news, reply = asyncio.get_running_loop(), asyncio.Queue[News](), Reply(self._worker.model.name, legacy)

        began, pieces_told = time.perf_counter(), list[float]()

        def tell(item: News) -> None:
            pieces_told.append(time.perf_counter() - began)
            if isinstance(item, Ending):
                _log_ending(item, pieces_told[1], pieces_told[-1])
            elif isinstance(item, Exception) and order.stream and len(pieces_told) > 1:  # its status has been sent
                log.info("%s chat: %s after %.2f s", _now(), type(item).__name__, pieces_told[-1])
            loop.call_soon_threadsafe(news.put_nowait, item)

        self._worker.submit(job := Job(order, tell))
        # With the body read, the next message is that the client has left, or that the reply has ended.
        _watchers.add(watcher := asyncio.ensure_future(request.receive()))
        watcher.add_done_callback(lambda _: job.controls.stop())
        watcher.add_done_callback(_watchers.discard)
        pieces = []
        while isinstance(item := await news.get(), str):
            if order.stream:  # once it has been checked, so that a refusal has its own status
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy holds the pieces back
                return StreamingResponse(_events(reply, order, job, news), 200, headers, "text/event-stream")
            pieces.append(item)
        if isinstance(item, Exception):
            raise ApiError.of(item)
        return _Json(reply.whole("".join(pieces), item))


_watchers: set[object] = set()  # the event loop holds its tasks only weakly


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise ApiError(413, f"The request is larger than the limit of {MOST_BODY_BYTES // 10**6} MB.")
    return bytes(body)


async def _events(reply: Reply, order: Order, job: Job, news: asyncio.Queue[News]) -> AsyncIterator[str]:
    more = {"usage": None} if order.with_usage else {}
    try:
        yield reply.chunk({"role": "assistant", "content": ""}, **more)
        sent = time.monotonic()
        while (item := await _next(news, sent + KEEP_ALIVE_SECONDS)) is None or isinstance(item, str):
            if item != "":
                yield ": keep-alive\n\n" if item is None else reply.chunk({"content": item}, **more)
                sent = time.monotonic()
        if not isinstance(item, Ending):
            yield event(ApiError.of(item).body)
            return
        yield reply.chunk({}, item.reason, **more)
        if order.with_usage:
            yield reply.chunk(None, usage=item.usage)
        yield "data: [DONE]\n\n"
    finally:
        job.controls.stop()


async def _next(news: asyncio.Queue[News], deadline: float) -> News | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(deadline - time.monotonic()):
            return await news.get()
    return None


def _now() -> str:
    return time.strftime("%H:%M:%S")


def _log_ending(ending: Ending, first_token: float, total: float) -> None:
    read = ending.prompt_tokens - ending.cached_tokens
    log.info(
        f"{_now()} chat: {ending.finish}. Tokens: {ending.cached_tokens:,} reused, {read:,} read, "
        f"{ending.completion_tokens:,} written. Time: {first_token:.2f} s to the first, {total:.2f} s in all. "
        f"Memory: {ending.held_bytes / 1e6:,.2f} MB held, {ending.remembered_bytes / 1e6:,.0f} MB remembered."
    )


def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. There are POST /v1/chat/completions and GET /v1/models.")
    failure = ApiError.of(error)
    log.info("%s refused: %d %s", _now(), failure.status, failure.body["error"]["code"] or "")
    return _Json(failure.body, failure.status)
