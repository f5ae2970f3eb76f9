"""The ids of a conversation about a document, which stands at the start of the first user message."""

import itertools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvdemo.errors import RequestError
from kvdemo.models.chat_template import MARKER, ChatTemplate, Template
from kvdemo.models.model import Model
from kvdemo.models.prompt import after_context, encode_question, frame, shared_length
from kvdemo.models.writer import TAIL, Writer
from kvdemo.schema.messages import Message

_HIDDEN = "KVDEMOTURN{}TEXT"  # stands for a message that spells a special token, so that it stays text

Pieces = list[tuple[str, bool]]  # of a template's text, each with whether it is a message's own


@dataclass(frozen=True)
class Document:
    """A compressed context, as a conversation needs to know it."""

    ids: list[int]  # with the template's opening
    system: str | None
    picture: bool
    tail: str  # the end of its text
    protected: int
    empty: bool  # it is only the opening


class Encoded(NamedTuple):
    context: list[int]  # the document's ids, unless the messages or settings change what stands before it
    protected: int
    following: list[int]


def encode_conversation(
    model: Model, document: Document, messages: list[Message], settings: dict[str, Any], prefix: str
) -> Encoded:
    """`settings` go to the chat template. The next answer starts with `prefix`."""
    if not any(message["role"] == "user" for message in messages):
        raise RequestError("The conversation has no message from the user. Give one.")
    system = [{"role": "system", "content": document.system}] * (document.system is not None)
    if not (chat := (model.vision or model.tokenizer).chat):
        messages = messages[len(system) :] if messages[: len(system)] == system else messages
        return Encoded(document.ids, document.protected, _without_template(model, document, messages, settings, prefix))
    messages = messages if messages[0]["role"] == "system" else system + messages
    first = next(at for at, message in enumerate(messages) if message["role"] == "user")
    renderer, start = _Renderer(model, chat, document.picture), list(frame(model, None, False).opening_ids)
    marked = [*messages[:first], messages[first] | {"content": after_context(messages[first]["content"] or "")}]
    opening, rest = renderer.around_document([*marked, *messages[first + 1 :]], first, settings)
    if document.empty:
        ids = start + _encode(Writer(model.tokenizer), [*renderer.whole(messages, settings), (prefix, True)])
        opened = shared_length(start + _encode(Writer(model.tokenizer), opening), ids[:-1])
        return Encoded(ids[:opened], opened, ids[opened:])
    if opening != renderer.around_document(marked, first, settings)[0]:
        raise RequestError(
            "In a longer conversation, this model's chat template changes the text before the context, "
            "which is already compressed. Use ask, or put the system prompt in the context."
        )
    following = _encode(Writer(model.tokenizer, document.tail), [*rest, (prefix, True)])
    own = renderer.around_document([*system, {"role": "user", "content": ""}], len(system), {})[0]
    if opening == own:
        return Encoded(document.ids, document.protected, following)
    old, new = (start + _encode(Writer(model.tokenizer), pieces) for pieces in (own, opening))
    shared = shared_length(old, document.ids)  # the opening's last token can have merged with the text's first
    if document.picture or shared < len(old) - 1:
        raise RequestError(
            "This system prompt, tool or setting changes the text before the context, and a context with a picture, or "
            "one given as ids, cannot be compressed again behind that. Give the system prompt to compress."
        )
    new = new[: len(new) - (len(old) - shared)]
    return Encoded(new + document.ids[shared:], len(new), following)


def _encode(text: Writer, pieces: Pieces) -> list[int]:
    return [token for piece, literal in pieces for token in text.add(piece, literal)]


@dataclass(frozen=True)
class _Renderer:
    model: Model
    chat: ChatTemplate
    picture: bool

    def whole(self, messages: list[Message], settings: dict[str, Any], marked: int | None = None) -> Pieces:
        shown = []
        for number, message in enumerate(messages):
            text = message["content"]
            if text and (self.model.tokenizer.spells_special(text) or "KVDEMO" in text):
                text = _HIDDEN.format(number)
            shown.append(message | {"content": MARKER + text if number == marked else text})
        rendered = self.chat.render(shown, self.picture, settings)
        last = shown[-1]["content"] or ""
        if shown[-1]["role"] == "user" and last.removeprefix(MARKER).strip() not in rendered:
            raise RequestError("This model's chat template has no place for a second turn. Use ask.")
        pieces = enumerate(re.split(_HIDDEN.format(r"(\d+)"), rendered))
        return [(messages[int(piece)]["content"], True) if number % 2 else (piece, False) for number, piece in pieces]

    def around_document(self, messages: list[Message], first: int, settings: dict[str, Any]) -> tuple[Pieces, Pieces]:
        pieces = self.whole(messages, settings, first)
        for at, (text, literal) in enumerate(pieces):
            before, found, after = text.partition(MARKER)
            if found and not literal:
                return [*pieces[:at], (before, False)], [(after, False), *pieces[at + 1 :]]
        raise RequestError("In a longer conversation, this model's chat template changes the text before the context.")


def _without_template(
    model: Model, document: Document, messages: list[Message], settings: dict[str, Any], prefix: str
) -> list[int]:
    """Each question is framed as the first was, or else starts a new line."""
    roles = [message["role"] for message in messages]
    if settings.get("tools") or roles != list(itertools.islice(itertools.cycle(["user", "assistant"]), len(roles) | 1)):
        raise RequestError(
            f"{model.name} has no chat template, so it takes no tools and no system message, and the user and the "
            "assistant must take turns."
        )
    template: Template = frame(model, None, False)
    tokenizer, tail, ids, texts = model.tokenizer, document.tail, list[int](), [m["content"] or "" for m in messages]
    framed = bool(template.closing or template.closing_ids)
    for number, (question, answer) in enumerate(zip(texts[::2], [*texts[1::2], prefix], strict=True)):
        if number and framed:
            ids += [*filter(None, [tokenizer.eos]), *template.opening_ids, *tokenizer.encode(template.opening)]
            tail = template.opening
        elif number or not document.empty:
            question = after_context(question)
        ids += [token for part in encode_question(model, template, tail, question, answer) for token in part]
        tail = (question + answer)[-TAIL:]
    return ids
