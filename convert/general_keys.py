"""The general.* keys that say what a model is, as llama.cpp's converter names them. None comes from a folder's name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gguf

from .._errors import Error
from .checkpoint.config import Config
from .checkpoint.hub import HubModel, is_hub_id
from .checkpoint.model_card import ModelCard, read_model_card, text_of
from .checkpoint.source import Folder, Overlay, read_json
from .checkpoint.tensor import Tensor
from .decoder import Decoder
from .gguf.edit import entry_from_json
from .gguf.key_files import ORIGIN_FIELDS, GivenKeys, KeyFile, origin_keys
from .gguf.writer import Int32, Metadata, entry
from .tokens.listing import name_for

HUB = "https://huggingface.co/"
MOST_ORIGINS = 256
NAME_KEY = "general.name"
# The other general.* keys say how the file is to be read.
_DESCRIBING = re.compile(r"general\.(?!(architecture|type|file_type|quantization_version|alignment)$|ggsmith\.)")

# Each key, and the fields of a card that it comes from.
_TEXTS = {
    "author": ("author", "model_author", "model_creator"),
    "version": ("version", "model_version"),
    "organization": ("organization", "model_organization"),
    "finetune": ("finetune", "model_finetune"),
    "basename": ("basename", "model_basename", "model_type"),
    "description": ("description", "model_description"),
    "size_label": ("size_label", "model_size_label"),
    "source.url": ("url", "model_url"),
    "source.doi": ("doi", "model_doi"),
    "source.uuid": ("uuid", "model_uuid"),
    "source.repo_url": ("repo_url", "model_repo_url"),
}
_LICENSE = {"license": "license", "license.name": "license_name", "license.link": "license_link"}
# Each general.sampling key, its field in generation_config.json, and its type.
_SAMPLING = (
    ("top_k", "top_k", Int32),
    ("top_p", "top_p", float),
    ("min_p", "min_p", float),
    ("xtc_probability", "xtc_probability", float),
    ("xtc_threshold", "xtc_threshold", float),
    ("temp", "temperature", float),
    ("penalty_last_n", "penalty_last_n", Int32),
    ("penalty_repeat", "repetition_penalty", float),
    ("penalty_repeat", "penalty_repeat", float),
    ("mirostat", "mirostat", Int32),
    ("mirostat_tau", "mirostat_tau", float),
    ("mirostat_eta", "mirostat_eta", float),
)


def _parts_of(model_id: str, weights: int) -> dict[str, str]:
    """What an id such as Qwen/Qwen2.5-7B-Instruct tells. The count of weights shows which part is a size."""
    name, owner, *others = gguf.Metadata.get_model_id_components(model_id, weights)
    parts = [*map(gguf.Metadata.id_to_title, (name or "", owner or "")), *others]
    names = ("name", "organization", "basename", "finetune", "version", "size_label")
    return {name: part for name, part in zip(names, parts, strict=True) if part}


def _without_folders(model_id: str) -> str:
    """Training scripts record the path that they loaded from."""
    return model_id if is_hub_id(model_id) else re.split(r"[/\\]", model_id.rstrip("/\\."))[-1]


def _origin(listed: Any, hub: str) -> dict[str, str]:
    """A base model or a dataset, which a card gives by its id, by its URL, or field by field."""
    if isinstance(listed, dict):
        return {name: text for name in ORIGIN_FIELDS if (text := text_of(listed.get(name)))}
    text = text_of(listed)
    if re.match(r"(https?|ssh)://", text):
        url, model_id = text, text.removeprefix(hub).removeprefix(HUB) if text.startswith(HUB) else ""
    else:
        url, model_id = hub + text if is_hub_id(text) and "/" in text else "", text
    parts = _parts_of(_without_folders(model_id), 0) | ({"repo_url": url} if url else {})
    return {name: parts[name] for name in ORIGIN_FIELDS if name in parts}


def _origins(kind: str, listed: list[Any], hub: str) -> Metadata:
    found = [origin for item in listed[:MOST_ORIGINS] if (origin := _origin(item, hub))]
    return dict(origin_keys(kind, found)) if found else {}


def _sampling_keys(files: Folder) -> Metadata:
    path = files.find("generation_config.json")
    config = read_json(path) if path else {}
    keys: Metadata = {"general.sampling.sequence": text_of(config.get("sequence"))}
    for key, name, kind in _SAMPLING:
        if isinstance(value := config.get(name), int | float) and abs(value) < 2**31:
            keys[f"general.sampling.{key}"] = kind(value)
    return {key: value for key, value in keys.items() if value != ""}


def _size_label(tensors: Mapping[str, Tensor]) -> str:
    """As 8x7B for a mixture: the experts, and the weights of a model with one."""
    stacks = [tensor for name, tensor in tensors.items() if "_exps." in name]
    total, experts = sum(tensor.size for tensor in tensors.values()), stacks[0].shape[0] if stacks else 0
    in_stacks = sum(tensor.size for tensor in stacks)
    return gguf.size_label(total, total - in_stacks, in_stacks // (experts or 1), experts)


def _own_keys(given: GivenKeys | None, name: str | None) -> KeyFile:
    """The user's keys, checked before any weights are downloaded."""
    own = KeyFile.read(given)
    own = KeyFile(own.origin, {**own.values, NAME_KEY: name}) if name else own
    for key, value in own.changes_to(()).items():
        if not _DESCRIBING.match(key):
            raise Error(
                f"{own.origin}: {key} is not one of the general.* keys that describe a model. "
                "Leave it out, and set it afterwards with `ggsmith edit`."
            )
        if value is not None:
            entry_from_json(own.origin, key, value)
    return own


@dataclass(frozen=True)
class Description:
    """All that the keys are made from, but the tensors."""

    card: ModelCard
    licensing: ModelCard  # an adapter that names no licence has its base's
    hub_id: str
    base_models: list[Any]
    saved_from: str  # the config's _name_or_path
    architecture: str
    sampling: Metadata
    own: KeyFile  # the user's, which win

    @classmethod
    def of(
        cls, source: Folder, base: Folder, config: Config, decoder: Decoder, keys: GivenKeys | None, name: str | None
    ) -> "Description":
        """`base` is the source itself, unless that is an adapter."""
        card = read_model_card(source)
        bases, licensing = card.items("base_model", "base_models", "base_model_sources"), card
        if adapter := source.find("adapter_config.json"):
            bases = bases or list(filter(is_hub_id, [text_of(read_json(adapter).get("base_model_name_or_path"))]))
            licensing = card if card.text("license") else read_model_card(base)
        hub_id = source.location if isinstance(source, HubModel) else ""
        return cls(
            card,
            licensing,
            hub_id,
            bases,
            text_of(config.get("_name_or_path")),
            decoder.family.architecture,
            _sampling_keys(Overlay(source, base)) if decoder.generates else {},
            _own_keys(keys, name),
        )

    def _ids(self) -> Iterator[str]:
        """What may name the model, from the surest down."""
        yield self.hub_id
        yield from (text_of(each.get("name")) for each in self.card.items("model-index") if isinstance(each, dict))
        yield _without_folders(self.saved_from)
        if re.fullmatch(r"[\w.-]+", self.card.title) and re.search(r"[\d-]", self.card.title):  # not "Introduction"
            yield self.card.title

    def _names(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """A model that nothing names is called after its base or its architecture, and its size."""
        weights = sum(tensor.size for tensor in tensors.values())
        own = _parts_of(next(filter(None, self._ids()), ""), weights)
        base = _parts_of(_without_folders(text_of(next(iter(self.base_models), ""))), weights)
        family = base.get("basename") or self.architecture.title()
        size = own.get("size_label") or _size_label(tensors)
        return {"name": f"{family} {size}", "basename": family, "size_label": size} | own

    def _found_keys(self, tensors: Mapping[str, Tensor]) -> Metadata:
        card = self.card
        stated: Metadata = {"name": card.text("name", "model_name")}
        stated |= {key: card.text(*fields) for key, fields in _TEXTS.items()}
        stated |= {key: self.licensing.text(name) for key, name in _LICENSE.items()}
        stated["tags"] = [tag for tag in card.texts("tags", "pipeline_tag") if ":/" not in tag]  # PEFT's has a path
        stated["languages"] = card.texts("languages", "language")
        found = self._names(tensors) | ({"source.repo_url": HUB + self.hub_id} if self.hub_id else {})
        keys: Metadata = {f"general.{key}": value for key, value in (*found.items(), *stated.items()) if value}
        keys |= _origins("base_model", self.base_models, HUB)
        keys |= _origins("dataset", card.items("datasets", "dataset", "dataset_sources"), f"{HUB}datasets/")
        return keys | self.sampling

    def entries_for(self, tensors: Mapping[str, Tensor], vocabulary: Metadata) -> dict[str, bytes]:
        """`tensors` have GGUF's names, and `vocabulary` is the tokenizer's keys, if the file has any."""
        found = self._found_keys(tensors)
        changes = self.own.changes_to(found)
        entries = {key: entry(key, value) for key, value in found.items() if key not in changes}
        if name := changes.get(NAME_KEY, found[NAME_KEY]):
            changes[NAME_KEY] = name_for(vocabulary, name) if vocabulary else name
        return entries | {
            key: entry_from_json(self.own.origin, key, value) for key, value in changes.items() if value is not None
        }
