"""Collects a projector file's keys and the tensors that it needs, from configs alone, and then takes those tensors."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED, Folder
from ..checkpoint.tensor import FLOATS, Tensor, Weights, some_rows
from ..gguf.writer import Metadata

PROJECTOR_TYPES = ("f32", "f16", "q8_0")

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Wanted:
    source: str
    shape: tuple[int, ...]
    change: Change


def third(index: int) -> Change:
    """Of a fused Q, K and V."""

    def change(tensor: Tensor) -> Tensor:
        rows = tensor.rows // 3
        part = some_rows(tensor, index * rows, rows)
        return part.derive(part.read, shape=(rows, *tensor.shape[1:]))

    return change


class Projector:
    def __init__(self, config: Config, source: Folder, text_width: int, tower: str | os.PathLike[str] | None) -> None:
        self.config, self.source, self.text_width, self.given_tower = config, source, text_width, tower
        self.processor = Config(config.path, {})  # the image processor's settings, with their defaults
        self.is_translated = (
            False  # whether `config` and `processor` are not the checkpoint's, but in transformers' terms
        )
        self.metadata: Metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True}
        self.computed = Weights()
        self.unused = r"\.position_ids$|\.inv_freq$"  # a pattern for stored tensors that play no part
        self.complete: Callable[[Weights], Weights] = lambda weights: weights  # adds a tower from elsewhere
        self.tower_source: Folder | None = None
        self._wanted: dict[str, _Wanted] = {}

    def set(self, prefix: str, keys: Metadata) -> None:
        self.metadata |= {f"{prefix}.{name}": value for name, value in keys.items()}

    def want(self, source: str, target: str, shape: tuple[int, ...], change: Change = lambda tensor: tensor) -> None:
        self._wanted[target] = _Wanted(f"model.{source}", shape, change)

    def want_module(
        self,
        source: str,
        target: str,
        shape: tuple[int, ...],
        bias: bool = True,
        change: Change = lambda tensor: tensor,
    ) -> None:
        for suffix, lengths in [("weight", shape), ("bias", shape[:1])][: 1 + bias]:
            self.want(f"{source}.{suffix}", f"{target}.{suffix}", lengths, change)

    def _take(self, weights: Weights, wanted: _Wanted) -> Tensor:
        if not (tensor := weights.get(wanted.source)):
            raise Error(
                f"{self.config.path} calls for the tensor {wanted.source.removeprefix('model.')}, which is missing. "
                f"{REMEDY_DAMAGED} --no-mmproj converts the text model alone."
            )
        if tensor.dtype not in FLOATS or tensor.shape != wanted.shape:
            raise Error(
                f"{tensor.origin} is {tensor.dtype} {list(tensor.shape)}, but the config gives floats of "
                f"{list(wanted.shape)}. Use the config that belongs to these weights."
            )
        return wanted.change(tensor)

    def tensors(self, weights: Weights) -> Weights:
        """By GGUF's names, from the projector's share of the checkpoint."""
        tensors = {target: self._take(weights, wanted) for target, wanted in self._wanted.items()}
        for name in weights.keys() - {wanted.source for wanted in self._wanted.values()}:
            if not re.search(self.unused, name):
                raise Error(
                    f"{weights[name].origin} has no place in the tower that the config describes. "
                    "Use the config that belongs to these weights."
                )
        return tensors | self.computed


def type_of(name: str, tensor: Tensor, wanted: Type) -> Type:
    """llama.cpp adds the tables as they are, and convolves only with F32 or F16."""
    if len(tensor.shape) != 2 or not name.endswith(".weight") or "position_embd" in name:
        return Type.F32
    return Type.F16 if tensor.row_size % GGML_QUANT_SIZES[wanted][0] else wanted
