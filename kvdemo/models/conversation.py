"""The ids that follow a context in a conversation about it."""

import re

from kvdemo.errors import RequestError
from kvdemo.models.chat_template import MARKER, ChatTemplate, Template, Turn
from kvdemo.models.model import Model
from kvdemo.models.prompt import after_context, encode_question, frame, shown_system
from kvdemo.models.writer import TAIL, Writer

_HIDDEN = "KVDEMOTURN{}TEXT"  # stands for a turn that spells a special token, so that it stays text


def encode_turns(
    model: Model, system: str | None, picture: bool, tail: str, turns: list[Turn], prefix: str
) -> list[int]:
    """The first turn's text follows the context, whose text ends in `tail`. The next answer starts with `prefix`."""
    turns = [Turn("user", after_context(turns[0].text)), *turns[1:]]
    if chat := (model.vision or model.tokenizer).chat:
        text = Writer(model.tokenizer, tail)
        pieces = _rendered(model, chat, shown_system(model, system), picture, turns)
        return [token for piece, literal in (*pieces, (prefix, True)) for token in text.add(piece, literal)]
    return _in_sequence(model, frame(model, None, False), tail, turns, prefix)


def _rendered(
    model: Model, chat: ChatTemplate, system: str | None, picture: bool, turns: list[Turn]
) -> list[tuple[str, bool]]:
    """The template's text from the context's end on, in pieces, each with whether it is a turn's own text."""
    shown = [
        Turn(role, _HIDDEN.format(number) if model.tokenizer.spells_special(text) or "KVDEMO" in text else text)
        for number, (role, text) in enumerate(turns)
    ]
    shown[0] = Turn("user", MARKER + shown[0].text)
    opening, _, rest = chat.render(system, shown, picture).partition(MARKER)
    if opening != chat.frame(system, picture).opening:
        raise RequestError(
            "In a longer conversation, this model's chat template changes the text before the context, "
            "which is already compressed. Use ask, or put the system prompt in the context."
        )
    if shown[-1].text.removeprefix(MARKER).strip() not in rest:
        raise RequestError("This model's chat template has no place for a second turn. Use ask.")
    pieces = re.split(_HIDDEN.format(r"(\d+)"), rest)
    return [(turns[int(piece)].text, True) if number % 2 else (piece, False) for number, piece in enumerate(pieces)]


def _in_sequence(model: Model, template: Template, tail: str, turns: list[Turn], prefix: str) -> list[int]:
    """Without a chat template, each question is framed as the first was, or else starts a new line."""
    tokenizer, ids = model.tokenizer, list[int]()
    framed = bool(template.closing or template.closing_ids)
    answers = [turn.text for turn in turns[1::2]] + [prefix]
    for number, (turn, answer) in enumerate(zip(turns[::2], answers, strict=True)):
        question = turn.text
        if number and framed:
            ids += [*filter(None, [tokenizer.eos]), *template.opening_ids, *tokenizer.encode(template.opening)]
            tail = template.opening
        elif number:
            question = after_context(question)
        ids += [token for part in encode_question(model, template, tail, question, answer) for token in part]
        tail = (question + answer)[-TAIL:]
    return ids
