from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Weight:
    """One tensor, or with `bias_flag` a weight and its bias. Names have no `.weight` at the end."""

    source: str
    target: str
    shape: tuple[str, ...]  # names of the sizes in decoder.py
    bias_flag: str | None = None  # the config field that says whether there is a bias
    adjacent_rope_pairs: bool = False


@dataclass(frozen=True)
class Family:
    architecture: str  # GGUF's name
    model_types: tuple[str, ...]  # transformers' names
    defaults: Mapping[str, Any]  # what transformers assumes for a field that config.json lacks
    fixed: Mapping[str, tuple[Any, ...]]  # fields that change the answer, and the only values that GGUF can express
    embedding: Weight
    layer: tuple[Weight, ...]  # {} in a name is the layer's number
    final_norm: Weight
    output: Weight
    ignored_suffixes: tuple[str, ...]  # of tensors that transformers ignores too
