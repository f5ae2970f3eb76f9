"""A model's chat template: the text around one question, and whole conversations."""

import inspect
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from kvdemo.errors import RequestError, brief
from kvdemo.schema.messages import Message

THINKING = "enable_thinking"  # off unless it is asked for, so that short answers are answers
MARKER = "KVDEMOUSERTEXT"  # stands for a text that the template must not see
TEMPLATE_DATE = datetime(2024, 7, 26)  # the one that Llama 3's templates fall back on
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


def with_fixed_date(chat_template: str | dict[str, str]) -> str:
    """A chat template with one date wherever it asks for today's, so that a replay is the same on any day."""
    source = chat_template if isinstance(chat_template, str) else chat_template["default"]
    return _TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call["format"])), source)


@dataclass(frozen=True)
class Template:
    """What stands around the user's text. Ids come before the text of the opening, and after that of the close."""

    opening: str = ""
    closing: str = ""
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()


class ChatTemplate:
    def __init__(self, owner: Any, source: str | dict[str, str], parts: bool = False) -> None:
        """`owner` is a tokenizer or a processor. A vision model's messages are lists of `parts`."""
        self._owner, self._source, self._parts = owner, with_fixed_date(source), parts
        self._with_tools = with_fixed_date(source.get("tool_use", source)) if isinstance(source, dict) else self._source
        self.can_think, self.takes_tools = THINKING in self._source, "tools" in self._with_tools
        self._parts = parts or MARKER not in self.render([{"role": "user", "content": MARKER}])

    def render(self, messages: list[Message], picture: bool = False, settings: dict[str, Any] | None = None) -> str:
        """A conversation, up to where the model's next answer begins. The picture opens the first user message."""
        settings = ({THINKING: False} if self.can_think else {}) | (settings or {})
        source = self._with_tools if "tools" in settings else self._source
        if "tools" in settings and not self.takes_tools:
            raise RequestError("The model's chat template has no place for tools.")
        reserved = {*inspect.signature(self._owner.apply_chat_template).parameters, "messages"} - {"tools", "documents"}
        for name in reserved & settings.keys():
            raise RequestError(f"chat_template_kwargs cannot set {name}, which is not the template's to read.")
        roles, shown = [message["role"] for message in messages], []
        for number, message in enumerate(messages):
            image = [{"type": "image"}] * (picture and number == roles.index("user"))
            parts = [*image, {"type": "text", "text": message["content"] or ""}]
            shown.append(message | {"content": parts} if self._parts else message)
        try:
            return self._owner.apply_chat_template(
                shown, chat_template=source, tokenize=False, add_generation_prompt=True, **settings
            )
        except (TemplateError, TypeError, ValueError) as error:
            what = "this conversation" + " with a system prompt" * ("system" in roles)
            raise RequestError(f"The model's chat template refuses {what}: {brief(str(error), 200)}.") from None

    def frame(self, system: str | None, picture: bool = False, thinking: bool = False) -> Template:
        messages = [{"role": "system", "content": system}] * (system is not None) + [
            {"role": "user", "content": MARKER}
        ]
        text = self.render(messages, picture, {THINKING: thinking} if self.can_think else {})
        if system is not None and (text.count(MARKER) != 1 or system.strip() not in text):
            raise RequestError("The model's chat template has no place for a system prompt. Put it in the context.")
        if text.count(MARKER) != 1:
            raise RequestError("The model's chat template must write the user's text exactly once, and does not.")
        opening, closing = text.split(MARKER)
        return Template(opening, closing)
