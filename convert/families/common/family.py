"""What a family says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...checkpoint.config import Config
from ...checkpoint.tensor import Weights
from ...gguf.writer import Metadata
from .sizes import Sizes
from .weight import Weight, module

Description = tuple[Metadata, Weights]  # keys, without the architecture in front, and computed tensors

# A model around a text model applies the output matrix itself, and leaves out this step.
UNCAPPED_LOGITS = {"final_logit_softcapping": None}


def _final_norm(sizes: Sizes) -> list[Weight]:
    return module("model.norm", "output_norm", (sizes.width,))


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # GGUF's name
    model_type: str  # transformers' name
    wrapper_type: str | None = None  # of a multimodal model that has this one as its text_config
    wrapper_caps_logits: bool = False  # whether that model, too, applies final_logit_softcapping
    wrapper_defaults: Mapping[str, Any] = field(default_factory=dict)  # for that model's own token ids
    inner_fields: tuple[str, ...] = ()  # token ids that the text model reads itself, whatever that model's are

    # The config
    defaults: Mapping[str, Any]  # what transformers assumes for a field that config.json lacks
    fixed: Mapping[str, tuple[Any, ...]]  # fields that change the answer, and the only values that GGUF can express
    aliases: Mapping[str, str] = field(default_factory=dict)  # Llama's name of a field: this family's
    unread: tuple[str, ...] = ()  # fields that the shared code reads, but not this family's forward pass
    prepared: Callable[[Config], Config] = lambda config: config  # turns other layouts of the fields into one
    for_config: Callable[[Config], "Family | None"] = lambda config: None  # a sibling that this config needs
    has_per_layer_config: bool = False  # whether it honours that field
    has_experts: bool | str = False  # or the field that says so

    # The keys
    describe: Callable[[Sizes], Description]  # beyond the sizes, whose keys it may also replace
    take_keys: Callable[[Sizes, Weights], Metadata] = lambda sizes, weights: {}  # removes the tensors that become keys
    assumed: Callable[[Sizes], Metadata] = lambda sizes: {}  # what an absent key means, beyond those in meaning.py
    settle: Callable[[dict[str, Any], Sizes], None] = lambda keys, sizes: None  # gives a file's keys one spelling
    llama_cpp_has_window: bool = False
    llama_cpp_has_tie: bool = True  # or else a tied output matrix is stored again
    has_gemma4_tokenizer: bool = False  # whether to write that tokenizer model, if it can express the tokenizer

    # The weights, in the file's order
    embedding: str = "model.embed_tokens"
    token_tables: Mapping[str, str] = field(default_factory=dict)  # others with a row for each token: their rows' field
    before_layers: Callable[[Sizes], list[Weight]] = lambda sizes: []
    layer: Callable[[Sizes, int], list[Weight]]  # for a layer's index, by their names within that layer
    after_layers: Callable[[Sizes], list[Weight]] = _final_norm
    layer_prefix: str = "model.layers"
    keeps_experts_stacked: bool = False  # `layer` names gate_up_proj and down_proj whole, and not expert by expert
    mtp_layer: Callable[[Sizes, int], list[Weight]] | None = None  # for multi-token prediction, by names after `mtp.`
    llama_cpp_has_mtp: bool = True  # whether build 9222 loads a file with those

    # Patterns for the names of stored tensors
    renames: Mapping[str, str] = field(default_factory=dict)  # other spellings that transformers takes
    renames_for: Callable[[Sizes], Mapping[str, str]] = lambda sizes: {}  # more, which depend on the sizes
    ignored: str = r"\.rotary_emb\.inv_freq$"
    unused_modules: Callable[[Sizes], list[str]] = lambda sizes: []  # ignored too; by their usual names
    joined: Callable[[Weights], Weights] = lambda weights: weights  # makes one tensor of those stored in shards
    transposed: str | None = None  # stored as [inputs, outputs]
