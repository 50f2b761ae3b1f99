"""The token list, and the keys that say how text becomes those tokens."""

import logging
import re

import numpy as np
from gguf import TokenType

from ..._errors import Error
from ..._generate.markers import GEMMA4_MARKERS
from ..checkpoint.source import REMEDY_MISWRITTEN
from ..gguf.writer import Float64, Metadata, Uint8
from .added_tokens import AddedTokens
from .tokenizer import Added, Kind, Tokenizer
from .wordpiece import spelled_for_gguf


def _texts(tokenizer: Tokenizer, added: dict[int, Added], rows: int) -> tuple[list[str], list[int]]:
    """One token for each row of the embedding, with unique padding in the gaps."""
    texts = {id_: text for text, id_ in tokenizer.ids.items()} | {id_: token.text for id_, token in added.items()}
    if tokenizer.kind == Kind.WORDPIECE:
        texts = spelled_for_gguf(tokenizer, texts, set(added))
    taken = {*tokenizer.ids, *texts.values()}
    kinds = [tokenizer.kinds.get(id_, TokenType.NORMAL if id_ in texts else TokenType.UNUSED) for id_ in range(rows)]
    for id_, token in added.items():
        is_marker = tokenizer.is_gemma4 and token.text in GEMMA4_MARKERS
        kinds[id_] = TokenType.CONTROL if token.special and not is_marker else TokenType.USER_DEFINED
    if tokenizer.kind == Kind.UNIGRAM and tokenizer.unknown in added:
        kinds[tokenizer.unknown] = TokenType.UNKNOWN
    for id_ in set(range(rows)) - texts.keys():
        texts[id_] = f"[PAD{id_}]"
        while texts[id_] in taken:
            texts[id_] += "_"
    "".join(texts.values()).encode()  # JSON can spell lone surrogates, which are not text
    return [texts[id_] for id_ in range(rows)], list(map(int, kinds))


def name_for(vocabulary: Metadata, name: str) -> str:
    """Keeps what llama.cpp reads from a model's name: whether its tokenizer is Phi-3's, or not."""
    says_phi3 = bool(re.search("phi-?3", name, re.IGNORECASE))
    if says_phi3 == ("general.name" in vocabulary):
        return name
    return re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE) if says_phi3 else f"{name} (phi3)"


def check_ids(tokenizer: Tokenizer, rows: int, needed: set[int], spare: set[int]) -> None:
    """A spare token may be past the embedding: an added one that nothing but its own text would ever produce."""
    ids = set(tokenizer.ids.values())
    if len(ids) < len(tokenizer.ids) or not all(type(id_) is int and id_ >= 0 for id_ in ids) or "" in tokenizer.ids:
        raise Error(f"{tokenizer.path}: tokens must have text, and each its own whole-number id. {REMEDY_MISWRITTEN}")
    extra = sorted(id_ for id_ in ids | needed if id_ >= rows)
    if any(id_ in needed or id_ not in spare for id_ in extra):
        raise Error(
            f"{tokenizer.path} has {extra[-1] + 1} tokens, but the model's embedding has {rows} rows. "
            "Use the tokenizer that belongs to these weights, or call resize_token_embeddings."
        )
    if extra:
        names = " ".join(tokenizer.added[id_].text for id_ in extra)
        logging.getLogger("ggsmith").warning(
            f"{tokenizer.path}: left out, since the embedding has no row for it: {names:.200}"
        )


def _normalizer_keys(tokenizer: Tokenizer) -> Metadata:
    keys: Metadata = {}
    if tokenizer.charsmap:
        keys["ggml.precompiled_charsmap"] = list[int](map(Uint8, tokenizer.charsmap))
    if tokenizer.kind in (Kind.WORDPIECE, Kind.UNIGRAM) or tokenizer.normalizers not in ([], ["nfc"]):
        keys["ggsmith.normalizers"] = tokenizer.normalizers
    elif tokenizer.normalizers:
        keys["ggsmith.nfc"] = True
    return keys


def describe_tokens(tokenizer: Tokenizer, rows: int, control_ids: set[int]) -> Metadata:
    added = AddedTokens(tokenizer, rows, control_ids)
    texts, kinds = _texts(tokenizer, added.typed, rows)
    keys: Metadata = {"ggml.model": tokenizer.kind.value, "ggml.pre": tokenizer.splitter or "default"}
    keys |= {"ggml.tokens": texts, "ggml.token_type": kinds}
    if tokenizer.is_gemma4:
        keys |= {"ggml.model": "gemma4", "ggml.pre": "gemma4", "ggml.add_space_prefix": False}
    elif tokenizer.kind in (Kind.SENTENCEPIECE_BPE, Kind.UNIGRAM):
        scores = [tokenizer.scores.get(id_, 0.0) for id_ in range(rows)]
        keys |= {"ggml.scores": scores, "ggml.add_space_prefix": tokenizer.adds_space}
        if tokenizer.kind == Kind.UNIGRAM and np.array(scores, np.float32).tolist() != scores:
            keys["ggsmith.scores"] = list[float](map(Float64, scores))
    if tokenizer.merges is not None:
        keys["ggml.merges"] = tokenizer.merges
    keys |= _normalizer_keys(tokenizer)
    if tokenizer.metaspace:
        keys["ggsmith.metaspace"] = tokenizer.metaspace
    return {f"tokenizer.{name}": value for name, value in (keys | tokenizer.keys).items()} | added.describe()
