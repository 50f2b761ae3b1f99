"""Added tokens: which of them GGUF's token types can mark, and the keys for all that those types leave unsaid."""

import logging
from collections.abc import Collection
from dataclasses import replace

from gguf import TokenType

from ..._binding.header import HEADER
from ..._errors import Error
from ..gguf.writer import Metadata
from .tokenizer import SPACE_MARK, Added, Kind, Tokenizer

LONGEST_ADDED_TOKEN = HEADER.constant("GS_MAX_ADDED_TOKEN_BYTES")

# In a model whose name has "phi3" in it, llama.cpp lets all added tokens but these take the spaces after them.
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


def _spaced(text: str) -> str:
    return text.replace(SPACE_MARK, " ")


def _typed(tokenizer: Tokenizer, added: dict[int, Added]) -> dict[int, Added]:
    """llama.cpp looks for an added token's text as it stands, and prints it so.

    Spaces must therefore be real ones, or be left to the merges, which is how Gemma's runs of spaces come about.
    """
    typed = {id_: token for id_, token in added.items() if tokenizer.kinds.get(id_) != TokenType.BYTE}
    if tokenizer.kind == Kind.WORDPIECE:  # the others keep the spelling of a piece
        return {
            id_: token
            for id_, token in typed.items()
            if token.special or not (token.is_piece or f"##{token.text}" in tokenizer.ids)
        }
    if tokenizer.kind != Kind.SENTENCEPIECE_BPE:
        return typed
    merged = {
        part
        for merge in tokenizer.merges or []
        if SPACE_MARK in merge
        for part in (*merge.split(" "), merge.replace(" ", ""))
    }
    for id_, token in list(typed.items()):
        if not token.special and SPACE_MARK in token.text:
            if token.text in merged:
                del typed[id_]
            elif token.normalized and _spaced(token.text) not in tokenizer.ids:
                typed[id_] = replace(token, text=_spaced(token.text))
            elif token.text.startswith(SPACE_MARK):
                del typed[id_]
    return typed


class AddedTokens:
    def __init__(self, tokenizer: Tokenizer, rows: int, control_ids: set[int]) -> None:
        self._tokenizer = tokenizer
        self._all = {
            id_: replace(token, special=token.special or id_ in control_ids)
            for id_, token in tokenizer.added.items()
            if id_ < rows
        }
        for id_, token in self._all.items():
            if max(len(text.encode()) for text in (token.text, token.normalized or "")) > LONGEST_ADDED_TOKEN:
                raise Error(
                    f"{tokenizer.path}: added token {id_} is past the limit of {LONGEST_ADDED_TOKEN} bytes. Shorten it."
                )
        self.typed = _typed(tokenizer, self._all)  # those that get the type of an added token, as they are spelled

    def _with(self, flag: str) -> list[int]:
        return [id_ for id_, token in self._all.items() if getattr(token, flag)]

    def _is_phi3(self, stripped_in_phi3: set[int]) -> bool:
        tokenizer, right = self._tokenizer, set(self._with("rstrip"))
        has_its_tokens = {"</s>", *_UNSTRIPPED_IN_PHI3} <= tokenizer.ids.keys()
        return (
            tokenizer.kind == Kind.SENTENCEPIECE_BPE and has_its_tokens and len(stripped_in_phi3 - right) < len(right)
        )

    def _only_added(self, passed_over: set[int]) -> list[int]:
        """The tokens that the model must not take as pieces. In BPE, only a character that the search for added tokens
        has passed over can be one."""
        no_pieces = [id_ for id_, token in sorted(self._all.items()) if not token.is_piece]
        if self._tokenizer.kind == Kind.SENTENCEPIECE_BPE:
            return [id_ for id_ in no_pieces if id_ in passed_over and len(self._all[id_].text) == 1]
        return [] if self._tokenizer.kind == Kind.BYTE_BPE else no_pieces

    def _warn(self, ids: Collection[int], difference: str) -> None:
        if ids:
            names = " ".join(repr(self._all[id_].text) for id_ in sorted(ids))
            shown = names if len(names) <= 120 else f"{names:.120}..."
            logging.getLogger("ggsmith").warning(
                f"{self._tokenizer.path}: llama.cpp will not follow {difference} {shown}. ggsmith does."
            )

    def describe(self) -> Metadata:
        """Warns of the texts for which llama.cpp, which reads none of these keys, gives other ids."""
        normalized = {id_: token.normalized for id_, token in self._all.items() if token.normalized}
        raw = {id_: token.text for id_, token in self._all.items() if id_ not in self.typed and id_ not in normalized}
        spaced = [id_ for id_, text in normalized.items() if _spaced(text) == f" {_spaced(self._all[id_].text)}"]
        words, left, right = map(self._with, ("single_word", "lstrip", "rstrip"))
        only_added = self._only_added({*spaced, *words, *self._with("special")})
        stripped_in_phi3 = {id_ for id_, token in self.typed.items() if token.text not in _UNSTRIPPED_IN_PHI3}
        is_phi3 = self._is_phi3(stripped_in_phi3)
        merges_spaces = self._tokenizer.keys.get("ggml.remove_extra_whitespaces")
        if self._tokenizer.kind != Kind.WORDPIECE and not merges_spaces:
            unfollowed = {*left, *(stripped_in_phi3 ^ set(right) if is_phi3 else right)}
            self._warn(unfollowed, "lstrip and rstrip for the spaces beside")
        self._warn(words, "single_word, and finds inside words too:")
        self._warn(spaced, "normalized, which puts a space before")
        self._warn(raw, "the source in every text with")
        own: Metadata = {"normalized_ids": list(normalized), "normalized_texts": list(normalized.values())}
        own |= {"raw_ids": list(raw), "raw_texts": list(raw.values())}
        own |= {"single_word_ids": words, "only_added_ids": only_added, "lstrip_ids": left, "rstrip_ids": right}
        keys: Metadata = {f"tokenizer.ggsmith.{name}": value for name, value in own.items() if value}
        return keys | {"general.name": "phi3"} if is_phi3 else keys
