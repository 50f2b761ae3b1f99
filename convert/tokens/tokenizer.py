"""What a tokenizer does, whichever files it came from."""

import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..._errors import Error
from ..checkpoint.source import REMEDY_MISWRITTEN

SPACE_MARK = "▁"


@dataclass(frozen=True)
class Added:
    """A token that is looked for in the text before BPE."""

    text: str
    special: bool
    normalized: str | None  # what is looked for, if that happens after normalizing
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    is_piece: bool = True  # whether BPE itself knows it too


@dataclass
class Tokenizer:
    path: Path
    ids: dict[str, int]
    splitter: str | None = None  # GGUF's name of the pre-tokenizer; None for SentencePiece
    merges: list[str] | None = None
    scores: dict[int, float] = field(default_factory=dict)
    kinds: dict[int, TokenType] = field(default_factory=dict)  # of pieces that are not normal
    added: dict[int, Added] = field(default_factory=dict)
    named: dict[str, int] = field(default_factory=dict)  # the ids of roles, unless the settings name others
    wrapping: dict[str, int] | None = None  # what goes around every text, under "bos" and "eos"; None: ask the settings
    uses_nfc: bool = False
    adds_space: bool = False
    metaspace: str | None = None  # the prepend_scheme, if spaces are marked by that step and not by the normalizer
    is_gemma4: bool = False  # whether it is written as GGUF's tokenizer model of that name
    as_json: dict[str, Any] | None = None  # in the format of `tokenizers`

    def normalize(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text) if self.uses_nfc else text
        if self.splitter or self.metaspace:
            return text
        marked = text.replace(" ", SPACE_MARK)
        return SPACE_MARK + marked if self.adds_space else marked

    def add(self, id_: int, token: dict[str, Any]) -> None:
        """The first description of an id decides how it is matched, and any may make it special."""
        text, special = token["content"], bool(token.get("special"))
        is_piece = text in self.ids
        if self.ids.setdefault(text, id_) != id_:
            raise Error(f"{self.path}: the token {text!r} has the ids {self.ids[text]} and {id_}. {REMEDY_MISWRITTEN}")
        if known := self.added.get(id_):
            self.added[id_] = replace(known, text=text, special=known.special or special)
            return
        normalized = self.normalize(text) if token.get("normalized", not special) else None
        flags = {name: bool(token.get(name)) for name in ("lstrip", "rstrip", "single_word")}
        self.added[id_] = Added(text, special, normalized, is_piece=is_piece, **flags)
