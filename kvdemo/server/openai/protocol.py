"""The API's requests, replies and errors, as JSON."""

import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from kvdemo.api.questions import in_chat
from kvdemo.errors import KVDemoError, RequestError, TooLong, brief, explain
from kvdemo.limits import MAX_NEW_TOKENS
from kvdemo.models.model import Model
from kvdemo.schema.messages import Asked, Message, is_conversation, read_messages
from kvdemo.validation import Whole, convert

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
PASSED_ON = ("temperature", "top_p", "top_k", "seed", "stop", "chat_template_kwargs", *PENALTIES)
LENGTHS = ("max_completion_tokens", "max_tokens")
READ = ("messages", "stream", "stream_options", "tools", "tool_choice", *LENGTHS, *PASSED_ON)
# They change nothing in an answer. There is one model, so any name means it.
LABELS = (
    *("model", "user", "metadata", "safety_identifier", "parallel_tool_calls", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive"),
)
# The values by which clients say that a setting is not set. llama.cpp's and vLLM's take -1 for that.
UNSET: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("seed", "top_k", *LENGTHS), (-1,)),
    **dict.fromkeys(("stop", "functions"), ([], "")),
    **dict.fromkeys(("min_p", "top_logprobs", "mirostat"), (0,)),
    **dict.fromkeys(("n", "best_of", "typical_p", "repeat_penalty"), (1,)),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, TooLong):
            return cls(400, str(error), "context_length_exceeded", "messages")
        status = 400 if isinstance(error, RequestError) else 500
        return cls(status, str(error) if isinstance(error, KVDemoError) else explain(error))


@dataclass(frozen=True)
class Order:
    messages: list[Message]
    asked: Asked
    stream: bool
    with_usage: bool


def read_order(body: Any, model: Model, legacy: bool = False) -> Order:
    """The `legacy` route, /v1/completions, has a prompt, which stands for one message from the user."""
    if not isinstance(body, dict):
        raise ApiError(400, f"The body must be a JSON object, not {brief(body)}.")
    if legacy:
        body = body | {"prompt": None, "messages": read_messages(convert(body.get("prompt"), str, "prompt"))}
    given = {name: value for name, value in body.items() if value is not None and value not in UNSET.get(name, ())}
    body = given | ({"top_k": 0} if body.get("top_k") == -1 else {})  # or the model's own would apply
    for name in body.keys() - {*READ, *LABELS}:
        raise ApiError(400, f"kvdemo does not support {brief(name)} with this value.", "unsupported_parameter", name)
    if (choice := body.get("tool_choice", "auto")) not in ("auto", "none"):
        message = "kvdemo does not parse tool calls, so it cannot require one. It always answers in text."
        raise ApiError(400, message, "unsupported_parameter", "tool_choice")
    if not is_conversation(body.get("messages")):
        raise ApiError(400, "messages must be a list of one or more messages.", param="messages")
    messages = [
        message | {"role": "system"} if message["role"] == "developer" else message
        for message in read_messages(body["messages"])
    ]
    if messages[-1]["role"] == "assistant":
        raise ApiError(400, "The last message is the assistant's, and kvdemo does not continue one.", param="messages")
    length = next((convert(body[name], Whole, name) for name in LENGTHS if name in body), MAX_NEW_TOKENS)
    if length < 1:
        raise ApiError(400, f"max_tokens must be at least 1, not {length}.", param="max_tokens")
    keywords = {"seed": secrets.randbits(63)} | {name: body[name] for name in PASSED_ON if name in body}
    # A model that is offered a tool may call it, and the client would get the call as text. So only tools that it
    # must not call are shown, and only to a template that has a place for them.
    if choice == "none" and (chat := (model.vision or model.tokenizer).chat) and chat.takes_tools:
        keywords["tools"] = body.get("tools")
    asked = in_chat(model, keywords | {"max_new_tokens": min(length, MAX_NEW_TOKENS)})
    options = convert(body.get("stream_options", {}), dict[str, bool], "stream_options")
    stream = convert(body.get("stream", False), bool, "stream")
    return Order(messages, asked, stream, options.get("include_usage", False))


@dataclass(frozen=True)
class Ending:
    finish: str  # as in a report
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    held_bytes: int  # of the conversation's cache
    remembered_bytes: int  # of all that the server keeps for later turns

    @property
    def reason(self) -> str:
        return "length" if self.finish == "length" else "stop"

    @property
    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


@dataclass(frozen=True)
class Reply:
    model: str
    legacy: bool  # whether it has the form of /v1/completions
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str, ending: Ending) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        return self._with("chat.completion", "message", message, ending.reason) | {"usage": ending.usage}

    def chunk(self, delta: dict[str, str] | None, reason: str | None = None, **more: Any) -> str:
        """A server-sent event. Without a `delta` it has no choice."""
        return event(self._with("chat.completion.chunk", "delta", delta, reason) | more)

    def _with(self, kind: str, name: str, message: dict[str, Any] | None, reason: str | None) -> dict[str, Any]:
        said = {"text": (message or {}).get("content", "")} if self.legacy else {name: message}
        choices = [] if message is None else [{"index": 0, **said, "logprobs": None, "finish_reason": reason}]
        kind = "text_completion" if self.legacy else kind
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
