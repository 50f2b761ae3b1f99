"""A whole source model: its config, tokenizer and weights, with an adapter merged in if it is one."""

import logging
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from .._errors import Error
from .adaptation import Adaptation
from .checkpoint import extras, files, quantized
from .checkpoint.adapter import Adapter
from .checkpoint.config import Config
from .checkpoint.hub import open_named, open_source
from .checkpoint.source import Folder, Overlay, Subfolder, read_json
from .checkpoint.tensor import Weights
from .decoder import Decoder
from .encoder import Encoder, is_encoder, modules_of
from .encoders import ENCODERS
from .families import MODEL_TYPES
from .like import advice_on, family_named
from .tokens.vocabulary import Vocabulary
from .towers import VISION_TYPES, vision_family_of
from .towers.common.family import IN_PROJECTOR, RENAMES
from .towers.common.projector import Projector
from .towers.llava_original import is_original

OTHER_TYPES = [name for name in (*ENCODERS, *VISION_TYPES) if name not in MODEL_TYPES]  # than those of generators


def base_of(source: Folder, adapter: Config) -> Folder:
    """As in transformers, a folder that holds a whole model beside the adapter is its own base."""
    if source.has("config.json") and any(map(source.has, files.MODEL_FILES)):
        return source
    remedy = "Give the base model's folder or hub id with --base."
    return open_named(adapter, "base_model_name_or_path", source, remedy, adapter.get("revision"))


class Checkpoint:
    """Making one checks all but the base's weights, which are not downloaded before they are asked for."""

    def __init__(
        self,
        source: Folder,
        base: str | os.PathLike[str] | None = None,
        tower: str | os.PathLike[str] | None = None,
        like: str | None = None,
    ) -> None:
        """`like` is a listed model type, whose family then reads the checkpoint in place of its own."""
        self.like, family = like, None if like is None else family_named(like)
        self.source = self.base = source
        self.adapter = None
        if source.has("adapter_config.json"):
            self.adapter = Adapter(source)
            self.base = open_source(base) if base else base_of(source, self.adapter.config)
        elif base:
            raise Error(f"{source.location} has no adapter_config.json, so it has no base. Leave out --base.")
        if self.base is not source and self.base.has("adapter_config.json"):
            raise Error(
                f"{self.base.location}, the base of {source.location}, is an adapter too. Merge that one first."
            )
        whole = Overlay(source, self.base)
        modules = modules_of(whole, self.base)
        if modules.transformer_folder:
            self.base = Subfolder(self.base, modules.transformer_folder)
        path = self.base.require("config.json", "Give a whole checkpoint, as save_pretrained writes it.")
        self.config = quantized.with_modelopt_file(Config(path, read_json(path)), self.base)
        extras.refuse_rotated_weights(self.base, self.config)
        quantized.check_method(self.config)
        self.vision = None if like else vision_family_of(self.config)
        if not like and self.config.get("model_type") not in (None, *MODEL_TYPES, *OTHER_TYPES):
            self._refuse_if_it_fits()
        self._tower = tower
        self._files = Overlay(source, self.base)
        self._projector: Projector | None = None
        if tower and not is_original(self.config):
            raise Error(f"{path} names no tower to replace. Leave out --vision-tower.")
        text_config, renames = (self.vision.text_config(self.config), RENAMES) if self.vision else (self.config, {})
        self.encoder = None
        if not like and is_encoder(self.config, modules, self.base.name):
            self.encoder = Encoder(self.config, self.adapter, modules, whole, self._files, self.base.name)
        self.decoder = self.encoder or Decoder(text_config, self.adapter, renames, OTHER_TYPES, family)
        lowercases = bool(self.encoder and self.encoder.settings.transformer.flag("do_lower_case", False))
        self.vocabulary = Vocabulary(self._files, [source, self.base], self.decoder, bool(self.vision), lowercases)
        if self.encoder:
            self.encoder.take_vocabulary(self.vocabulary)
        if not self.vision:
            extras.warn_of_own_code(self.config)
        if self.config.get("audio_config") is not None:
            logging.getLogger("ggsmith").warning(
                f"{path}: the audio tower of audio_config is left out, so the GGUF files take no sound."
            )
        self._check_assumptions()

    def _refuse_if_it_fits(self) -> None:
        """Otherwise the decoder refuses it, with the list of types. So it does if the weights cannot be read."""
        try:
            stored = files.outline(self.base)
            advice = stored and advice_on(self.config, quantized.dequantize(stored, self.config), self.source.location)
        except (Error, OSError):
            return
        if advice:
            raise self.config.refusal("model_type", f"That is not listed. {advice}")

    def _check_assumptions(self) -> None:
        """Without the hub's list of files, one that is not in the cache may still exist."""
        may_lack_template = not self.vocabulary.templates and self.decoder.generates
        for source in dict.fromkeys((self.source, self.base)):
            if "chat_template.jinja" in source.assumed_absent and may_lack_template:
                raise source.uncertainty("chat_template.jinja")
            if names := sorted(source.assumed_absent - {*files.MODEL_FILES, *files.ADAPTER_FILES}):
                logging.getLogger("ggsmith").warning(
                    f"{source.location}: the hub could not say whether these files exist, and they are not in the "
                    f"cache, so they are left out: {', '.join(names)}."
                )

    @property
    def projector(self) -> Projector:
        """Checked only when it is asked for, so that the text model converts whatever its tower is."""
        if not self.vision and self.config.get("model_type") in VISION_TYPES:
            raise self.config.refusal("vision_config", "Use a checkpoint that has its tower.")
        if not self.vision:
            raise self.config.refusal("model_type", f"A projector comes only from: {', '.join(VISION_TYPES)}.")
        if not self._projector:
            projector = Projector(self.config, self._files, self.decoder.sizes.width, self._tower)
            self.vision.describe(projector)
            tokenizer = self.vocabulary.tokenizer
            if missing := [token for token in self.vision.tokens if token not in tokenizer.ids]:
                raise Error(
                    f"{tokenizer.path} has no token {missing[0]}, which goes beside a picture. "
                    "Use the model's own tokenizer; --no-mmproj converts the text model alone."
                )
            self._projector = projector
        return self._projector

    @property
    def files_used(self) -> set[Path]:
        """So far."""
        paths = self.source.files_used | self.base.files_used
        if self._projector and self._projector.tower_source:
            paths |= self._projector.tower_source.files_used
        return paths

    @property
    def is_plain(self) -> bool:
        """Whether its weights are used as they are stored."""
        is_quantized = quantized.quantization_of(self.config).fields or quantized.has_scaled_table(self.stored)
        return not (self.adapter or is_quantized)

    @property
    def stored(self) -> Weights:
        """The base's tensors, as its files have them."""
        if named := self.config.get("transformers_weights"):
            return files.read_named(self.base, named, self.config.path)
        return files.read_first(self.base, files.MODEL_FILES)

    @cached_property
    def weights(self) -> Weights:
        """By the usual names of transformers."""
        weights = self.decoder.in_usual_form(quantized.dequantize(self.stored, self.config))
        self.decoder.tie(weights)
        return self._adapted(weights, lambda name: not self._is_in_late_tower(name))

    def _is_in_late_tower(self, name: str) -> bool:
        """The tower of a LLaVA in the original layout is known only with its projector."""
        return name.startswith("model.tower.") and is_original(self.config)

    def _adapted(self, weights: Weights, covers: Callable[[str], bool]) -> Weights:
        return Adaptation(self.adapter, self.decoder, covers).applied_to(weights) if self.adapter else weights

    @cached_property
    def tensors(self) -> Weights:
        """By GGUF's names."""
        return self.decoder.tensors(
            {name: t for name, t in self.weights.items() if not (self.vision and IN_PROJECTOR.match(name))}
        )

    @cached_property
    def projector_weights(self) -> Weights:
        own = {name: tensor for name, tensor in self.weights.items() if IN_PROJECTOR.match(name)}
        return self._adapted(self.projector.complete(own), self._is_in_late_tower)

    @cached_property
    def projector_tensors(self) -> Weights:
        tensors = self.projector.tensors(self.projector_weights)
        embedding = self.weights.get(self.decoder.embedding_name)
        return tensors | self.projector.rows_of(embedding, self.vocabulary.tokenizer.ids)
