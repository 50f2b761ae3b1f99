"""Reads tokenizer.json."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from ..._binding.header import HEADER
from ..._errors import Error
from ..checkpoint.source import REMEDY_MISWRITTEN, expecting_layout, read_json
from .normalizers import read_normalizers
from .post_processor import read_post_processor
from .splitters import read_splitter
from .tokenizer import SPACE_MARK, Kind, Tokenizer, prepend_scheme
from .unigram import read_unigram
from .wordpiece import read_wordpiece

LONGEST_MERGE = HEADER.constant("GS_MAX_MERGE_BYTES")
_REMEDY = "Use a model with byte-level BPE, SentencePiece BPE with byte fallback, WordPiece or Unigram."

_NFC = {"type": "NFC"}
_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


def _flattened(step: Any, members: str) -> list[Any]:
    if step and step["type"] == "Sequence":
        return [each for inner in step[members] for each in _flattened(inner, members)]
    return [step] if step else []


def check_merge(place: Path | str, merge: str, known: dict[str, Any], remedy: str = REMEDY_MISWRITTEN) -> None:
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
        check_merge(path, merge, model["vocab"])
    return merges


def _read_spaces(tokenizer: Tokenizer, normalizers: list[Any], steps: list[Any]) -> None:
    """SentencePiece's handling of spaces is written as two normalizers, or as a Metaspace step."""
    match steps:
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if _REPLACE in normalizers:
            tokenizer.adds_space = _PREPEND in normalizers  # no space is left to split at
        case [{"type": "Metaspace", "replacement": "▁"} as step] if _PREPEND not in normalizers:
            tokenizer.metaspace = prepend_scheme(step)
            tokenizer.adds_space = {"always": True, "first": True, "never": False}[tokenizer.metaspace]
            crossing = (merge for merge in tokenizer.merges or [] if f" {SPACE_MARK}" in merge)
            if step.get("split", True) and (merge := next(crossing, None)):
                tokenizer.keys["ggsmith.metaspace_split"] = True
                tokenizer.warn_of_llama_cpp(f"does not start a word at each space, so it makes the merge {merge!r}")
            if normalizers:  # as in mmBERT
                tokenizer.normalizers.append("mark_spaces")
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


def _read_bpe(tokenizer: Tokenizer, content: dict[str, Any], normalizers: list[Any], steps: list[Any]) -> None:
    path, model = tokenizer.path, content["model"]
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise Error(f"{path}: BPE with {name} is not supported. {_REMEDY}")
    tokenizer.merges = _merges(path, model)
    has_pieces = tokenizer.kind == Kind.SENTENCEPIECE_BPE
    for step in normalizers:
        if step != _NFC and not (has_pieces and step in (_PREPEND, _REPLACE)):
            raise Error(
                f"{path}: BPE with the normalizer {step['type']} is not supported. Use a model with NFC or none."
            )
    tokenizer.normalizers = ["nfc"] if _NFC in normalizers else []
    if has_pieces:
        _read_spaces(tokenizer, [step for step in normalizers if step != _NFC], steps)
        _read_pieces(tokenizer, model)
    else:
        added = {token["id"] for token in content.get("added_tokens") or []}
        read_splitter(tokenizer, content["pre_tokenizer"], bool(model.get("ignore_merges")), added)


def _kind_of(path: Path, model: dict[str, Any], steps: list[Any]) -> Kind:
    """Older files do not name their model's type."""
    usual = "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"
    match model.get("type", usual):
        case "WordPiece":
            return Kind.WORDPIECE
        case "Unigram":
            return Kind.UNIGRAM
        case "BPE":
            has_pieces = model.get("byte_fallback") and not any(step["type"] == "ByteLevel" for step in steps)
            return Kind.SENTENCEPIECE_BPE if has_pieces else Kind.BYTE_BPE
    raise Error(f"{path}: a {model['type']} tokenizer is not supported. {_REMEDY}")


def read_content(path: Path, content: dict[str, Any]) -> Tokenizer:
    """`truncation` and `padding` are left aside: transformers sets both anew for each call."""
    model = content["model"]
    normalizers = _flattened(content.get("normalizer"), "normalizers")
    steps = _flattened(content["pre_tokenizer"], "pretokenizers")
    kind = _kind_of(path, model, steps)
    ids = {text: id_ for id_, (text, _) in enumerate(model["vocab"])} if kind == Kind.UNIGRAM else dict(model["vocab"])
    tokenizer = Tokenizer(path, kind, ids, as_json=content)
    read_post_processor(tokenizer, _flattened(content.get("post_processor"), "processors"))
    if kind in (Kind.WORDPIECE, Kind.UNIGRAM):
        read_normalizers(tokenizer, normalizers)
        (read_wordpiece if kind == Kind.WORDPIECE else read_unigram)(tokenizer, model, steps)
    else:
        _read_bpe(tokenizer, content, normalizers, steps)
    for token in content.get("added_tokens") or []:
        tokenizer.add(token["id"], token)
    return tokenizer


def read_tokenizer_json(path: Path) -> Tokenizer:
    with expecting_layout(path):
        return read_content(path, read_json(path))
