"""The OpenAI-compatible route, through the real client, on a server in this process."""

import contextlib
import dataclasses
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import torch
from conftest import DATA
from driver import wait_until

import kvdemo
from kvdemo.api.turns import Turns
from kvdemo.engine.decode import Run
from kvdemo.server.openai import endpoints, protocol, worker

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2


def user(text):
    return {"role": "user", "content": text}


@contextlib.contextmanager
def serving(chat, key=None, origins=()):
    with endpoints.listen("127.0.0.1", 0, key) as listener:
        server = endpoints.server_for(chat, key, origins)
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


def test_a_system_message_follows_the_document_which_is_never_compressed_again(client, cache, monkeypatch):
    monkeypatch.delattr("kvdemo.api.turns.compressed")
    n = len(cache.context_ids)
    for system, question, cached in [
        ("It is 9:01.", "When?", 0),
        ("It is 9:02.", "When?", 0),
        ("It is 9:02.", "Who?", 14),
    ]:
        reply = complete(client, [{"role": "developer", "content": system}, user(question)])
        ids = cache.model.tokenizer.encode(f"\n\n{system}\n\n{question}</s><|bot|>")
        assert reply.choices[0].message.content == cache.ask(ids, max_new_tokens=8).text
        assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
            n + len(ids),
            n + cached,
        )
    for first in ({"role": "system", "content": ""}, {"role": "assistant", "content": "How can I help?"}):
        assert complete(client, [first, user("When?")]).usage.prompt_tokens_details.cached_tokens == n


CLIENTS = json.loads((DATA / "clients.json").read_text())


@pytest.mark.parametrize("name", CLIENTS)
def test_each_clients_default_request_is_answered(name, client, cache, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_NEW_TOKENS", 6)  # a tiny model never ends its answer
    body, headers = CLIENTS[name]["body"], {key: value.strip() for key, value in CLIENTS[name]["headers"].items()}
    response = httpx2.post(f"{client.base_url}chat/completions", json=body, headers=headers, trust_env=False)
    assert response.status_code == 200 and '"error"' not in response.text
    if body.get("stream"):
        assert response.headers["content-type"].startswith("text/event-stream") and response.text.endswith("[DONE]\n\n")
        *_, last = (json.loads(line[6:]) for line in response.text.split("\n\n")[:-2] if '"choices": [{' in line)
    else:
        last = response.json()
        assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == len(cache.context_ids)
    assert last["choices"][0]["finish_reason"] in ("stop", "length")


def test_settings_that_ask_for_nothing_change_nothing(client, cache):
    unset = {
        "seed": -1,
        "top_k": -1,
        "min_p": 0,
        "cache_prompt": True,
        "store": True,
        "reasoning_effort": "none",
        "stop": [],
    }
    tools = [{"type": "function", "function": {"name": "day"}}]
    expected = cache.ask("When?", max_new_tokens=8).text
    for more in ({"extra_body": unset}, {"tools": tools}, {"tools": tools, "tool_choice": "none"}):
        assert complete(client, [user("When?")], **more).choices[0].message.content == expected
    assert client.completions.create(model="any", prompt="When?", max_tokens=8).choices[0].text == expected
    pieces = client.completions.create(model="any", prompt="When?", max_tokens=8, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == expected
    assert client.models.retrieve("any/name").id == cache.model.name


def test_the_penalties_are_openais(client, cache, stock):
    ids, written = cache.context_ids + cache.model.tokenizer.encode("\nWhen?</s><|bot|>"), []
    for _ in range(30):
        counts = torch.bincount(torch.tensor(written, dtype=torch.long), minlength=cache.model.vocabulary)
        logits = stock()(torch.tensor([ids + written])).logits[0, -1]
        written.append(int((logits - 0.5 * counts - 1.5 * (counts > 0)).argmax()))
    full, settings = kvdemo.compress(cache.model, CONTEXT, "full"), {"max_new_tokens": 30, "ignore_eos": True}
    penalties = {"frequency_penalty": 0.5, "presence_penalty": 1.5}
    assert full.ask("When?", **settings, **penalties).token_ids == written != full.ask("When?", **settings).token_ids
    reply = complete(client, [user("When?")], max_tokens=30, **penalties)
    assert reply.choices[0].message.content == cache.ask("When?", max_new_tokens=30, **penalties).text


@pytest.mark.parametrize("length", [{"max_tokens": 8192}, {"max_tokens": None}])
@pytest.mark.parametrize(("name", "memory"), [("kvzip", None), ("streaming_llm", 0.01)])
def test_a_length_is_a_ceiling(name, memory, length, tiny):
    model = dataclasses.replace(tiny(), max_positions=200, eos=frozenset())
    chat = kvdemo.start_chat(model, name, memory_mb=memory) if memory else kvdemo.compress(model, CONTEXT, name).chat()
    with serving(chat) as client:
        reply = complete(client, [user("hi")], **length)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 200)


def test_a_stream_starts_before_the_reading_and_is_kept_alive(client, monkeypatch):
    heard, begin = threading.Event(), Turns.begin

    def slowly(*arguments):
        assert heard.wait(60)
        return (yield from begin(*arguments))

    monkeypatch.setattr(Turns, "begin", slowly)
    monkeypatch.setattr(endpoints, "KEEP_ALIVE_SECONDS", 0.01)
    body = {"messages": [user("When?")], "stream": True, "max_tokens": 2}
    with httpx2.stream("POST", f"{client.base_url}chat/completions", json=body, trust_env=False) as response:
        lines = response.iter_lines()
        assert response.status_code == 200 and ": keep-alive" in lines
        heard.set()
        assert "data: [DONE]" in lines


def test_another_answer_does_not_read_a_long_question_again(client, cache):
    question = [user("Is it this? " * 30)]
    first, again = complete(client, question), complete(client, question)
    assert again.usage.prompt_tokens - again.usage.prompt_tokens_details.cached_tokens == 1
    assert (
        first.choices[0].message.content
        == again.choices[0].message.content
        == cache.ask(question, max_new_tokens=8).text
    )


def test_each_request_logs_one_line_without_its_content(client, cache, caplog):
    with caplog.at_level("INFO", endpoints.log.name):
        complete(client, [user("Secret?")], max_tokens=3)
        response = httpx2.post(f"{client.base_url}chat/completions", content=b'{"Secret\\ud83d": 1}', trust_env=False)
    answered, refused = (record.getMessage() for record in caplog.records if record.name == endpoints.log.name)
    assert f"{len(cache.context_ids)} reused, 10 read, 3 written" in answered and "MB held" in answered
    assert response.status_code == 400 and "400" in refused and "Secret" not in answered + refused


def test_only_the_origins_that_the_owner_allows_may_call(cache):
    with pytest.raises(kvdemo.RequestError, match="any web page could read"):
        endpoints.read_origins(["null"], None)
    with serving(cache.chat(), origins=endpoints.read_origins(["app://Notes.example/"], None)) as client:
        url, ours = f"{client.base_url}models", {"Origin": "app://notes.example", "Sec-Fetch-Site": "cross-site"}
        asking = httpx2.options(url, headers=ours | {"Access-Control-Request-Method": "POST"}, trust_env=False)
        for response in (asking, httpx2.get(url, headers=ours, trust_env=False)):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ours["Origin"])
        for headers in (ours | {"Origin": "https://example.com"}, {"Sec-Fetch-Site": "cross-site"}):
            assert httpx2.get(url, headers=headers, trust_env=False).status_code == 403


def test_a_new_server_goes_on_with_a_conversation_past_the_models_limit(tiny):
    model, messages = dataclasses.replace(tiny(), max_positions=200), [{"role": "system", "content": "Be brief."}]
    for turn in range(12):
        messages += [user(f"Question {turn}, which is a long one?"), {"role": "assistant", "content": "An answer."}]
    with serving(kvdemo.compress(model, CONTEXT, "streaming_llm", 0.8).chat(0.02)) as client:
        assert complete(client, [*messages, user("And?")]).usage.prompt_tokens > 3 * 200


def test_clients_share_the_batch_and_never_see_each_other(client, cache, monkeypatch):
    together, arrived = [], threading.Barrier(6)
    monkeypatch.setattr(
        "kvdemo.engine.timer.Timing.add_step", lambda self, seconds, mode, kernel, others: together.append(others)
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
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "tool calls", "unsupported_parameter"),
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
    monkeypatch.setattr(endpoints, "MOST_BODY_BYTES", 100)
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
        endpoints.listen("0.0.0.0", 0, None)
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
