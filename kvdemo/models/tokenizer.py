"""Text to ids and back, for transformers' tokenizers and for bare SentencePiece models."""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvdemo.errors import RequestError
from kvdemo.models.chat_template import ChatTemplate, Template


class Tokenizer:
    """The base works on ids alone, for models that come with no tokenizer."""

    template = Template()  # with no system prompt of the user's
    chat: ChatTemplate | None = None
    bos: tuple[int, ...] = ()  # what a plain text starts with
    eos: int | None = None
    reads_text = False
    special = re.compile("(?!)")  # finds the spelling of any special token

    def encode(self, text: str, literal: bool = False) -> list[int]:
        """Add no special tokens. With `literal`, text that spells one stays text."""
        if text:
            raise RequestError("This model has no tokenizer. Give context_ids and question_ids in place of text.")
        return []

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return "".join(f"[{token}]" for token in ids)

    def raw_bytes(self, token: int) -> bytes:
        """The bytes of a token that is only part of a character."""
        return b""

    def spells_special(self, text: str) -> bool:
        return bool(self.special.search(text))

    def vocabulary_digest(self) -> str | None:
        """Of every token's spelling and id."""
        return None


class HubTokenizer(Tokenizer):
    reads_text = True

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.eos = hf_tokenizer.eos_token_id
        special = {token.content for token in hf_tokenizer.added_tokens_decoder.values() if token.special}
        if special := special | set(hf_tokenizer.all_special_tokens):
            self.special = re.compile("|".join(map(re.escape, sorted(special, key=lambda text: (-len(text), text)))))
        self._digests: dict[int, str] = {}  # by the number of tokens, to which its owner may add
        first = hf_tokenizer.encode("a")[:1]
        self.bos = tuple(first) if first == [hf_tokenizer.bos_token_id] else ()
        if hf_tokenizer.chat_template:
            self.chat = ChatTemplate(hf_tokenizer, hf_tokenizer.chat_template)
            self.template = self.chat.frame(None)
        else:
            self.template = Template(opening_ids=self.bos)

    def encode(self, text: str, literal: bool = False) -> list[int]:
        hf_tokenizer = self._literal if literal and self.spells_special(text) else self.hf_tokenizer
        return list(hf_tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def _literal(self) -> Any:
        """A copy, because the setting is state that all threads share."""
        literal = copy.deepcopy(self.hf_tokenizer)
        literal.split_special_tokens = True
        return literal

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(
            self.hf_tokenizer.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        )

    def raw_bytes(self, token: int) -> bytes:
        return _piece_bytes(self.hf_tokenizer.convert_ids_to_tokens(token) or "")

    def vocabulary_digest(self) -> str:
        if (count := len(self.hf_tokenizer)) not in self._digests:
            self._digests[count] = _digest(sorted(self.hf_tokenizer.get_vocab().items()))
        return self._digests[count]


class PieceTokenizer(Tokenizer):
    reads_text = True

    def __init__(self, file: Path, spellings: dict[str, str]) -> None:
        from sentencepiece import SentencePieceProcessor

        self._pieces = SentencePieceProcessor(model_file=str(file))
        self._spellings = spellings
        self.eos = self._pieces.eos_id() if self._pieces.eos_id() >= 0 else None

    def encode(self, text: str, literal: bool = False) -> list[int]:
        for character, spelling in self._spellings.items():
            text = text.replace(character, spelling)
        return list(self._pieces.encode(text))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        text = str(self._pieces.decode([token for token in ids if token < len(self._pieces)]))
        for character, spelling in self._spellings.items():
            text = text.replace(spelling, character)
        return text

    def raw_bytes(self, token: int) -> bytes:
        return _piece_bytes(self._pieces.id_to_piece(token)) if token < len(self._pieces) else b""

    def vocabulary_digest(self) -> str:
        return _digest(self._pieces.id_to_piece(list(range(len(self._pieces)))))


def _digest(tokens: list[Any]) -> str:
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def load_tokenizer(folder: Path, pieces: str | None = None, spellings: dict[str, str] | None = None) -> Tokenizer:
    """`pieces` names the SentencePiece file of a family whose own tokenizer class is remote code."""
    if pieces and (folder / pieces).is_file():
        return PieceTokenizer(folder / pieces, spellings or {})
    if pieces and (folder / "tokenizer.json").is_file():
        return HubTokenizer(PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")))
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return Tokenizer()
    return HubTokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


# Byte-level BPE writes printable bytes as themselves, and the others as code points from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def _piece_bytes(piece: str) -> bytes:
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(match[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else piece.encode()
