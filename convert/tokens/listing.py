"""The token list, and the keys that say how text becomes those tokens."""

import logging
import re
from dataclasses import replace

from gguf import TokenType

from ..._binding.header import HEADER
from ..._errors import Error
from ..checkpoint.source import REMEDY_DAMAGED
from ..gguf.writer import Metadata
from .tokenizer import SPACE_MARK, Added, Tokenizer

LONGEST_ADDED_TOKEN = HEADER.constant("GS_MAX_ADDED_TOKEN_BYTES")

# In a model whose name has "phi3" in it, llama.cpp lets all added tokens but these take the spaces after them.
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


def _added_tokens(tokenizer: Tokenizer, rows: int, control_ids: set[int]) -> dict[int, Added]:
    added = {
        id_: replace(token, special=token.special or id_ in control_ids)
        for id_, token in tokenizer.added.items()
        if id_ < rows
    }
    for id_, token in added.items():
        if max(len(text.encode()) for text in (token.text, token.normalized or "")) > LONGEST_ADDED_TOKEN:
            raise Error(
                f"{tokenizer.path}: added token {id_} is past the limit of {LONGEST_ADDED_TOKEN} bytes. Shorten it."
            )
    if tokenizer.splitter:
        return added
    # llama.cpp looks for an added token's text as it stands, and prints it so. Spaces must therefore be real ones, or
    # be left to the merges, which is how Gemma's runs of spaces come about.
    merged = {
        part
        for merge in tokenizer.merges or []
        if SPACE_MARK in merge
        for part in (*merge.split(" "), merge.replace(" ", ""))
    }
    for id_, token in list(added.items()):
        if not token.special and SPACE_MARK in token.text:
            spaced = token.text.replace(SPACE_MARK, " ")
            if token.text in merged:
                del added[id_]
            elif token.normalized and spaced not in tokenizer.ids:
                added[id_] = replace(token, text=spaced)
    return added


def _texts(tokenizer: Tokenizer, added: dict[int, Added], rows: int) -> tuple[list[str], list[int]]:
    """One token for each row of the embedding, with unique padding in the gaps."""
    texts = {id_: text for text, id_ in tokenizer.ids.items()} | {id_: token.text for id_, token in added.items()}
    kinds = [tokenizer.kinds.get(id_, TokenType.NORMAL if id_ in texts else TokenType.UNUSED) for id_ in range(rows)]
    for id_, token in added.items():
        if kinds[id_] != TokenType.BYTE:
            kinds[id_] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    for id_ in set(range(rows)) - texts.keys():
        texts[id_] = f"[PAD{id_}]"
        while texts[id_] in tokenizer.ids:
            texts[id_] += "_"
    "".join(texts.values()).encode()  # JSON can spell lone surrogates, which are not text
    return [texts[id_] for id_ in range(rows)], list(map(int, kinds))


def _strips(tokenizer: Tokenizer, added: dict[int, Added]) -> Metadata:
    left = [id_ for id_, token in added.items() if token.lstrip]
    right = [id_ for id_, token in added.items() if token.rstrip]
    in_phi3 = {id_ for id_, token in added.items() if token.text not in _UNSTRIPPED_IN_PHI3}
    has_phi3_tokens = not tokenizer.splitter and {"</s>", *_UNSTRIPPED_IN_PHI3} <= tokenizer.ids.keys()
    is_phi3 = has_phi3_tokens and len(in_phi3 - set(right)) < len(right)
    differing = sorted({*left, *(in_phi3 ^ set(right) if is_phi3 else right)})
    for token in (added[id_] for id_ in differing):
        if not token.special and (token.lstrip or token.rstrip):
            side = "lstrip" if token.lstrip else "rstrip"
            raise Error(
                f"{tokenizer.path}: the added token {token.text!r} has {side}, which GGUF lacks. Set it to false."
            )
    if differing:
        names = " ".join(added[id_].text for id_ in differing)
        logging.getLogger("ggsmith").warning(
            f"{tokenizer.path}: llama.cpp will not follow lstrip and rstrip for the spaces beside "
            f"{names:.200}. ggsmith does."
        )
    keys: Metadata = {"general.name": "phi3"} if is_phi3 else {}
    if left:
        keys["tokenizer.ggsmith.lstrip_ids"] = left
    if right:
        keys["tokenizer.ggsmith.rstrip_ids"] = right
    return keys


def with_model_name(metadata: Metadata, name: str) -> Metadata:
    """Keeps what llama.cpp reads from the name: whether it is Phi-3's, or not."""
    is_phi3 = bool(re.search("phi-?3", name, re.IGNORECASE))
    if metadata["tokenizer.ggml.model"] == "llama" and is_phi3 != ("general.name" in metadata):
        name = re.sub("(phi)-?3", r"\1 3", name, flags=re.IGNORECASE) if is_phi3 else f"{name} (phi3)"
    return metadata | {"general.name": name}


def check_ids(tokenizer: Tokenizer, rows: int, needed: set[int], spare: set[int]) -> None:
    """A spare token may be past the embedding: an added one that nothing but its own text would ever produce."""
    ids = set(tokenizer.ids.values())
    if len(ids) < len(tokenizer.ids) or not all(type(id_) is int and id_ >= 0 for id_ in ids) or "" in tokenizer.ids:
        raise Error(f"{tokenizer.path}: tokens must have text, and each its own whole-number id. {REMEDY_DAMAGED}")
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


def describe_tokens(tokenizer: Tokenizer, rows: int, control_ids: set[int]) -> Metadata:
    added = _added_tokens(tokenizer, rows, control_ids)
    texts, kinds = _texts(tokenizer, added, rows)
    keys: Metadata = {"model": "gpt2" if tokenizer.splitter else "llama", "pre": tokenizer.splitter or "default"}
    keys |= {"tokens": texts, "token_type": kinds}
    if not tokenizer.splitter:
        keys |= {
            "scores": [tokenizer.scores.get(id_, 0.0) for id_ in range(rows)],
            "add_space_prefix": tokenizer.adds_space,
        }
    if tokenizer.merges is not None:
        keys["merges"] = tokenizer.merges
    normalized = {id_: token.normalized for id_, token in added.items() if token.normalized}
    own: Metadata = {"nfc": tokenizer.uses_nfc, "metaspace": tokenizer.metaspace or ""}
    own |= {"normalized_ids": list(normalized), "normalized_texts": list(normalized.values())}
    return (
        {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
        | {f"tokenizer.ggsmith.{name}": value for name, value in own.items() if value}
        | _strips(tokenizer, added)
    )
