"""Recognizes a byte-level tokenizer's pre-tokenizer, which splits text into words, and gives GGUF's name for it."""

import json
from itertools import pairwise
from typing import Any

from ..._errors import Error
from .tokenizer import Tokenizer

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_EACH_DIGIT, _TO_BYTES = "<each digit>", "<to bytes>"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTION + "|" + _BEFORE_WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _CONTRACTION + "|" + _BEFORE_WORD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)


def _by_case(after_word: str, digits: str) -> str:
    words = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{after_word}", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{after_word}")
    return "|".join([*words, r"\p{N}" + digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# Each name's patterns, and whether a word that is itself a token skips merging. The engine has a row for each.
SPLITTERS = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_EACH_DIGIT, _GPT2), False),
    "refact": ((_EACH_DIGIT, _GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "glm4": ((_LLAMA3,), True),
    "dbrx": ((_LLAMA3,), False),
    "smaug-bpe": ((_LLAMA3,), False),
    "qwen2": ((QWEN2,), False),
    "deepseek-r1-qwen": ((QWEN2,), False),
    "qwen35": ((_QWEN35,), False),
    "tekken": ((_by_case("", ""),), True),
    "gpt-4o": ((_by_case(f"{_CONTRACTION}?", "{1,3}"),), False),
    "deepseek-v3": (_DEEPSEEK3, False),
}


def _steps(step: Any) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": inner}:
            return tuple(name for each in inner for name in _steps(each))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return (_GPT2, _TO_BYTES) if step.get("use_regex", True) else (_TO_BYTES,)
        case {"type": "Digits", "individual_digits": True}:
            return (_EACH_DIGIT,)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return (pattern.replace("\r", r"\r").replace("\n", r"\n"),)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            if pattern not in _DEEPSEEK3:  # the others match every character, so nothing is removed
                return (pattern,)
    return (json.dumps(step),)


def _word_that_merges_miss(tokenizer: Tokenizer, added: set[int]) -> str | None:
    """Without one, it makes no difference whether whole words skip merging."""
    ranks = {merge: rank for rank, merge in enumerate(tokenizer.merges or [])}
    for word in (word for word, id_ in tokenizer.ids.items() if id_ not in added):
        parts = list(word)
        while len(parts) > 1:
            rank, at = min((ranks.get(f"{a} {b}", len(ranks)), i) for i, (a, b) in enumerate(pairwise(parts)))
            if rank == len(ranks):
                return word
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return None


def splitter_name(tokenizer: Tokenizer, pre_tokenizer: Any, whole_words: bool, added: set[int]) -> str:
    steps = _steps(pre_tokenizer)
    names = [name for name, (patterns, _) in SPLITTERS.items() if (*patterns, _TO_BYTES) == steps]
    if not names:
        raise Error(
            f"{tokenizer.path}: the pre-tokenizer {' then '.join(steps):.300} is not supported. "
            f"Use a model that splits text as one of these does: {', '.join(SPLITTERS)}."
        )
    if exact := [name for name in names if SPLITTERS[name][1] == whole_words]:
        return exact[0]
    if word := _word_that_merges_miss(tokenizer, added):
        raise Error(
            f"{tokenizer.path}: ignore_merges is {json.dumps(whole_words)}, which GGUF's {names[0]} splitter cannot "
            f"express, and which changes the token {word!r}. Use a model where it is {json.dumps(not whole_words)}."
        )
    return names[0]
