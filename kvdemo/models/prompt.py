"""A request's text as ids, checked against the model before any work is done."""

from dataclasses import dataclass, replace

from kvdemo.errors import RequestError, TooLong
from kvdemo.io.image import read_picture
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.catalogue import VISION_MODEL
from kvdemo.models.chat_template import Template
from kvdemo.models.model import Model
from kvdemo.models.vision import Picture
from kvdemo.models.writer import TAIL, Writer
from kvdemo.schema.request import ContextSpec, Query, Request

PIECE = 4096  # characters that are tokenised at a time to size up a long text
CUT_TOKENS = 64  # allowed for each cut between pieces, which can break one long token into many
SYSTEM_MARKER = "KVDEMOSYSTEMTEXT"


@dataclass(frozen=True)
class Prompt:
    context: list[int]  # pruned
    question: list[int]  # read after pruning; empty only for a cache that is asked later
    opening: int  # how many of the context's tokens are the template's
    closing: list[int]  # the template's close
    picture: Picture | None = None
    protected: int = 0  # how many of the context's first tokens hold the user's system prompt
    tail: str = ""  # the end of the context's text, which can change how a question is encoded

    @property
    def length(self) -> int:
        """A question that is still to come counts as one token."""
        return len(self.context) + max(1, len(self.question))


def check_ids(model: Model, **named: list[int] | None) -> None:
    for name, ids in named.items():
        if ids and not 0 <= min(ids) <= max(ids) < model.vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"The id {wrong} in the {name} is outside the vocabulary, 0 to {model.vocabulary - 1}.")


def check_fits(model: Model, prompt: Prompt, steps: int, forced_ids: list[int] | None, max_tokens: int) -> None:
    """Refuse ids that the model lacks, and a prompt that leaves no room for `steps` new tokens."""
    check_ids(model, context=prompt.context, question=prompt.question, forced_ids=forced_ids)
    limit = min(model.max_positions, max_tokens)
    if (total := prompt.length + steps) > limit:
        raise TooLong(
            f"Too many tokens: {prompt.length} in the prompt and {steps} new ones make {total}, "
            f"and {_state_limit(model, limit)}. Shorten the context or ask for fewer new tokens."
        )


def encode(model: Model, request: Request, max_tokens: int = MAX_TOKENS) -> Prompt:
    """The prompt may be over the limit, so that it can be counted. Only a text far past it is refused."""
    limit = min(model.max_positions, max_tokens)
    template, picture, context, tail = _read_context(model, request, limit)
    question = after_context(request.question)
    if request.context_ids is None and not (request.context or picture):
        question = question.removeprefix("\n")  # nothing to join it to
    asked, rest, prefix = _read_query(model, template, tail, question, request, limit)
    following = prefix if request.context_ids is not None and not question else [*rest, *prefix]
    context, following = (context + asked, following) if request.question_visible else (context, asked + following)
    if not following:
        if not context:
            raise RequestError("The prompt has no tokens.")
        context, following = context[:-1], context[-1:]
    if picture and picture.positions and picture.positions[-1] >= len(context):
        raise RequestError("A picture needs a question or some text after it.")
    return framed(model, template, picture, context, following, request.system, tail)


def encode_context(model: Model, spec: ContextSpec, limit: int) -> Prompt:
    """With no question yet."""
    template, picture, context, tail = _read_context(model, spec, limit)
    return framed(model, template, picture, context, [], spec.system, tail)


def encode_query(model: Model, template: Template, tail: str, query: Query) -> list[int]:
    """The ids that follow a context whose text ends in `tail`."""
    limit = min(model.max_positions, MAX_TOKENS)
    asked, closing, prefix = _read_query(model, template, tail, after_context(query.question), query, limit)
    return asked + closing + prefix


def _read_context(model: Model, spec: ContextSpec, limit: int) -> tuple[Template, Picture | None, list[int], str]:
    refuse_huge(model, "system prompt", spec.system or "", limit)
    template, picture = _template(model, spec)
    written = spec.context if spec.context_ids is None else spec.context[-TAIL:]  # ids replace all but its end
    refuse_huge(model, "context", written, limit)
    text = Writer(model.tokenizer)
    ids = [*template.opening_ids, *text.start(template.opening, written)]
    if spec.context_ids is not None:
        ids = spec.context_ids
        if picture and model.vision:
            found = model.vision.find(ids)
            if len(found) != len(picture.positions):
                raise RequestError(f"context_ids has {len(found)} image tokens; the picture {len(picture.positions)}.")
            picture = replace(picture, positions=found)
    return template, picture, ids, text.before


def _read_query(
    model: Model, template: Template, tail: str, question: str, query: Query, limit: int
) -> tuple[list[int], list[int], list[int]]:
    question = question if query.question_ids is None else question[-TAIL:]
    refuse_huge(model, "question", question, limit)
    refuse_huge(model, "answer prefix", query.answer_prefix, limit)
    asked, closing, prefix = encode_question(model, template, tail, question, query.answer_prefix)
    return (asked, closing, prefix) if query.question_ids is None else (query.question_ids, [], prefix)


def framed(
    model: Model,
    template: Template,
    picture: Picture | None,
    context: list[int],
    question: list[int],
    system: str | None,
    tail: str,
) -> Prompt:
    """The ids as a prompt, which knows how many of them are the template's and the system prompt's."""
    opening = [*template.opening_ids, *model.tokenizer.encode(template.opening)]
    shared = shared_length(opening, context)
    opened = min(shared, picture.positions[0]) if picture else shared if shared >= len(opening) - 1 else 0
    # The opening's last token can merge with the context's first.
    protected = 0 if system is None else opened if picture else min(shared + 1, len(opening), len(context))
    return Prompt(context, question, opened, closing_ids(model, template), picture, protected, tail)


def closing_ids(model: Model, template: Template) -> list[int]:
    return [*model.tokenizer.encode(template.closing), *template.closing_ids]


def after_context(question: str) -> str:
    """One newline joins a question to the context."""
    return "\n" + question.lstrip("\n") if question.strip("\n") else ""


def encode_question(
    model: Model, template: Template, tail: str, question: str, answer_prefix: str
) -> tuple[list[int], list[int], list[int]]:
    """The ids of a question, of the template's close and of the answer's prefix, behind a text that ends in `tail`."""
    text = Writer(model.tokenizer, tail)
    asked = text.add(question, literal=True)
    closing = [*text.add(template.closing), *template.closing_ids]
    if template.closing_ids:
        text = Writer(model.tokenizer)
    return asked, closing, text.add(answer_prefix, literal=True)


def refuse_huge(model: Model, name: str, text: str, limit: int) -> None:
    """Tokenising takes hundreds of bytes a token, so count piece by piece, and give up at twice the limit."""
    if len(text) <= PIECE:
        return
    tokens = 0
    for start in range(0, len(text), PIECE):
        tokens += max(0, len(model.tokenizer.encode(text[start : start + PIECE], literal=True)) - CUT_TOKENS)
        if tokens > 2 * limit:
            raise TooLong(
                f"Too many tokens: the {name} alone has over {2 * limit}, and {_state_limit(model, limit)}. Shorten it."
            )


def _state_limit(model: Model, limit: int) -> str:
    return f"the limit of {model.name} is {limit}" if limit == model.max_positions else f"the limit here is {limit}"


def _template(model: Model, spec: ContextSpec) -> tuple[Template, Picture | None]:
    if spec.image and model.no_pictures_reason:
        raise RequestError(f"{model.name} reads text here, but no pictures: {model.no_pictures_reason}.")
    if spec.image and not model.vision:
        raise RequestError(
            f"{model.name} is a text model and cannot read a picture. "
            f"Remove the picture, or choose a vision model such as {VISION_MODEL}."
        )
    template = frame(model, spec.system, bool(spec.image), isinstance(spec, Request) and spec.thinking)
    if model.vision and spec.image:
        return model.vision.with_picture(template, read_picture(spec.image))
    return template, None


def frame(model: Model, system: str | None, picture: bool, thinking: bool = False) -> Template:
    """What stands around the context and the question. A picture is still only a mark in it."""
    tokenizer, vision = model.tokenizer, model.vision
    shown = shown_system(model, system)
    chat = (vision or tokenizer).chat
    if thinking and not (chat and chat.can_think):
        raise RequestError(f"The chat template of {model.name} has no switch for thinking. Turn that off.")
    if chat:
        template = (
            chat.frame(shown, picture, thinking) if system is not None or vision or thinking else tokenizer.template
        )
    else:
        template = vision.plain_template(picture) if vision else tokenizer.template
        template = replace(template, opening=f"{shown}\n\n" * bool(shown) + template.opening)
    if system and shown != system:
        before, _, after = template.opening.partition(SYSTEM_MARKER)
        ids = (*template.opening_ids, *tokenizer.encode(before), *tokenizer.encode(system, literal=True))
        template = replace(template, opening=after, opening_ids=ids)
    return vision.with_special_ids(template) if vision else template


def shown_system(model: Model, system: str | None) -> str | None:
    """What the chat template is given. A system prompt that spells a special token is kept from it, to stay text."""
    return SYSTEM_MARKER if system and model.tokenizer.spells_special(system) else system


def shared_length(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
