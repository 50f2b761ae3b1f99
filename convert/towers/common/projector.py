"""Collects a projector file's keys and the tensors that it needs, from configs alone, and then takes those tensors."""

import json
import os
import re
from collections.abc import Callable, Mapping

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ...._errors import Error
from ...checkpoint.config import Config
from ...checkpoint.rearrange import reshaped, row_range
from ...checkpoint.source import Folder
from ...checkpoint.tensor import FLOATS, Tensor, Weights
from ...families.common.weight import Source, Weight
from ...gguf.writer import Metadata

PROJECTOR_TYPES = ("f32", "f16", "q8_0")


class Projector:
    def __init__(self, config: Config, source: Folder, text_width: int, tower: str | os.PathLike[str] | None) -> None:
        self.config, self.source, self.text_width, self.given_tower = config, source, text_width, tower
        self.processor = Config(config.path, {})  # the image processor's settings, with their defaults
        self.is_translated = False  # whether `config` and `processor` were put into transformers' terms
        self.metadata: Metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True}
        self.weights: list[Weight] = []  # their sources are named without `model.` in front
        self.computed = Weights()
        self.token_embeddings: dict[str, str] = {}  # by GGUF's name, the token whose row of the text model's it is
        self.ignored = [r"\.position_ids$", r"\.inv_freq$"]  # patterns for stored tensors that play no part
        self.complete: Callable[[Weights], Weights] = lambda weights: weights  # adds a tower from elsewhere
        self.tower_source: Folder | None = None
        self.warnings: list[str] = []  # logged once the file is written

    def set(self, prefix: str, keys: Metadata) -> None:
        self.metadata |= {f"{prefix}.{name}": value for name, value in keys.items()}

    def warn_of_llama_cpp(self, config: Config, name: str, effect: str) -> None:
        """Of a setting that only our engine follows."""
        self.warnings.append(f"{config.path}: {name} is {json.dumps(config.get(name))}, and llama.cpp {effect}.")

    def _find(self, weights: Weights, source: Source) -> Tensor:
        if not (tensor := weights.get(f"model.{source.name}")):
            raise Error(
                f"{self.config.path} calls for the tensor {source.name}, which is missing. "
                "Use a checkpoint that has its tower; --no-mmproj converts the text model alone."
            )
        if tensor.dtype not in FLOATS or tensor.shape != source.shape:
            raise Error(
                f"{tensor.origin} is {tensor.dtype} {list(tensor.shape)}, but the config gives floats of "
                f"{list(source.shape)}. Use the config that belongs to these weights."
            )
        return tensor

    def tensors(self, weights: Weights) -> Weights:
        """By GGUF's names, from the projector's share of the checkpoint."""
        tensors = {each.target: each.made_from(lambda source: self._find(weights, source)) for each in self.weights}
        used = {f"model.{source.name}" for weight in self.weights for source in weight.sources}
        for name, tensor in weights.items():
            if name not in used and not any(re.search(pattern, name) for pattern in self.ignored):
                raise Error(
                    f"{tensor.origin} has no place in the tower that the config describes. "
                    "Use the config that belongs to these weights."
                )
        return tensors | self.computed

    def rows_of(self, embedding: Tensor | None, ids: Mapping[str, int]) -> Weights:
        """The tensors that are taken from the text model's embedding."""
        rows = Weights()
        for name, token in self.token_embeddings.items():
            if not embedding or len(embedding.shape) != 2 or ids[token] >= embedding.rows:
                raise Error(
                    f"{self.source.location} has no embedding of {token}, which the projector needs. "
                    "Use a whole checkpoint, with its own tokenizer."
                )
            rows[name] = reshaped(row_range(embedding, ids[token], 1), (embedding.row_size,))
        return rows


def type_of(name: str, tensor: Tensor, wanted: Type) -> Type:
    """llama.cpp adds the tables as they are. It convolves, and transposes Gemma's projection, only in floats."""
    if len(tensor.shape) != 2 or not name.endswith(".weight") or re.search("position_embd|input_projection", name):
        return Type.F32
    return Type.F16 if tensor.row_size % GGML_QUANT_SIZES[wanted][0] else wanted
