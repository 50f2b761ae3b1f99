"""Recognizes a byte-level tokenizer's pre-tokenizer, which splits text into words, in the engine's table of them."""

import functools
import json
import logging
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..._binding.library import library, take_json
from ..._errors import Error
from .tokenizer import Tokenizer

_EACH_DIGIT, _TO_BYTES = r"\p{Numeric}", "<to bytes>"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"

# Spellings that the engine does not read, and the same in one that it does.
_RESPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "\t": r"\t",
    r"(?:\d{3})*\b": r"(?:\d{3})*(?!\w)",
    "|[.,!?…。，、।۔،])]": "|.,!?…。，、।۔،)]",
}

# Spellings that llama.cpp takes as one, since they differ in no text, or only in rare characters.
_NEAR_SPELLINGS = {
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    "'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])": _CONTRACTION,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    r"]?+\p{L}": r"]?\p{L}",
    r"]++[\r\n]": r"]+[\r\n]",
    r"\s*[\r\n]|": r"\s*[\r\n]+|",
    r"|\s+(?!\S)|\s+": r"|\s+(?!\S)",
    "{1}": "",
    _EACH_DIGIT: r"\p{N}",
}


@dataclass(frozen=True)
class Splitter:
    """A row of native/tokens/splitter_table.c."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    whole_words: bool
    is_recent: bool


@functools.cache
def splitters() -> list[Splitter]:
    return [
        Splitter(tuple(row["names"].split()), tuple(row["patterns"]), row["whole_words"], row["is_recent"])
        for row in take_json(library().gs_describe_pre_tokenizers())["pre_tokenizers"]
    ]


def patterns_of(name: str) -> tuple[str, ...] | None:
    return next((row.patterns for row in splitters() if name in row.names), None)


def as_steps(name: str) -> dict[str, Any]:
    """The pre-tokenizer of that name, in the format of `tokenizers`."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns_of(name) or ()
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


def _replaced(pattern: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        pattern = pattern.replace(old, new)
    return pattern


def _likeness(patterns: tuple[str, ...]) -> list[str]:
    """What patterns have in common if one name stands for them."""
    plain = (re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), pattern) for pattern in patterns)
    return [_replaced(pattern, _NEAR_SPELLINGS) for pattern in plain]


def _matches_everything(pattern: str) -> bool:
    """Of the known patterns, those do that take letters, numbers, whatever is neither, and spaces."""
    return r" ?[^\s\p{L}" in pattern and pattern.endswith(r"|\s+")


def _steps(step: Any) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": inner}:
            return tuple(name for each in inner for name in _steps(each))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return (*(patterns_of("gpt-2") or ()), _TO_BYTES) if step.get("use_regex", True) else (_TO_BYTES,)
        case {"type": "Digits", "individual_digits": bool(is_each)}:
            return (_EACH_DIGIT if is_each else f"{_EACH_DIGIT}+",)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return (_replaced(pattern, _RESPELLINGS),)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            if _matches_everything(pattern):  # so nothing is removed
                return (_replaced(pattern, _RESPELLINGS),)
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


def _by_whole_words(tokenizer: Tokenizer, rows: list[Splitter], whole_words: bool, added: set[int]) -> Splitter:
    """A name that every llama.cpp knows is better than a recent one, if it gives the same ids."""
    exact = next((row for row in rows if row.whole_words == whole_words), None)
    if exact and (exact is rows[0] or not exact.is_recent):
        return exact
    if not (word := _word_that_merges_miss(tokenizer, added)):
        return rows[0]
    if exact:
        return exact
    raise Error(
        f"{tokenizer.path}: ignore_merges is {json.dumps(whole_words)}, which GGUF's {rows[0].names[0]} splitter "
        f"cannot express, and which changes the token {word!r}. Use a model where it is {json.dumps(not whole_words)}."
    )


def read_splitter(tokenizer: Tokenizer, pre_tokenizer: Any, whole_words: bool, added: set[int]) -> None:
    steps = _steps(pre_tokenizer)
    patterns, known = steps[:-1], [row for row in splitters() if row.patterns and row.names != ("default",)]
    rows = [row for row in known if steps[-1:] == (_TO_BYTES,) and _likeness(row.patterns) == _likeness(patterns)]
    if not rows:
        names = ", ".join(dict.fromkeys(row.names[0] for row in known))
        raise Error(
            f"{tokenizer.path}: the pre-tokenizer {' then '.join(steps):.300} is not supported. "
            f"Use a model that splits text as one of these does: {names}."
        )
    row = _by_whole_words(tokenizer, rows, whole_words, added)
    tokenizer.splitter = name = row.names[0]
    named = patterns_of(name) or ()
    if patterns != named:
        tokenizer.keys["ggsmith.patterns"] = list(patterns)
    if _likeness(patterns) != _likeness(named):
        tokenizer.warn_of_llama_cpp(f"splits some texts otherwise by its nearest pre-tokenizer, {name}")
    if row.is_recent:
        logging.getLogger("ggsmith").warning(
            f"{tokenizer.path}: the pre-tokenizer is {name}, so the file needs a later llama.cpp than build 9222."
        )
