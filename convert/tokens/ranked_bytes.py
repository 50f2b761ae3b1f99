"""Reads the vocabularies of tiktoken, which are byte strings by rank: Kimi's tiktoken.model, and Mistral's tekken.json.

Each is put into the format of `tokenizers`.
"""

import base64
from pathlib import Path
from typing import Any

from ..._binding.header import HEADER
from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED, expecting_layout, read_json, read_text
from .splitters import as_steps, patterns_of
from .tokenizer import Tokenizer
from .tokenizer_json import read_content

KIMI_RESERVED_TOKENS = 256
MOST_TEKKEN_TOKENS = HEADER.constant("GS_MAX_VOCAB")

# Byte-level BPE spells a byte as itself if it is visible in Latin-1, and the others as U+0100 and on.
_LETTERS = {byte: letter for letter, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100)}


def _model(path: Path, ids: dict[bytes, int]) -> dict[str, Any]:
    """tiktoken joins any two neighbours that spell a token, the lowest first, so each way to halve one is a merge."""
    if missing := [byte for byte in range(256) if bytes([byte]) not in ids]:
        raise Error(f"{path} has no token for the byte {missing[0]}. {REMEDY_DAMAGED}")
    vocab = {token.decode("latin-1").translate(_LETTERS): id_ for token, id_ in ids.items()}
    merges = sorted(
        (id_, vocab[token[:at]], f"{token[:at]} {token[at:]}")
        for token, id_ in vocab.items()
        for at in range(1, len(token))
        if token[:at] in vocab and token[at:] in vocab
    )
    return {"type": "BPE", "vocab": vocab, "merges": [merge for _, _, merge in merges], "ignore_merges": True}


def _special(id_: int, text: str) -> dict[str, Any]:
    return {"id": id_, "content": text, "special": True}


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path).strip().splitlines(), 1):
        try:
            token, rank = line.split()
            is_sound = ranks.setdefault(base64.b64decode(token, validate=True), number - 1) == int(rank)
        except ValueError:
            is_sound = False
        if not is_sound:
            raise Error(f"{path}, line {number}: this is not a new token in base64 and its rank. {REMEDY_DAMAGED}")
    return ranks


def _check_kimi(settings: Config, code: Path | None) -> None:
    """The pattern stands only in the checkpoint's code, which is read as text and never run."""
    remedy = "tiktoken.model is read only as Kimi's. Use a checkpoint with tokenizer.json."
    if settings.get("tokenizer_class") != "TikTokenTokenizer":
        raise settings.refusal("tokenizer_class", remedy)
    (pattern,) = patterns_of("kimi-k2") or ()
    if code and not all(part in read_text(code) for part in pattern.split("|")):
        raise Error(f"{code} splits text by another pattern than Kimi K2's. {remedy}")


def read_tiktoken_model(path: Path, settings: Config, code: Path | None) -> Tokenizer:
    """Special tokens follow the ranks. The settings name some of them."""
    _check_kimi(settings, code)
    ranks = _read_ranks(path)
    with expecting_layout(settings.path):
        named = {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    reserved = range(len(ranks), len(ranks) + KIMI_RESERVED_TOKENS)
    if outside := sorted(named.keys() - reserved):
        raise Error(
            f"{path} has {len(ranks)} tokens, so the added token {outside[0]} of {settings.path.name} is not among the "
            f"{KIMI_RESERVED_TOKENS} after them. {REMEDY_DAMAGED}"
        )
    added = [_special(id_, f"<|reserved_token_{id_}|>") for id_ in reserved if id_ not in named]
    return read_content(
        path, {"model": _model(path, ranks), "pre_tokenizer": as_steps("kimi-k2"), "added_tokens": added}
    )


def read_tekken_json(path: Path) -> Tokenizer:
    """Special tokens come before the ranks, of which the model uses only the first."""
    content = Config(path, read_json(path))
    config = content.section("config")
    size = config.count("default_vocab_size", MOST_TEKKEN_TOKENS)
    special_count = config.count("default_num_special_tokens", size)
    if not content.get("special_tokens"):
        raise content.refusal("special_tokens", "Load the tokenizer with transformers and call save_pretrained.")
    with expecting_layout(path):
        used = content.fields["vocab"][: size - special_count]
        ids = {base64.b64decode(token["token_bytes"]): special_count + token["rank"] for token in used}
        named = {token["rank"]: token["token_str"] for token in content.fields["special_tokens"]}
        added = [_special(id_, named.get(id_, f"<SPECIAL_{id_}>")) for id_ in range(special_count)]
        steps = as_steps("tekken")
        steps["pretokenizers"][0]["pattern"]["Regex"] = config.fields["pattern"]
        model = _model(path, ids)
        model["vocab"] |= {token["content"]: token["id"] for token in added}
        tokenizer = read_content(path, {"model": model, "pre_tokenizer": steps, "added_tokens": added})
        tokenizer.named = {"bos": tokenizer.ids["<s>"], "eos": tokenizer.ids["</s>"]}
    tokenizer.wrapping = {"bos": tokenizer.named["bos"]}
    return tokenizer
