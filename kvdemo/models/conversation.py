"""The ids of a conversation about a document, which stands at the start of the first user message.

The document is compressed already, so nothing can be put before it. What a template would put there, which is a
conversation's system prompt and its tools, goes between the document and the first question instead.
"""

import difflib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvdemo.errors import RequestError
from kvdemo.models.chat_template import MARKER, ChatTemplate, Template
from kvdemo.models.model import Model
from kvdemo.models.prompt import after_context, encode_question, frame, shared_length
from kvdemo.models.writer import TAIL, Writer
from kvdemo.schema.messages import Message

_HIDDEN = "KVDEMOTURN{}TEXT"  # stands for a text that spells a special token, so that it stays text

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
    context: list[int]  # the document's ids. In a chat with no document, those of the template's opening.
    protected: int  # how many of them are a system prompt
    instructions: list[int]  # the conversation's system prompt, where it has to follow the document
    following: list[int]

    @property
    def ids(self) -> list[int]:
        return self.context + self.instructions + self.following


def encode_conversation(
    model: Model,
    document: Document,
    messages: list[Message],
    settings: dict[str, Any],
    prefix: str,
    held: Iterable[list[int]] = (),
) -> Encoded:
    """`settings` go to the chat template. The next answer starts with `prefix`.

    A saved chat may hold the document behind its own system prompt. `held` are the ids of such caches.
    """
    if not any(message["role"] == "user" for message in messages):
        raise RequestError("The conversation has no message from the user. Give one.")
    system = [{"role": "system", "content": document.system}] * (document.system is not None)
    given = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    turns, texts = messages[len(given) :], [(message["content"] or "").strip() for message in given]
    instructions = "\n\n".join(text for text in texts if text and text != (document.system or "").strip())
    if not (chat := (model.vision or model.tokenizer).chat):
        ids, tail = _instructions(model, document, instructions)
        following = _without_template(model, replace(document, tail=tail), turns, settings, prefix, bool(ids))
        return Encoded(document.ids, document.protected, ids, following)

    renderer, start = _Renderer(model, chat, document.picture), list(frame(model, None, False).opening_ids)
    in_order = messages if given else system + messages  # as the template would have them
    if document.empty:
        ids = start + _encode(Writer(model.tokenizer), [*renderer.whole(in_order, settings), (prefix, True)])
        opening = renderer.around_document(in_order, settings)[0]
        opened = shared_length(start + _encode(Writer(model.tokenizer), opening), ids[:-1])
        return Encoded(ids[:opened], opened, [], ids[opened:])

    alone: list[Message] = [*system, {"role": "user", "content": ""}]
    usual_opening = renderer.around_document(alone, {})[0]
    for ids in held:
        opening, rest = renderer.around_document(in_order, settings)
        old, new = (start + _encode(Writer(model.tokenizer), pieces) for pieces in (usual_opening, opening))
        shared = shared_length(old, document.ids)  # the opening's last token can have merged with the text's first
        if ids == (new := new[: len(new) - (len(old) - shared)]) + document.ids[shared:]:
            return Encoded(ids, len(new), [], _encode(Writer(model.tokenizer, document.tail), [*rest, (prefix, True)]))

    turns = (
        turns if turns[0]["role"] == "user" else alone[-1:] + turns
    )  # such as a greeting, which follows the document
    opening, rest = renderer.around_document(system + turns, settings)
    if opening != renderer.around_document(system + turns[:1], settings)[0]:
        raise RequestError(
            "In a longer conversation, this model's chat template changes the text before the context, "
            "which is already compressed. Use ask, or put the system prompt in the context."
        )
    instructions = "\n\n".join(filter(None, [instructions, _added(model, usual_opening, opening)]))
    ids, tail = _instructions(model, document, instructions)
    following = _encode(Writer(model.tokenizer, tail), [*rest, (prefix, True)])
    return Encoded(document.ids, document.protected, ids, following)


def _instructions(model: Model, document: Document, text: str) -> tuple[list[int], str]:
    """The ids of a system prompt behind the document, and how the text then ends. A question adds one more newline."""
    writer = Writer(model.tokenizer, document.tail)
    return writer.add("\n\n" * (not document.empty) + text + "\n", literal=True) if text else [], writer.before


def _added(model: Model, plain: Pieces, changed: Pieces) -> str:
    """The lines that tools or settings add to the template's opening, without the template's special tokens."""
    before, after = (
        "".join(text if literal else model.tokenizer.special.sub("\n", text) for text, literal in pieces).split("\n")
        for pieces in (plain, changed)
    )
    edits = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return "\n".join(line for kind, _, _, start, stop in edits if kind != "equal" for line in after[start:stop]).strip()


def _encode(text: Writer, pieces: Pieces) -> list[int]:
    return [token for piece, literal in pieces for token in text.add(piece, literal)]


@dataclass(frozen=True)
class _Renderer:
    model: Model
    chat: ChatTemplate
    picture: bool

    def whole(self, messages: list[Message], settings: dict[str, Any], marked: int | None = None) -> Pieces:
        """Whatever spells a special token is kept from the template, in any field, so that it stays text."""
        hidden: dict[str, int] = {}
        risky = re.compile(f"KVDEMO|{self.model.tokenizer.special.pattern}")

        def placeholder(text: str) -> str:
            return _HIDDEN.format(hidden.setdefault(text, len(hidden)))

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return risky.sub(lambda found: placeholder(found[0]), value)
            if isinstance(value, dict):
                return {hide(key): hide(item) for key, item in value.items()}
            return list(map(hide, value)) if isinstance(value, list | tuple) else value

        shown = []
        for number, message in enumerate(messages):
            text = message["content"]
            text = placeholder(text) if text and risky.search(text) else text
            shown.append(hide(message | {"content": None}) | {"content": MARKER + text if number == marked else text})
        rendered = self.chat.render(shown, self.picture, hide(settings))
        last = shown[-1]["content"] or ""
        if shown[-1]["role"] == "user" and last.removeprefix(MARKER).strip() not in rendered:
            raise RequestError("This model's chat template has no place for a second turn. Use ask.")
        pieces, texts = enumerate(re.split(_HIDDEN.format(r"(\d+)"), rendered, flags=re.IGNORECASE)), list(hidden)
        return [(texts[int(piece)], True) if number % 2 else (piece, False) for number, piece in pieces]

    def around_document(self, messages: list[Message], settings: dict[str, Any]) -> tuple[Pieces, Pieces]:
        """What stands before the start of the first user message, and what follows from there."""
        first = next(at for at, message in enumerate(messages) if message["role"] == "user")
        question = messages[first] | {"content": after_context(messages[first]["content"] or "")}
        pieces = self.whole([*messages[:first], question, *messages[first + 1 :]], settings, first)
        for at, (text, literal) in enumerate(pieces):
            before, found, after = text.partition(MARKER)
            if found and not literal:
                return [*pieces[:at], (before, False)], [(after, False), *pieces[at + 1 :]]
        raise RequestError("In a longer conversation, this model's chat template changes the text before the context.")


def _without_template(
    model: Model, document: Document, messages: list[Message], settings: dict[str, Any], prefix: str, instructed: bool
) -> list[int]:
    """Each question is framed as the first was, or else starts a new line."""
    roles = [message["role"] for message in messages]
    if settings.get("tools") or roles != list(itertools.islice(itertools.cycle(["user", "assistant"]), len(roles) | 1)):
        raise RequestError(
            f"{model.name} has no chat template, so it takes no tools, a system message must come first, and the "
            "user and the assistant must take turns."
        )
    template: Template = frame(model, None, False)
    tokenizer, tail, ids, texts = model.tokenizer, document.tail, list[int](), [m["content"] or "" for m in messages]
    framed = bool(template.closing or template.closing_ids)
    for number, (question, answer) in enumerate(zip(texts[::2], [*texts[1::2], prefix], strict=True)):
        if number and framed:
            ids += [*filter(None, [tokenizer.eos]), *template.opening_ids, *tokenizer.encode(template.opening)]
            tail = template.opening
        elif number or instructed or not document.empty:
            question = after_context(question)
        ids += [token for part in encode_question(model, template, tail, question, answer) for token in part]
        tail = (question + answer)[-TAIL:]
    return ids
