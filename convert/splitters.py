"""Recognizes how tokenizer.json cuts text into words, and gives GGUF's name for it."""

import json
from pathlib import Path
from typing import Any

from .._errors import Error

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EACH_DIGIT, _TO_BYTES = "<each digit>", "<to bytes>"

# (steps, whether a word that is itself a token skips merging). The engine has a row for each name.
SPLITTERS = {
    ((_GPT2, _TO_BYTES), False): "gpt-2",
    ((_EACH_DIGIT, _GPT2, _TO_BYTES), False): "smollm",
    ((_LLAMA3, _TO_BYTES), True): "llama-bpe",
    ((_LLAMA3, _TO_BYTES), False): "dbrx",
    ((_LLAMA3.replace("{1,3}", ""), _TO_BYTES), False): "qwen2",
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
            return (pattern,)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return (pattern,)  # the known patterns match every character, so nothing is removed
    return (json.dumps(step),)


def splitter_name(path: Path, tokenizer: dict[str, Any]) -> str:
    steps, whole_words = _steps(tokenizer["pre_tokenizer"]), bool(tokenizer["model"].get("ignore_merges"))
    if name := SPLITTERS.get((steps, whole_words)):
        return name
    raise Error(
        f"{path}: the pre-tokenizer {' then '.join(steps):.300}{' with ignore_merges' * whole_words} is not supported. "
        f"Use a model that splits text as one of these does: {', '.join(SPLITTERS.values())}."
    )
