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
from kvdemo.validation import convert

PASSED_ON = ("temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop", "tools", "chat_template_kwargs")
LENGTHS = ("max_completion_tokens", "max_tokens")
READ = ("messages", "stream", "stream_options", "tool_choice", *LENGTHS, *PASSED_ON)
# They change nothing in an answer. There is one model, so any name means it.
LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# These are not supported, but for the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "service_tier": ("auto", "default"),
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
    fill: bool  # no length was asked for, so the answer may take what room is left
    stream: bool
    with_usage: bool


def read_order(body: Any, model: Model) -> Order:
    if not isinstance(body, dict):
        raise ApiError(400, f"The body must be a JSON object, not {brief(body)}.")
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        if name not in READ + LABELS and value not in NEUTRAL.get(name, ()):
            raise ApiError(
                400, f"kvdemo does not support {brief(name)} with this value.", "unsupported_parameter", name
            )
    choice = body.get("tool_choice", "auto")
    if choice != "none" and (body.get("tools") or choice != "auto"):
        message = (
            'kvdemo does not parse tool calls. With tool_choice "none", the model sees the tools and replies in text.'
        )
        raise ApiError(400, message, "unsupported_parameter", "tools")
    if not is_conversation(body.get("messages")):
        raise ApiError(400, "messages must be a list of one or more messages.", param="messages")
    messages = [
        own | {"role": "system"} if own["role"] == "developer" else own for own in read_messages(body["messages"])
    ]
    if messages[-1]["role"] == "assistant":
        raise ApiError(400, "The last message is the assistant's, and kvdemo does not continue one.", param="messages")
    lengths = [body[name] for name in LENGTHS if name in body]
    keywords = {"seed": secrets.randbits(63)} | {name: body[name] for name in PASSED_ON if name in body}
    asked = in_chat(model, keywords | {"max_new_tokens": lengths[0] if lengths else MAX_NEW_TOKENS})
    options = convert(body.get("stream_options", {}), dict[str, bool], "stream_options")
    stream = convert(body.get("stream", False), bool, "stream")
    return Order(messages, asked, not lengths, stream, options.get("include_usage", False))


@dataclass(frozen=True)
class Ending:
    finish: str  # as in a report
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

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
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str, ending: Ending) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": ending.reason}
        return vars(self) | {"object": "chat.completion", "choices": [choice], "usage": ending.usage}

    def chunk(self, delta: dict[str, str] | None, reason: str | None = None, **more: Any) -> str:
        """A server-sent event. Without a `delta` it has no choice."""
        choices = [] if delta is None else [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]
        return event(vars(self) | {"object": "chat.completion.chunk", "choices": choices, **more})


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
