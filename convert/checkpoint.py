"""A whole source model: its config, tokenizer and weights, with an adapter merged in if it is one."""

import os
from functools import cached_property
from pathlib import Path

from .._errors import Error
from .config import Config, optional_config
from .hub import is_hub_id, open_source
from .source import Folder, Overlay, read_json
from .text.decoder import Decoder
from .tokens.vocabulary import Vocabulary
from .weights import files, quantized
from .weights.lora import Adapter
from .weights.tensor import Weights


def _base_of(source: Folder, adapter: Config) -> Folder:
    """As in transformers, a folder that holds a whole model beside the adapter is its own base."""
    if source.has("config.json") and any(map(source.has, files.MODEL_FILES)):
        return source
    name, remedy = adapter.get("base_model_name_or_path"), "Give the base model's folder or hub id with --base."
    if isinstance(name, str) and name and "\0" not in name:
        for folder in (Path(name), Path(source.location, name)):
            if os.path.isdir(folder):  # noqa: PTH112 - false for a name that is too long, where Path raises
                return Folder(str(folder))
        if is_hub_id(name):
            try:
                return open_source(name, adapter.get("revision"))
            except Error as error:
                raise adapter.refusal("base_model_name_or_path", f"{error} {remedy}") from None
    raise adapter.refusal("base_model_name_or_path", f"That is no folder here. {remedy}")


class Checkpoint:
    """Making one checks all but the base's weights, which are not downloaded before they are asked for."""

    def __init__(self, source: Folder, base: str | os.PathLike[str] | None = None) -> None:
        self.source = self.base = source
        self.adapter = None
        if source.has("adapter_config.json"):
            self.adapter = Adapter(source, optional_config(source, "adapter_config.json"))
            self.base = open_source(base) if base else _base_of(source, self.adapter.config)
        elif base:
            raise Error(f"{source.location} has no adapter_config.json, so it has no base. Leave out --base.")
        if self.base is not source and self.base.has("adapter_config.json"):
            raise Error(
                f"{self.base.location}, the base of {source.location}, is an adapter too. Merge that one first."
            )
        path = self.base.require("config.json", "Give a whole checkpoint, as save_pretrained writes it.")
        self.config = Config(path, read_json(path))
        quantized.check_method(self.config)
        self.decoder = Decoder(self.config, self.adapter.vocab_size if self.adapter else None)
        self.vocabulary = Vocabulary(Overlay(source, self.base), [source, self.base], self.decoder)

    @property
    def files_used(self) -> set[Path]:
        return self.source.files_used | self.base.files_used

    @property
    def is_plain(self) -> bool:
        """Whether its weights are used as they are stored."""
        return not (self.adapter or self.config.get("quantization_config"))

    @cached_property
    def weights(self) -> Weights:
        """By the usual names of transformers."""
        named = self.config.get("transformers_weights")
        stored = (
            files.read_named(self.base, named, self.config.path)
            if named
            else files.read_first(self.base, files.MODEL_FILES)
        )
        decoder, adapter = self.decoder, self.adapter
        weights = decoder.in_usual_form(quantized.dequantize(stored, self.config))
        if adapter:
            weights |= decoder.in_usual_form(adapter.wrapped)
        decoder.tie(weights)
        if adapter:  # PEFT trains the two sides of a tie apart, unless it is told otherwise
            weights |= decoder.in_usual_form(adapter.retrained)
            adapter.merge_into(weights, decoder.usual_name)
            if decoder.is_tied and adapter.config.flag("ensure_weight_tying", False):
                weights[decoder.output_name] = weights[decoder.embedding_name]
        return weights

    @cached_property
    def tensors(self) -> Weights:
        """By GGUF's names."""
        return self.decoder.tensors(self.weights)
