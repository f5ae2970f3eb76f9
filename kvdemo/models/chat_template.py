"""A model's chat template: the text around one question, and whole conversations."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

from kvdemo.errors import RequestError, brief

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


class Turn(NamedTuple):
    role: Literal["user", "assistant"]
    text: str


class ChatTemplate:
    def __init__(self, owner: Any, source: str | dict[str, str], parts: bool = False) -> None:
        """`owner` is a tokenizer or a processor. A vision model's messages are lists of `parts`."""
        self._owner, self._source, self._parts = owner, with_fixed_date(source), parts
        self._settings = {"enable_thinking": False} if "enable_thinking" in self._source else {}
        self._parts = parts or MARKER not in self.render(None, [Turn("user", MARKER)])

    def render(self, system: str | None, turns: list[Turn], picture: bool = False) -> str:
        """A conversation, up to where the model's next answer begins. The picture opens the first turn."""
        messages: list[dict[str, Any]] = []
        for number, (role, text) in enumerate(turns if system is None else [("system", system), *turns]):
            shown = picture and number == (system is not None)
            parts = [{"type": "image"}] * shown + [{"type": "text", "text": text}]
            messages.append({"role": role, "content": parts if self._parts else text})
        try:
            return self._owner.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, add_generation_prompt=True, **self._settings
            )
        except TemplateError as error:
            what = "this conversation" if system is None else "this conversation with a system prompt"
            raise RequestError(f"The model's chat template refuses {what}: {brief(str(error), 200)}.") from None

    def frame(self, system: str | None, picture: bool = False) -> Template:
        text = self.render(system, [Turn("user", MARKER)], picture)
        if system is not None and (text.count(MARKER) != 1 or system.strip() not in text):
            raise RequestError("The model's chat template has no place for a system prompt. Put it in the context.")
        if text.count(MARKER) != 1:
            raise RequestError("The model's chat template must write the user's text exactly once, and does not.")
        opening, closing = text.split(MARKER)
        return Template(opening, closing)
