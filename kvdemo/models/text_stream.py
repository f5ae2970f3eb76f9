"""Tokens to text, one at a time, never showing half a character."""

from collections.abc import Sequence

from kvdemo.models.tokenizer import Tokenizer

BROKEN = "\ufffd"
LOOK_BACK = 4  # tokens of context, since a token's leading space can depend on what precedes it
MOST_HELD = 8  # bytes that never form a character are let go after this many tokens


class TextStream:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), special: bool = False) -> None:
        self._tokenizer, self._special = tokenizer, special
        self._ids = list(before[-LOOK_BACK:])
        self._shown = len(self._decode())
        self._held = 0

    def _decode(self) -> str:
        return self._tokenizer.decode(self._ids, self._special)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        self._ids.append(token)
        text = self._decode()
        unfinished = text.endswith(BROKEN) and self._held < MOST_HELD
        whole = text.rstrip(BROKEN) if unfinished else text
        piece = whole[self._shown :]
        if unfinished:
            self._shown = max(self._shown, len(whole))
            self._held += 1
        else:
            self._ids = self._ids[-(self._held + 1) :]  # starts on a character's first byte
            self._shown, self._held = len(self._decode()), 0
        return piece


class StoppingStream:
    """A stream that ends before the first stop string, and holds back whatever may be the start of one."""

    def __init__(self, stream: TextStream, stops: Sequence[str]) -> None:
        self._stream, self._stops, self._held, self.stopped = stream, stops, "", False

    def push(self, token: int, last: bool) -> str:
        text = self._held + self._stream.push(token)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Each token's share of the text, special tokens included."""
    stream = TextStream(tokenizer, special=True)
    return [stream.push(token) for token in ids]


def label(tokenizer: Tokenizer, token: int) -> str:
    """A token on its own, readable even when it is part of a character."""
    text = tokenizer.decode([token], special=True)
    if BROKEN in text and (raw := tokenizer.raw_bytes(token)):
        return f"‹bytes {raw.hex(' ').upper()}›"
    return text or f"‹token {token}›"
