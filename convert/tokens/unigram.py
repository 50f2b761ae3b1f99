"""Unigram, which is GGUF's tokenizer model `t5`."""

from typing import Any

import numpy as np
from gguf import TokenType

from ..._errors import Error
from ..checkpoint.config import Config
from .tokenizer import Tokenizer, prepend_scheme

_SPACE_RUN_STEPS = {"merge_spaces", "mark_space_runs"}
_KNOWN_TO_LLAMA_CPP = {"charsmap", "strip_left", "strip_right", *_SPACE_RUN_STEPS}


def _read_spaces(tokenizer: Tokenizer, steps: list[Any]) -> None:
    splits_at_spaces = steps[:1] == [{"type": "WhitespaceSplit"}]
    match steps[splits_at_spaces:]:
        case [{"type": "Metaspace", "replacement": "▁"} as step] if prepend_scheme(step) != "first":
            tokenizer.adds_space = prepend_scheme(step) == "always"
        case _:
            kinds = " then ".join(step["type"] for step in steps) or "none"
            raise Error(
                f"{tokenizer.path}: Unigram with the pre-tokenizer {kinds} is not supported. Use a model with "
                "Metaspace, perhaps after WhitespaceSplit, whose prepend_scheme is always or never."
            )
    merges_spaces = splits_at_spaces or bool(_SPACE_RUN_STEPS & {*tokenizer.normalizers})
    tokenizer.keys["ggml.remove_extra_whitespaces"] = merges_spaces
    if merges_spaces != splits_at_spaces:
        tokenizer.keys["ggsmith.whitespace_split"] = splits_at_spaces
    if not step.get("split", True):
        tokenizer.keys["ggsmith.metaspace_split"] = False
    if merges_spaces and not tokenizer.adds_space:
        tokenizer.warn_of_llama_cpp("puts a space before every word when it merges spaces, and this tokenizer does not")


def _read_byte_fallback(tokenizer: Tokenizer) -> None:
    for byte in range(256):
        if (id_ := tokenizer.ids.get(f"<0x{byte:02X}>")) is None:
            raise Error(
                f"{tokenizer.path}: byte_fallback is on, but there is no token <0x{byte:02X}>. "
                "Use a model that has all 256."
            )
        tokenizer.kinds[id_] = TokenType.BYTE
    tokenizer.keys["ggsmith.byte_fallback"] = True
    tokenizer.warn_of_llama_cpp("has no byte fallback for Unigram, and gives the unknown token instead")


def read_unigram(tokenizer: Tokenizer, model: dict[str, Any], steps: list[Any]) -> None:
    tokenizer.unknown = Config(tokenizer.path, model).count("unk_id", len(model["vocab"]) - 1, lowest=0)
    tokenizer.scores = {id_: float(score) for id_, (_, score) in enumerate(model["vocab"])}
    if not (np.abs(list(tokenizer.scores.values())) <= np.finfo(np.float32).max).all():
        raise Error(f"{tokenizer.path}: a token's score is not a finite number. Save the tokenizer again.")
    _read_spaces(tokenizer, steps)
    if model.get("byte_fallback"):
        _read_byte_fallback(tokenizer)
    if unknown := [name for name in tokenizer.normalizers if name not in _KNOWN_TO_LLAMA_CPP]:
        tokenizer.warn_of_llama_cpp(f"does not normalize text with {', '.join(unknown)}")
