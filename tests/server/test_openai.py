"""The OpenAI-compatible route, through the real client, on a server in this process."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from driver import wait_until

import kvdemo
from kvdemo.engine.decode import Run
from kvdemo.server.openai import app, worker

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2


def user(text):
    return {"role": "user", "content": text}


@contextlib.contextmanager
def serving(chat, key=None):
    with app.listen("127.0.0.1", 0, key) as listener:
        server = app.server_for(chat, key)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield openai.OpenAI(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key=key or "none", max_retries=0
            )
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def cache(tiny):
    return kvdemo.compress(tiny(), CONTEXT, "kvzip")


@pytest.fixture
def client(cache):
    with serving(cache.chat()) as client:
        yield client


def complete(client, messages, **settings):
    return client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 8} | settings)


def test_it_answers_as_a_chat_does_streamed_or_not(client, cache):
    expected = cache.chat().ask("When?", max_new_tokens=8)
    reply = complete(client, [user([{"type": "text", "text": "When?"}])], n=1, presence_penalty=0, user="me")
    type(reply).model_validate(reply.to_dict())
    [choice], [model] = reply.choices, client.models.list().data
    assert (choice.message.content, choice.finish_reason, reply.model) == (expected.text, "length", model.id)
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
        8,
        len(cache.context_ids),
    )

    *chunks, last = complete(client, [user("When?")], stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], reply.usage)
    [stopped] = complete(client, [user("When?")], stop=expected.text[2:4]).choices
    assert (stopped.message.content, stopped.finish_reason) == (expected.text.split(expected.text[2:4])[0], "stop")


def test_only_new_turns_are_read_and_an_edit_goes_back_to_the_last_that_holds(client, cache):
    messages, unread = [], []
    for turn in range(5):
        messages.append(user(f"Question {turn}?"))
        usage = (reply := complete(client, messages)).usage
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        unread.append(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens)
    assert max(unread) < 80 < usage.prompt_tokens - len(cache.context_ids)
    edited = complete(client, [*messages[:6], user("Another?")])
    assert edited.choices[0].message.content == cache.ask([*messages[:6], user("Another?")], max_new_tokens=8).text
    assert edited.usage.prompt_tokens - edited.usage.prompt_tokens_details.cached_tokens < 80


def test_a_system_message_is_heeded_and_the_document_is_compressed_for_it_once(client, cache):
    expected = kvdemo.compress(cache.model, CONTEXT, "kvzip", system="Be brief.")
    for question, cached in (("When?", 0), ("Where?", len(expected.context_ids))):
        reply = complete(client, [{"role": "developer", "content": "Be brief."}, user(question)])
        assert reply.choices[0].message.content == expected.ask(question, max_new_tokens=8).text
        assert reply.usage.prompt_tokens_details.cached_tokens == cached


def test_clients_share_the_batch_and_never_see_each_other(client, cache, monkeypatch):
    together, arrived = [], threading.Barrier(6)
    monkeypatch.setattr(
        "kvdemo.engine.timer.Timing.add_step", lambda self, seconds, mode, others: together.append(others)
    )
    questions = [f"Is it number {number}?" for number in range(6)]

    def ask(question):
        arrived.wait()
        return complete(client, [user(question)], max_tokens=200).choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, questions))
    assert max(together) > 0
    assert answers == [cache.ask(question, max_new_tokens=200).text for question in questions]


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_ends_its_work(stream, client, cache, monkeypatch):
    runs, advance, left = [], Run.advance, threading.Event()

    def held(run, output):
        runs.append(run)
        if run.index == 2:
            assert left.wait(60) and wait_until(lambda: run.controls.stopped)
        return advance(run, output)

    monkeypatch.setattr(Run, "advance", held)
    body = json.dumps({"messages": [user("When?")], "stream": stream, "max_tokens": 500})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: len(runs) == 3)
    left.set()
    assert complete(client, [user("Next?")], max_tokens=2).usage.completion_tokens == 2 and runs[0].index == 3


@pytest.mark.parametrize("stream", [False, True])
def test_what_it_does_not_support_gets_the_apis_own_error(stream, client):
    picture = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    for settings, words, code in [
        ({"tools": [{"type": "function", "function": {"name": "day"}}]}, "tool calls", "unsupported_parameter"),
        ({"n": 2}, "'n'", "unsupported_parameter"),
        ({"logprobs": True}, "logprobs", "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, "response_format", "unsupported_parameter"),
        ({"extra_body": {"min_p": 0.1}}, "min_p", "unsupported_parameter"),
        ({"messages": [picture]}, "must be text", None),
        ({"messages": []}, "one or more", None),
        ({"temperature": -1}, "temperature", None),
        ({"messages": [user("word " * 900)]}, "Too many tokens", "context_length_exceeded"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            complete(client, **{"messages": [user("When?")], "stream": stream} | settings)
        assert (refusal.value.code, refusal.value.type) == (code, "invalid_request_error")


def test_pages_strangers_and_huge_bodies_are_refused(client, cache, monkeypatch):
    url = f"{client.base_url}chat/completions"
    monkeypatch.setattr(app, "MOST_BODY_BYTES", 100)
    for status, settings in [
        (403, {"headers": {"Origin": "https://example.com"}}),
        (403, {"headers": {"Host": "example.com"}}),
        (413, {"content": b" " * 101}),
        (400, {"content": b"{"}),
    ]:
        response = httpx2.post(url, trust_env=False, **settings)
        assert response.status_code == status and response.json()["error"]["message"]
    with pytest.raises(openai.NotFoundError, match="There are POST"):
        client.embeddings.create(model="any", input="text")
    with pytest.raises(kvdemo.RequestError, match="KVDEMO_API_KEY"):
        app.listen("0.0.0.0", 0, None)
    with serving(cache.chat(), "secret") as keyed:
        assert keyed.models.list().data
        with pytest.raises(openai.AuthenticationError):
            keyed.with_options(api_key="wrong").models.list()


def test_a_saved_chat_goes_on_within_its_memory_and_old_turns_are_let_go(tiny, monkeypatch):
    monkeypatch.setattr(worker, "MOST_BYTES", 1)
    chat = kvdemo.compress(tiny(), CONTEXT, "h2o").chat(0.02)
    chat.ask("First?", max_new_tokens=4)
    with serving(chat) as client:
        first, _, again = (complete(client, [user(text)]) for text in ("Second?", "Other?", "Second?"))
    assert (
        first.choices[0].message.content
        == again.choices[0].message.content
        == chat.ask("Second?", max_new_tokens=8).text
    )
