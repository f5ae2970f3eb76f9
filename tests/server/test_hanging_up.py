"""A client of /run that hangs up ends its run. The server runs in this process, where it can be watched."""

import json
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import gradio_client
import pytest
from driver import wait_until
from oracle import ids
from starlette.middleware import Middleware

from kvdemo.engine.decode import Run
from kvdemo.server.hosts.local import LocalHost
from kvdemo.server.http import blocks
from kvdemo.server.http.hangups import HangUps
from kvdemo.server.http.request_filter import Guard
from kvdemo.server.page import uploads
from kvdemo.server.service import Service

pytestmark = pytest.mark.slow

REQUEST = {"context_ids": ids(20), "lanes": [{"strategy": "full"}], "max_new_tokens": 6, "ignore_eos": True}
ROUTES = ["call/run", "call/v2/run", "queue/join", "run/run", "api/run"]


@pytest.fixture(scope="module")
def server(folder):
    service = Service(LocalHost(), [folder()])
    demo = blocks.build(service)
    guarded = {"middleware": [Middleware(Guard), Middleware(HangUps)]}
    demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False, app_kwargs=guarded)
    [index] = (event["id"] for event in demo.config["dependencies"] if event["api_name"] == "run")
    [page] = (part["id"] for part in demo.config["components"] if part["type"] == "html")
    yield SimpleNamespace(page=page, queue=service.host.queue, port=demo.server_port, url=demo.local_url, index=index)
    demo.close(verbose=False)


@contextmanager
def calling(server, route):
    """Ask for a run, and give the connection on which its report will come."""
    session = uuid.uuid4().hex
    body = {"request": REQUEST} if "v2" in route else {"data": [REQUEST]}
    if route == "queue/join":
        body |= {"fn_index": server.index, "session_hash": session}
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", f"/gradio_api/{route}", json.dumps(body), {"Content-Type": "application/json"})
        if route.startswith(("call", "queue")):
            event = json.load(connection.getresponse())["event_id"]
            path = f"queue/data?session_hash={session}" if route == "queue/join" else f"{route}/{event}"
            connection.request("GET", f"/gradio_api/{path}")
        yield connection


@pytest.mark.parametrize("route", ROUTES)
def test_hanging_up_leaves_the_queue_and_ends_no_other_run(route, server):
    with ExitStack() as busy:
        busy.enter_context(server.queue.seat("another model", 0, lambda place: None))
        with calling(server, route) as staying:
            with calling(server, route):
                wait_until(lambda: len(server.queue) == 3)
            wait_until(lambda: len(server.queue) == 2)
            busy.close()
            assert b'"length"' in staying.getresponse().read()


def test_hanging_up_stops_a_run_that_is_computing(server, monkeypatch):
    fed, feed, go_on = [], Run.feed, threading.Event()

    def held(run):
        fed.append(run)
        go_on.wait()
        return feed(run)

    monkeypatch.setattr(Run, "feed", held)
    try:
        with calling(server, "call/run"):
            wait_until(lambda: fed)
        wait_until(lambda: fed[0].controls.stopped)
    finally:
        go_on.set()
    wait_until(lambda: len(server.queue) == 0)
    assert len(fed) == 1


def test_a_client_that_closes_each_finished_stream_loses_no_later_run(server):
    with closing(gradio_client.Client(server.url, verbose=False, analytics_enabled=False)) as client:
        assert [client.predict(REQUEST, api_name="/run")["lanes"][0]["finish"] for _ in range(5)] == ["length"] * 5


def test_a_visitor_who_leaves_ends_the_reading_of_their_upload(server, monkeypatch):
    watches = []
    monkeypatch.setattr(
        uploads, "read_document", lambda data, name, abandoned: wait_until(watches.append(abandoned) or abandoned)
    )
    upload = {"name": "upload", "arguments": {"kind": "document", "name": "a.pdf", "content": "YQ=="}}
    body = {"data": upload, "component_id": server.page, "fn_name": "call", "session_hash": "a"}
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(
            "POST", "/gradio_api/component_server/", json.dumps(body), {"Content-Type": "application/json"}
        )
        assert not wait_until(lambda: watches)[0]()
    wait_until(watches[0])
