"""Compares the token list, the ids of texts, and the tokens that end a text."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from gguf import TokenType

from .._convert.tokens.end_tokens import END_KEYS
from .._convert.tokens.splitters import patterns_of
from .._convert.tokens.tokenizer import SPACE_MARK, Kind
from .._convert.tokens.vocabulary import Vocabulary
from .._generate.session import Session
from .findings import Findings
from .probes import TEXTS, vocabulary_texts
from .source_tokenizer import SourceTokenizer

_KEY = "tokenizer.ggml.{}".format
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# llama.cpp stops at these whatever the keys say, and other converters' files rely on it.
_ENDS_BY_NAME = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
}


def _list(metadata: Mapping[str, Any], name: str) -> list[Any]:
    value = metadata.get(_KEY(name))
    return value if isinstance(value, list) else []


def _first_difference(got: Iterable[Any], want: Iterable[Any]) -> tuple[int, Any, Any] | None:
    return next(((index, a, b) for index, (a, b) in enumerate(zip_longest(got, want)) if a != b), None)


def _check_list(got: Mapping[str, Any], want: Mapping[str, Any], findings: Findings) -> None:
    texts, kinds = (dict(enumerate(_list(got, name))) for name in ("tokens", "token_type"))
    for id_, (text, kind) in enumerate(zip(_list(want, "tokens"), _list(want, "token_type"), strict=True)):
        if kind != TokenType.UNUSED and str(texts.get(id_)).replace(SPACE_MARK, " ") != text.replace(SPACE_MARK, " "):
            return findings.add(f"the key {_KEY('tokens')} has {texts.get(id_)!r} at {id_}, and should have {text!r}")
        if kind == TokenType.CONTROL and kinds.get(id_) not in _ADDED:
            return findings.add(f"the key {_KEY('token_type')} makes plain text of the special token {text!r}")
    return None


def _splits_otherwise(name: str, wanted: str) -> bool:
    """Another name for the same patterns may still differ in whole words. The ids will tell."""
    return patterns_of(name) != patterns_of(wanted)


def check_token_keys(got: Mapping[str, Any], vocabulary: Vocabulary, findings: Findings) -> None:
    want = vocabulary.metadata
    model, splitter = (str(got.get(_KEY(name), "absent")) for name in ("model", "pre"))
    if model != want[_KEY("model")]:
        findings.add(f"the key {_KEY('model')} is {model}, and should be {want[_KEY('model')]}")
    elif (wanted := vocabulary.tokenizer.splitter) and _splits_otherwise(splitter, wanted):
        findings.add(f"the key {_KEY('pre')} is {splitter}, and the source splits text as {wanted} does")
    _check_list(got, want, findings)
    if _KEY("merges") not in got:
        return
    for name in ("merges", "scores"):  # with merges, the engine ignores the scores
        found = _first_difference(_list(got, name), _list(want, name))
        if _KEY(name) in want and found:
            findings.add(f"the key {_KEY(name)} has {found[1]!r} at {found[0]}, and should have {found[2]!r}")


def check_end_tokens(got: Mapping[str, Any], vocabulary: Vocabulary, findings: Findings) -> None:
    texts, wanted = _list(vocabulary.metadata, "tokens"), _list(vocabulary.metadata, "eos_token_ids")
    named = {id_ for key in END_KEYS if isinstance(id_ := got.get(_KEY(f"{key}_token_id")), int)}
    listed = _list(got, "eos_token_ids")
    for rank, id_ in enumerate(wanted):
        if id_ in vocabulary.unnamed_ends:
            if id_ not in named and texts[id_] not in _ENDS_BY_NAME:
                findings.notes.append(
                    f"the chat template closes a reply with {texts[id_]!r} ({id_}), which is not in the key "
                    f"{_KEY('eot_token_id')}; ggsmith stops at it, and llama.cpp may not"
                )
        elif listed and id_ not in listed:
            findings.add(f"the end token {texts[id_]!r} ({id_}) is not in the key {_KEY('eos_token_ids')}")
        elif id_ not in named and not (listed and rank >= len(END_KEYS)):
            is_known = not listed and texts[id_] in _ENDS_BY_NAME
            outcome = "llama.cpp knows it by its text" if is_known else "generation will not stop at it"
            keys = _KEY("eos_token_id, eot_token_id or eom_token_id")
            findings.add(f"the end token {texts[id_]!r} ({id_}) is not in {keys}; {outcome}", not is_known)
    for id_ in sorted({*named, *listed} - set(wanted)):
        findings.add(
            f"token {id_} ends a text in the file, and not in the source", id_ not in vocabulary.tokenizer.added
        )


def check_ids(
    model: Session, got: Mapping[str, Any], vocabulary: Vocabulary, judge: SourceTokenizer, findings: Findings
) -> int:
    """Gives the number of texts. Where GGUF's usual keys cannot say what the source does, a difference is a note."""
    tokenizer = vocabulary.tokenizer
    added = {id_: token.text for id_, token in tokenizer.added.items() if id_ < model.vocab_size}
    own_keys = [key for key in vocabulary.metadata if key.startswith("tokenizer.ggsmith.") or key == _KEY("merges")]
    lacks_own_keys = any(key not in got for key in own_keys)
    any_added = re.compile("|".join(map(re.escape, added.values())) or "(?!)")

    def is_subtle(text: str) -> bool:
        has_odd_spaces = tokenizer.kind != Kind.BYTE_BPE and (
            text.startswith(" ") or "  " in text or SPACE_MARK in text
        )
        return has_odd_spaces or not unicodedata.is_normalized("NFC", text) or bool(any_added.search(text))

    plain = [id_ for id_ in tokenizer.ids.values() if id_ not in tokenizer.added and id_ < model.vocab_size]
    texts = [*TEXTS, *vocabulary_texts(plain, model.detokenize), *(f"a {text} b{text}c" for text in added.values())]
    texts = [text for text in texts if judge.knows_added_tokens or not is_subtle(text)]
    # llama.cpp's converter adds one with this tokenizer model, and llama.cpp does so in any case.
    has_extra_bos = tokenizer.is_gemma4 and got.get(_KEY("add_bos_token")) and "bos" not in (tokenizer.wrapping or {})
    if has_extra_bos:
        findings.notes.append(f"the key {_KEY('add_bos_token')} puts a BOS before each text, and the source does not")
    before = [vocabulary.metadata[_KEY("bos_token_id")]] if has_extra_bos else []
    differences: dict[bool, str] = {}  # the first of each gravity
    for text in texts:
        if found := _first_difference(model.tokenize(text), [*before, *judge.encode(text)]):
            message = (
                f"the ids of {text!r:.80} differ at {found[0]}: the file gives {found[1]}, and the source {found[2]}"
            )
            differences.setdefault(not (lacks_own_keys and is_subtle(text)), message)
    for is_fault, message in differences.items():
        findings.add(message if is_fault else f"{message}, which llama.cpp's keys cannot express", is_fault)
    return len(texts)
