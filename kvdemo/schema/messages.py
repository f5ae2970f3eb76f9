"""What a kept cache or a chat is asked: messages, and the settings that go with them."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from kvdemo.errors import RequestError, brief
from kvdemo.limits import MAX_MESSAGES, MAX_STOP_CHARACTERS, MAX_STOPS
from kvdemo.schema.request import Query, check_text
from kvdemo.validation import as_list, option, record

Message = dict[str, Any]  # as transformers' chat templates take it. Its content is a text or None.


@record(kw_only=True, noun="keyword")
class Asked(Query):
    stop: list[str] | None = None
    top_k: int = option(0, low=0)
    repetition_penalty: float = option(1.0, low=0.01, high=100)
    presence_penalty: float = option(0.0, low=-2, high=2)
    frequency_penalty: float = option(0.0, low=-2, high=2)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _read_one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else as_list(stop)

    def __post_init__(self) -> None:
        Query.__post_init__(self)
        stops = self.stop or []
        if len(stops) > MAX_STOPS or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in stops):
            raise RequestError(f"stop takes up to {MAX_STOPS} texts of 1 to {MAX_STOP_CHARACTERS} characters.")

    @property
    def template_settings(self) -> dict[str, Any]:
        return (self.chat_template_kwargs or {}) | ({"tools": self.tools} if self.tools else {})


def is_conversation(question: Any) -> bool:
    return isinstance(question, list | tuple) and bool(question) and isinstance(question[0], Mapping)


def read_messages(question: Any) -> list[Message]:
    """Checked copies, from a text or a list of messages."""
    if isinstance(question, str):
        return [{"role": "user", "content": check_text(question, "question")}]
    if not is_conversation(question):
        raise RequestError(f"A chat takes one question at a time, as a text or as messages, not {brief(question)}.")
    if len(question) > MAX_MESSAGES:
        raise RequestError(f"There are {len(question):,} messages; the limit is {MAX_MESSAGES:,}.")
    return [_read_message(message, number) for number, message in enumerate(question, 1)]


def _read_message(message: Any, number: int) -> Message:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise RequestError(f"Message {number} must be an object with a role and a content, not {brief(message)}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
        raise RequestError(f"The content of message {number} must be text, not {brief(content)}.")
    try:
        copy: Message = json.loads(check_text(json.dumps(dict(message), ensure_ascii=False), f"message {number}"))
    except (TypeError, RecursionError):
        raise RequestError(f"Message {number} must hold only what JSON can.") from None
    return copy | {"content": content}
