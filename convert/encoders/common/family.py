"""What a family of embedders and rerankers says about itself."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from ...checkpoint.config import Config
from ...checkpoint.tensor import Weights
from ...families.common.family import Family
from ...families.common.sizes import Sizes
from ...families.common.weight import Weight
from ...gguf.writer import Metadata


@dataclass(frozen=True, kw_only=True)
class EncoderFamily(Family):
    heads: tuple[str, ...]  # the usual names of all modules that follow the layers. Those of no use are ignored
    classifier: Callable[[Sizes], list[Weight]] | None = None  # the head of a model for sequence classification
    classifier_pooling: Callable[[Config], str] = lambda config: "cls"
    llama_cpp_classifier_pooling: str = "cls"  # in build 9222
    llama_cpp_has_classifier: bool = True
    can_outgrow_context: Callable[[Config], bool] = lambda config: False  # whether later positions follow the same rule
    joined: Callable[[Weights], Weights] = lambda weights: weights  # turns other layouts of the tensors into one


def encoder_of(family: Family, **changes: Any) -> EncoderFamily:
    """From the family of a generator with the same layers."""
    return EncoderFamily(**{each.name: getattr(family, each.name) for each in fields(family)} | changes)


def activation_keys(config: Config, name: str) -> Metadata:
    """No key is exact GELU."""
    activation = config.get(name, "gelu")
    if activation in ("gelu", "gelu_python"):
        return {}
    return {"hidden_activation": "silu" if activation in ("silu", "swish") else "gelu_pytorch_tanh"}
