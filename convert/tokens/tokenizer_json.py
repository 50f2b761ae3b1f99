"""Reads tokenizer.json, and the vocab.json and merges.txt that came before it."""

import logging
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..._binding.header import HEADER
from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED, REMEDY_MISWRITTEN, expecting_layout, read_json, read_text
from .splitters import QWEN2, splitter_name
from .tokenizer import SPACE_MARK, Tokenizer

LONGEST_MERGE = HEADER.constant("GS_MAX_MERGE_BYTES")
_REMEDY = "Use a model with byte-level BPE, or with SentencePiece BPE and byte fallback."

_NFC = {"type": "NFC"}
_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


def _flattened(step: Any, members: str) -> list[Any]:
    if step and step["type"] == "Sequence":
        return [each for inner in step[members] for each in _flattened(inner, members)]
    return [step] if step else []


def _check_merge(place: Path | str, merge: str, known: dict[str, Any], remedy: str = REMEDY_MISWRITTEN) -> None:
    left, _, right = merge.partition(" ")
    if not (left in known and right in known and left + right in known):
        raise Error(f"{place}: the merge {merge!r:.100} does not join two tokens into a third. {remedy}")
    if len(merge.encode()) > LONGEST_MERGE:
        raise Error(
            f"{place}: the merge {merge!r:.100} is past the limit of {LONGEST_MERGE} bytes. "
            "Use a model with shorter tokens."
        )


def _merges(path: Path, model: dict[str, Any]) -> list[str]:
    """They replace the model's pairs, of which half a million take over 100 MB. `tokenizers` reads either form."""
    merges = model["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    for merge in merges:
        _check_merge(path, merge, model["vocab"])
    return merges


def _read_merges(path: Path, known: dict[str, Any]) -> list[str]:
    """A file that was cut short has no faulty line. It shows in tokens that two others spell, and no merge makes."""
    lines = [line.strip() for line in read_text(path).split("\n")]
    merges = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#version")}
    for number, merge in merges.items():
        may_be_cut = number == len(lines)  # no line break follows it
        _check_merge(f"{path}, line {number}", merge, known, REMEDY_DAMAGED if may_be_cut else REMEDY_MISWRITTEN)
    unmade = known.keys() - {merge.replace(" ", "", 1) for merge in merges.values()}
    missing = sum(any(text[:at] in known and text[at:] in known for at in range(1, len(text))) for text in unmade)
    if missing and not merges:
        raise Error(f"{path} is empty: line {len(lines)} should be a merge of two tokens. {REMEDY_DAMAGED}")
    if missing > len(known) // 100:
        logging.getLogger("ggsmith").warning(
            f"{path} ends at line {max(merges)}, and no merge makes {missing} of the tokens. It may be cut short."
        )
    return list(merges.values())


def _wrapping_ids(path: Path, processor: Any) -> dict[str, int]:
    match [step for step in _flattened(processor, "processors") if step["type"] != "ByteLevel"]:
        case []:
            return {}
        case [{"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}]:
            text_at = ["Sequence" in piece for piece in pieces].index(True)
            sides = {
                role: [id_ for piece in side for id_ in tokens[piece["SpecialToken"]["id"]]["ids"]]
                for role, side in (("bos", pieces[:text_at]), ("eos", pieces[text_at + 1 :]))
            }
            if all(len(ids) <= 1 for ids in sides.values()):
                return {role: ids[0] for role, ids in sides.items() if ids}
    raise Error(f"{path}: GGUF cannot express this post_processor. Use one that adds at most a BOS and an EOS token.")


def _read_spaces(tokenizer: Tokenizer, normalizers: list[Any], steps: list[Any]) -> None:
    """SentencePiece's handling of spaces is written as two normalizers, or as a Metaspace step."""
    match steps:
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if _REPLACE in normalizers:
            tokenizer.adds_space = _PREPEND in normalizers  # no space is left to split at
        case [{"type": "Metaspace", "replacement": "▁"} as step] if not normalizers:
            tokenizer.metaspace = (
                step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            )
            tokenizer.adds_space = {"always": True, "first": True, "never": False}[tokenizer.metaspace]
            crossing = (merge for merge in tokenizer.merges or [] if f" {SPACE_MARK}" in merge)
            if step.get("split", True) and (merge := next(crossing, None)):
                raise Error(
                    f"{tokenizer.path}: Metaspace has split, which GGUF cannot express, and which stops the merge "
                    f"{merge!r}. Use a model where it is false."
                )
        case _:
            kinds = " then ".join(step["type"] for step in normalizers + steps) or "none"
            raise Error(
                f"{tokenizer.path}: byte fallback with the normalizer and pre-tokenizer {kinds} "
                f"is not supported. {_REMEDY}"
            )


def _read_pieces(tokenizer: Tokenizer, model: dict[str, Any]) -> None:
    """llama.cpp merges by score and ignores the merges, so a piece scores by the first merge that makes it."""
    if model.get("ignore_merges"):
        raise Error(f"{tokenizer.path}: byte fallback with ignore_merges is not supported. {_REMEDY}")
    merges = tokenizer.merges or []
    tokenizer.scores = dict.fromkeys(tokenizer.ids.values(), -float(len(merges)))
    for rank in reversed(range(len(merges))):
        tokenizer.scores[tokenizer.ids[merges[rank].replace(" ", "", 1)]] = -float(rank)
    for byte in range(256):
        if (id_ := tokenizer.ids.get(f"<0x{byte:02X}>")) is not None:
            tokenizer.kinds[id_] = TokenType.BYTE
        elif not (byte < 0x80 and chr(byte) in tokenizer.ids):
            raise Error(f"{tokenizer.path}: byte_fallback is on, but there is no token <0x{byte:02X}>. {_REMEDY}")
    if model.get("unk_token") in tokenizer.ids:
        tokenizer.named["unk"] = tokenizer.ids[model["unk_token"]]


def _read(path: Path, content: dict[str, Any]) -> Tokenizer:
    model = content["model"]
    if model.get("type", "BPE") != "BPE":
        raise Error(f"{path}: a {model['type']} tokenizer is not supported. {_REMEDY}")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise Error(f"{path}: BPE with {name} is not supported. {_REMEDY}")
    tokenizer = Tokenizer(path, dict(model["vocab"]), merges=_merges(path, model), as_json=content)
    tokenizer.wrapping = _wrapping_ids(path, content.get("post_processor"))
    normalizers = _flattened(content.get("normalizer"), "normalizers")
    steps = _flattened(content["pre_tokenizer"], "pretokenizers")
    tokenizer.uses_nfc = _NFC in normalizers
    normalizers = [step for step in normalizers if step != _NFC]
    has_pieces = model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in steps)
    for step in normalizers:
        if not (has_pieces and step in (_PREPEND, _REPLACE)):
            raise Error(f"{path}: the normalizer {step['type']} is not supported. {_REMEDY}")
    if has_pieces:
        _read_spaces(tokenizer, normalizers, steps)
        _read_pieces(tokenizer, model)
    else:
        added = {token["id"] for token in content.get("added_tokens") or []}
        tokenizer.splitter = splitter_name(tokenizer, content["pre_tokenizer"], bool(model.get("ignore_merges")), added)
    for token in content.get("added_tokens") or []:
        tokenizer.add(token["id"], token)
    return tokenizer


def read_tokenizer_json(path: Path) -> Tokenizer:
    with expecting_layout(path):
        return _read(path, read_json(path))


def read_vocab_and_merges(vocab: Path, merges: Path, settings: Config, model_type: str) -> Tokenizer:
    """These files leave the steps to the tokenizer's class."""
    kind = str(settings.get("tokenizer_class", "Qwen2" if model_type.startswith("qwen") else "GPT2"))
    if not kind.startswith(("GPT2", "Qwen2")):
        raise settings.refusal("tokenizer_class", "Load the tokenizer with transformers and call save_pretrained.")
    is_qwen = kind.startswith("Qwen2")
    to_bytes = {"type": "ByteLevel", "trim_offsets": False, "use_regex": not is_qwen}
    to_bytes["add_prefix_space"] = settings.flag("add_prefix_space", False)
    split = {"type": "Split", "pattern": {"Regex": QWEN2}, "behavior": "Isolated", "invert": False}
    known = read_json(vocab)
    content = {
        "model": {"type": "BPE", "vocab": known, "merges": _read_merges(merges, known)},
        "normalizer": _NFC if is_qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes] if is_qwen else [to_bytes]},
    }
    with expecting_layout(vocab):
        tokenizer = _read(vocab, content)
    tokenizer.wrapping = None
    if (id_ := tokenizer.ids.get("<|endoftext|>")) is not None:
        tokenizer.named = dict.fromkeys(("eos", "unk") if is_qwen else ("bos", "eos", "unk"), id_)
    return tokenizer
