"""Turns the normalizers of `tokenizers` into the steps that the engine knows by name."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from ..._errors import Error
from ..checkpoint.source import REMEDY_DAMAGED
from .tokenizer import SPACE_MARK, Kind, Tokenizer

MOST_STEPS, LONGEST_REPLACEMENT = 16, 255
_SPACE_RUNS = {" ": "merge_spaces", SPACE_MARK: "mark_space_runs"}  # by what replaces them
_ACCEPTED = "NFC, NFD, NFKC, NFKD, Lowercase, StripAccents, Strip, BertNormalizer, Precompiled, and Replace of ' {2,}'"


def _bert_steps(step: dict[str, Any]) -> list[str]:
    strips = step["lowercase"] if step.get("strip_accents") is None else step["strip_accents"]
    wanted = dict.fromkeys(("drop_controls", "plain_spaces"), step["clean_text"])
    wanted |= {"space_han": step["handle_chinese_chars"], "nfd": strips, "drop_accents": strips}
    return [name for name, is_on in (wanted | {"lowercase": step["lowercase"]}).items() if is_on]


def _is_sound(charsmap: bytes) -> bool:
    """The size of a trie, its units of 32 bits, and the replacements. A unit with bit 31 has the place of one."""
    size = int.from_bytes(charsmap[:4], "little")
    replacements = charsmap[4 + size :]
    if not size or size % 4 or not replacements.endswith(b"\0"):
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4)
    return (
        int(units.max()) < (1 << 31) + len(replacements)
        and replacements.decode(errors="ignore").encode() == replacements
        and max(map(len, replacements.split(b"\0"))) <= LONGEST_REPLACEMENT
    )


def _charsmap(path: Path, encoded: str) -> bytes:
    charsmap = base64.b64decode(encoded + "==")
    if not _is_sound(charsmap):
        raise Error(f"{path}: precompiled_charsmap is cut short or damaged. {REMEDY_DAMAGED}")
    return charsmap


def _steps_of(tokenizer: Tokenizer, step: dict[str, Any]) -> list[str]:
    match step:
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase" as name}:
            return [name.lower()]
        case {"type": "StripAccents"}:
            return ["drop_marks"]
        case {"type": "Strip"}:
            return [side for side in ("strip_left", "strip_right") if step[side]]
        case {"type": "BertNormalizer"}:
            return _bert_steps(step)
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": str(content)} if content in _SPACE_RUNS:
            return [_SPACE_RUNS[content]]
        case {"type": "Precompiled", "precompiled_charsmap": None | ""}:
            return []
        case {"type": "Precompiled"} if not tokenizer.charsmap:
            tokenizer.charsmap = _charsmap(tokenizer.path, step["precompiled_charsmap"])
            return ["charsmap"]
    raise Error(f"{tokenizer.path}: the normalizer {step['type']} is not supported. Use a model with {_ACCEPTED}.")


def read_normalizers(tokenizer: Tokenizer, steps: list[Any]) -> None:
    tokenizer.normalizers = [name for step in steps for name in _steps_of(tokenizer, step)]
    if len(tokenizer.normalizers) > MOST_STEPS:
        raise Error(f"{tokenizer.path}: the normalizer has more than {MOST_STEPS} steps. Use a model with fewer.")


def lowercase_first(tokenizer: Tokenizer) -> None:
    if "lowercase" in tokenizer.normalizers:
        return
    tokenizer.normalizers.insert(0, "lowercase")
    if content := tokenizer.as_json:
        steps = [{"type": "Lowercase"}, content.get("normalizer")]
        content["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    if tokenizer.kind == Kind.WORDPIECE:
        tokenizer.keys["ggml.normalizer.lowercase"] = True
    else:
        tokenizer.warn_of_llama_cpp("does not lowercase text, as do_lower_case asks")
