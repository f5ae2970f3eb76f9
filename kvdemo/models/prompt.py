"""A request's text as ids, checked against the model before any work is done."""

from dataclasses import dataclass

from kvdemo.errors import RequestError
from kvdemo.io.image import read_picture
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.catalogue import VISION_MODEL
from kvdemo.models.model import Model
from kvdemo.models.tokenizer import Template, Tokenizer
from kvdemo.models.vision import Picture
from kvdemo.schema.request import Request

PIECE = 4096  # characters that are tokenised at a time to size up a long text
CUT_TOKENS = 64  # allowed for each cut between pieces, which can break one long token into many
TAIL = 64  # characters that can change how the text after them is encoded


@dataclass(frozen=True)
class Prompt:
    context: list[int]  # pruned
    question: list[int]  # read after pruning; never empty
    opening: int  # how many of the context's tokens are the template's
    closing: list[int]  # the template's close
    picture: Picture | None = None

    @property
    def length(self) -> int:
        return len(self.context) + len(self.question)


def check_fits(model: Model, prompt: Prompt, steps: int, forced_ids: list[int] | None, max_tokens: int) -> None:
    """Refuse ids that the model lacks, and a prompt that leaves no room for `steps` new tokens."""
    for name, ids in (("context", prompt.context), ("question", prompt.question), ("forced_ids", forced_ids)):
        if ids and not 0 <= min(ids) <= max(ids) < model.vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"The id {wrong} in the {name} is outside the vocabulary, 0 to {model.vocabulary - 1}.")
    limit = min(model.max_positions, max_tokens)
    if (total := prompt.length + steps) > limit:
        raise RequestError(
            f"Too many tokens: {prompt.length} in the prompt and {steps} new ones make {total}, "
            f"and {_state_limit(model, limit)}. Shorten the context or ask for fewer new tokens."
        )


def encode(model: Model, request: Request, max_tokens: int = MAX_TOKENS) -> Prompt:
    """The prompt may be over the limit, so that it can be counted. Only a text far past it is refused."""
    tokenizer = model.tokenizer
    template, picture = _template(model, request)
    question = "\n" + request.question.lstrip("\n") if request.question.strip("\n") else ""
    if request.context_ids is None and not (request.context or picture):
        question = question.removeprefix("\n")  # nothing to join it to
    # Of a text that ids replace, only the end matters.
    written = request.context if request.context_ids is None else request.context[-TAIL:]
    question = question if request.question_ids is None else question[-TAIL:]
    for name, part in (("context", written), ("question", question), ("answer prefix", request.answer_prefix)):
        refuse_huge(model, name, part, min(model.max_positions, max_tokens))

    text = _Writer(tokenizer)
    context = [*template.opening_ids, *text.start(template.opening, written)]
    asked = text.add(question, literal=True)
    rest = [*text.add(template.closing), *template.closing_ids]
    if template.closing_ids:
        text = _Writer(tokenizer)
    prefix = text.add(request.answer_prefix, literal=True)

    if request.context_ids is not None:
        context = request.context_ids
        if not question:
            rest = []
        if picture and model.vision:
            found = model.vision.find(context)
            if len(found) != len(picture.positions):
                raise RequestError(f"context_ids has {len(found)} image tokens; the picture {len(picture.positions)}.")
            picture = Picture(picture.pixels, found, picture.seen)
    if request.question_ids is not None:
        asked, rest = request.question_ids, []
    following = [*rest, *prefix]
    context, following = (context + asked, following) if request.question_visible else (context, asked + following)
    if not following:
        if not context:
            raise RequestError("The prompt has no tokens.")
        context, following = context[:-1], context[-1:]
    if picture and picture.positions and picture.positions[-1] >= len(context):
        raise RequestError("A picture needs a question or some text after it.")

    opening = [*template.opening_ids, *tokenizer.encode(template.opening)]
    opened = _shared_length(opening, context)
    opened = min(opened, picture.positions[0]) if picture else opened if opened >= len(opening) - 1 else 0
    closing = [*tokenizer.encode(template.closing), *template.closing_ids]
    return Prompt(context, following, opened, closing, picture)


def refuse_huge(model: Model, name: str, text: str, limit: int) -> None:
    """Tokenising takes hundreds of bytes a token, so count piece by piece, and give up at twice the limit."""
    if len(text) <= PIECE:
        return
    tokens = 0
    for start in range(0, len(text), PIECE):
        tokens += max(0, len(model.tokenizer.encode(text[start : start + PIECE], literal=True)) - CUT_TOKENS)
        if tokens > 2 * limit:
            raise RequestError(
                f"Too many tokens: the {name} alone has over {2 * limit}, and {_state_limit(model, limit)}. Shorten it."
            )


def _state_limit(model: Model, limit: int) -> str:
    return f"the limit of {model.name} is {limit}" if limit == model.max_positions else f"the limit here is {limit}"


def _template(model: Model, request: Request) -> tuple[Template, Picture | None]:
    if request.image and not model.vision:
        raise RequestError(
            f"{model.name} is a text model and cannot read a picture. "
            f"Remove the picture, or choose a vision model such as {VISION_MODEL}."
        )
    if model.vision:
        return model.vision.template(read_picture(request.image) if request.image else None)
    return model.tokenizer.template, None


def _shared_length(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class _Writer:
    """Encodes a prompt piece by piece, as it would encode whole wherever the cut allows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._before = ""

    def start(self, opening: str, context: str) -> list[int]:
        if self._tokenizer.spells_special(context):
            return self.add(opening) + self.add(context, literal=True)
        return self.add(opening + context)

    def add(self, text: str, literal: bool = False) -> list[int]:
        if not text:
            return []
        before, self._before = self._before, (self._before + text)[-TAIL:]
        if literal and self._tokenizer.spells_special(text):
            return self._tokenizer.encode(text, literal=True)
        # On its own, a piece would get SentencePiece's leading space.
        head, whole = self._tokenizer.encode(before), self._tokenizer.encode(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else self._tokenizer.encode(text)
