"""What a family's row can say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.tensor import Tensor, Weights
from ..gguf.writer import Metadata
from .sizes import Sizes


@dataclass(frozen=True)
class Weight:
    """A module's weight, and perhaps its bias. In a layer, `source` and `target` are relative to that layer."""

    source: str  # with {} for an expert's number, all the experts' matrices are stacked
    target: str
    shape: tuple[str, ...]  # as in Sizes.named
    bias: bool | str = False  # or the config field that says whether there is one
    change: Callable[[Tensor, Sizes], Tensor] = lambda tensor, sizes: tensor


@dataclass(frozen=True)
class Family:
    architecture: str  # GGUF's name
    model_type: str  # transformers' name
    layer: tuple[Weight, ...]
    describe: Callable[[Sizes], tuple[Metadata, Weights]]  # keys beyond the sizes, unprefixed, and computed tensors
    defaults: Mapping[str, Any]  # what transformers assumes for a field that config.json lacks
    fixed: Mapping[str, tuple[Any, ...]]  # fields that change the answer, and the only values that GGUF can express
    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's name of a field: this family's
    layer_prefix: str = "model.layers.{}."
    before: tuple[Weight, ...] = (Weight("model.embed_tokens", "token_embd", ("vocab", "width")),)  # that one first
    final_norm: Weight = Weight("model.norm", "output_norm", ("width",))
    # Patterns for the names of stored tensors.
    renames: Mapping[str, str] = field(default_factory=dict)  # other spellings that transformers takes
    ignored: str = r"\.rotary_emb\.inv_freq$"
    transposed: str = "$^"  # stored as [inputs, outputs]
    wrapper_type: str | None = None  # of a multimodal model that has this one as its text_config


OUTPUT = Weight("lm_head", "output", ("vocab", "width"))
