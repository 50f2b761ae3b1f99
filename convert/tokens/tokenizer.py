"""What a tokenizer does, whichever files it came from."""

import logging
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..._errors import Error
from ..checkpoint.source import REMEDY_MISWRITTEN
from ..gguf.writer import Metadata

SPACE_MARK = "▁"

Template = list[tuple[int, int]]  # each part's token id and token type
FIRST_TEXT, SECOND_TEXT = -1, -2  # in place of an id


class Kind(Enum):
    """The values are GGUF's tokenizer models."""

    BYTE_BPE = "gpt2"
    SENTENCEPIECE_BPE = "llama"
    WORDPIECE = "bert"
    UNIGRAM = "t5"


def text_of(token: Any) -> Any:
    """The settings give a token as its text, or as an object."""
    return token["content"] if isinstance(token, dict) else token


def prepend_scheme(metaspace: dict[str, Any]) -> str:
    return str(metaspace.get("prepend_scheme", "always")) if metaspace.get("add_prefix_space", True) else "never"


@dataclass(frozen=True)
class Added:
    """A token that is looked for in the text before it is cut into words."""

    text: str
    special: bool
    normalized: str | None  # what is looked for, if that happens after normalizing
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    is_piece: bool = True  # whether the model itself knows it too


@dataclass
class Tokenizer:
    path: Path
    kind: Kind
    ids: dict[str, int]
    splitter: str | None = None  # GGUF's name of the pre-tokenizer, in byte-level BPE
    merges: list[str] | None = None
    scores: dict[int, float] = field(default_factory=dict)
    kinds: dict[int, TokenType] = field(default_factory=dict)  # of pieces that are not normal
    added: dict[int, Added] = field(default_factory=dict)
    named: dict[str, int] = field(default_factory=dict)  # the ids of roles, unless the settings name others
    wrapping: dict[str, int] | None = None  # what goes around every text, by role; None: ask the settings
    pair: Template = field(default_factory=list)
    unknown: int | None = None  # the model's own, which the settings do not change
    normalizers: list[str] = field(default_factory=list)  # the engine's names of the steps
    charsmap: bytes = b""
    adds_space: bool = False
    metaspace: str | None = None  # the prepend_scheme, if spaces are marked by that step and not by the normalizer
    is_gemma4: bool = False  # whether it is written as GGUF's tokenizer model of that name
    as_json: dict[str, Any] | None = None  # in the format of `tokenizers`
    keys: Metadata = field(default_factory=dict)  # further ones of its kind, without "tokenizer."

    def warn_of_llama_cpp(self, difference: str) -> None:
        logging.getLogger("ggsmith").warning(
            f"{self.path}: llama.cpp {difference}. Its token ids can differ. ggsmith follows the source."
        )

    def _with_marks(self, text: str) -> str:
        """The engine applies the other normalizers when it loads the token."""
        if self.kind != Kind.SENTENCEPIECE_BPE or self.metaspace:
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
        normalized = self._with_marks(text) if token.get("normalized", not special) else None
        flags = {name: bool(token.get(name)) for name in ("lstrip", "rstrip", "single_word")}
        self.added[id_] = Added(text, special, normalized, is_piece=is_piece, **flags)
