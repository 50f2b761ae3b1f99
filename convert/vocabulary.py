"""Describes a checkpoint's byte-level BPE tokenizer, special tokens and chat template as GGUF metadata."""

import logging
from pathlib import Path
from typing import Any

from gguf import TokenType

from .._errors import Error
from .config import Config
from .source import REMEDY_DAMAGED, Folder, expecting_layout, read_json, read_text
from .splitters import splitter_name
from .writer import Metadata

LONGEST_ADDED_TOKEN, LONGEST_MERGE = 255, 4096  # the engine's limits, in bytes
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' name: GGUF's


def _refuse_unsupported(path: Path, tokenizer: dict[str, Any]) -> None:
    model, remedy = tokenizer["model"], "Use a model with a plain byte-level BPE tokenizer."
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback"):
        kind = "SentencePiece-style BPE" if model.get("byte_fallback") else model["type"]
        raise Error(f"{path}: a {kind} tokenizer is not supported. {remedy}")
    for field in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(field):
            raise Error(f"{path}: BPE with {field} is not supported. {remedy}")
    if (normalizer := tokenizer.get("normalizer")) and normalizer.get("normalizers") != []:
        raise Error(f"{path}: the normalizer {normalizer['type']} is not supported. {remedy}")


class _Tokens:
    """The token list, and which of its members were added outside the merges."""

    def __init__(self, path: Path, tokenizer: dict[str, Any], settings: Config) -> None:
        self.path = path
        self.ids: dict[str, int] = dict(tokenizer["model"]["vocab"])
        self.kinds: dict[str, TokenType] = {}
        for token in tokenizer.get("added_tokens") or []:
            self._add(token["id"], token)
        with expecting_layout(settings.path):
            for id_, token in settings.get("added_tokens_decoder", {}).items():
                self._add(int(id_), token)

    def _add(self, id_: int, token: dict[str, Any]) -> None:
        text = token["content"]
        for flag in ("lstrip", "rstrip", "single_word"):
            if token.get(flag):
                raise Error(f"{self.path}: the added token {text!r} has {flag}, which GGUF lacks. Set it to false.")
        if len(text.encode()) > LONGEST_ADDED_TOKEN:
            raise Error(f"{self.path}: added token {id_} is past the limit of {LONGEST_ADDED_TOKEN} bytes. Shorten it.")
        if self.ids.setdefault(text, id_) != id_:
            raise Error(f"{self.path}: the token {text!r} has the ids {self.ids[text]} and {id_}. {REMEDY_DAMAGED}")
        if self.kinds.get(text) != TokenType.CONTROL:
            self.kinds[text] = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED

    def describe(self, rows: int, control_ids: set[int]) -> Metadata:
        """One token for each row of the embedding, with unique padding in the gaps."""
        texts = {id_: text for text, id_ in self.ids.items()}
        if len(texts) < len(self.ids) or not all(type(id_) is int and id_ >= 0 for id_ in texts) or "" in self.ids:
            raise Error(f"{self.path}: tokens must have text, and each its own whole-number id. {REMEDY_DAMAGED}")
        if max(texts) >= rows:
            raise Error(
                f"{self.path} has {max(texts) + 1} tokens, but the model's embedding has {rows} rows. "
                "Use the tokenizer that belongs to these weights, or call resize_token_embeddings."
            )
        kinds = [self.kinds.get(texts[i], TokenType.NORMAL) if i in texts else TokenType.UNUSED for i in range(rows)]
        for id_ in control_ids:
            if kinds[id_] == TokenType.USER_DEFINED:
                kinds[id_] = TokenType.CONTROL
        for id_ in set(range(rows)) - texts.keys():
            texts[id_] = f"[PAD{id_}]"
            while texts[id_] in self.ids:
                texts[id_] += "_"
        "".join(texts.values()).encode()  # JSON can spell lone surrogates, which are not text
        return {
            "tokenizer.ggml.tokens": [texts[i] for i in range(rows)],
            "tokenizer.ggml.token_type": list(map(int, kinds)),
        }


def _merges(path: Path, model: dict[str, Any]) -> list[str]:
    merges, known = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]], model["vocab"]
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left in known and right in known and left + right in known) or len(merge.encode()) > LONGEST_MERGE:
            raise Error(f"{path}: the merge {merge!r:.100} does not join two tokens into a third. {REMEDY_DAMAGED}")
    return merges


def _wrapping_ids(path: Path, processor: Any) -> dict[str, int]:
    """The tokens that the post-processor puts around every text, under "bos" and "eos"."""
    match processor:
        case None | {"type": "ByteLevel"}:
            return {}
        case {"type": "Sequence", "processors": inner}:
            if len(found := [ids for each in inner if (ids := _wrapping_ids(path, each))]) <= 1:
                return found[0] if found else {}
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
            text_at = ["Sequence" in piece for piece in pieces].index(True)
            sides = {
                role: [id_ for piece in side for id_ in tokens[piece["SpecialToken"]["id"]]["ids"]]
                for role, side in (("bos", pieces[:text_at]), ("eos", pieces[text_at + 1 :]))
            }
            if all(len(ids) <= 1 for ids in sides.values()):
                return {role: ids[0] for role, ids in sides.items() if ids}
    raise Error(f"{path}: GGUF cannot express this post_processor. Use one that adds at most a BOS and an EOS token.")


def _listed_ids(config: Config, name: str, rows: int) -> list[int]:
    ids = value if isinstance(value := config.get(name, []), list) else [value]
    if not all(type(id_) is int and id_ < rows for id_ in ids):
        raise config.refusal(name, f"Set it to token ids below {rows}.")
    return [id_ for id_ in ids if id_ >= 0]  # older configs write -1 for none


def _named_ids(tokens: _Tokens, *holders: Config) -> dict[str, int]:
    """The first holder that names a role's token decides it."""
    ids: dict[str, int] = {}
    for role in ROLES:
        for holder in holders:
            with expecting_layout(holder.path):
                token = holder.get(f"{role}_token")
                text = token["content"] if isinstance(token, dict) else token
                if text in tokens.ids:
                    ids.setdefault(role, tokens.ids[text])
    return ids


def _special_metadata(ids: dict[str, int], ends: list[int], wrapping: dict[str, int]) -> Metadata:
    if len(ends) > 3:
        logging.getLogger("ggsmith").warning(f"llama.cpp reads three end tokens, and may not stop at {ends[3:]}.")
    names = {ROLES[role]: id_ for role, id_ in ids.items()} | dict(zip(("eos", "eot", "eom"), ends, strict=False))
    return {
        **{f"tokenizer.ggml.{name}_token_id": id_ for name, id_ in names.items()},
        "tokenizer.ggml.eos_token_ids": ends,
        "tokenizer.ggml.add_bos_token": "bos" in wrapping,
        "tokenizer.ggml.add_eos_token": "eos" in wrapping,
    }


def _chat_template(source: Folder, settings: Config) -> Metadata:
    if path := source.find("chat_template.jinja"):
        return {"tokenizer.chat_template": read_text(path)}
    with expecting_layout(settings.path):
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        if isinstance(template, dict):
            template = template.get("default")
        return {"tokenizer.chat_template": template.encode().decode()} if template else {}


def describe_vocabulary(source: Folder, config: Config, rows: int) -> Metadata:
    path = source.require("tokenizer.json", "Load the tokenizer with transformers and call save_pretrained.")
    tokenizer = read_json(path)
    settings, older_settings, generation = (
        Config(Path(source.location, name), source.optional_json(name))
        for name in ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
    )
    with expecting_layout(path):
        _refuse_unsupported(path, tokenizer)
        splitter, tokens = splitter_name(path, tokenizer), _Tokens(path, tokenizer, settings)
        wrapping = _wrapping_ids(path, tokenizer.get("post_processor"))
        ids = _named_ids(tokens, settings, older_settings) | wrapping
        stops = _listed_ids(generation, "eos_token_id", rows) or _listed_ids(config, "eos_token_id", rows)
        ends = list(dict.fromkeys([ids["eos"], *stops] if "eos" in ids else stops))
        if not ends:
            raise config.refusal("eos_token_id", "Set it to the token that ends a text.")
        if "bos" not in ids:  # llama.cpp would otherwise assume token 11
            ids["bos"] = (_listed_ids(config, "bos_token_id", rows) or ends)[0]
        return {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": splitter,
            **tokens.describe(rows, {*ids.values(), *ends}),
            "tokenizer.ggml.merges": _merges(path, tokenizer["model"]),
            **_special_metadata(ids, ends, wrapping),
            **_chat_template(source, settings),
        }
