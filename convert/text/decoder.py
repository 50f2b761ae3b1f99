"""Reads a decoder-only model's config by its family's row, and matches the checkpoint's tensors to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._errors import Error
from ..checkpoint import StoredTensor
from ..config import Config
from ..source import REMEDY_DAMAGED
from ..tensor import Tensor, copied, with_adjacent_rope_pairs
from ..writer import Metadata
from . import FAMILIES
from .family import Family, Weight
from .rope import describe_rope

# The engine's limits.
MAX_LAYERS, MAX_HEADS, MAX_HEAD_SIZE, MAX_WIDTH, MAX_VOCAB, MAX_CONTEXT = 1024, 1024, 512, 1 << 18, 1 << 22, 1 << 24


@dataclass(frozen=True)
class Size:
    value: int
    fields: str  # how config.json arrives at it


def _family_of(config: Config) -> Family:
    for family in FAMILIES:
        if config.get("model_type") in family.model_types:
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise config.refusal("model_type", f"Use a model of a supported type: {supported}.")


class Decoder:
    """Making one checks the whole config, so a model is refused before its weights are downloaded."""

    def __init__(self, config: Config) -> None:
        self.family = _family_of(config)
        given = {name: value for name, value in config.fields.items() if value is not None}
        self.config = config = Config(config.path, {**self.family.defaults, **given})
        self._refuse_inexpressible()
        self.layers = config.count("num_hidden_layers", MAX_LAYERS)
        self.context = config.count("max_position_embeddings", MAX_CONTEXT)
        self.vocab_size = config.count("vocab_size", MAX_VOCAB)
        self.width = config.count("hidden_size", MAX_WIDTH)
        self.hidden = config.count("intermediate_size", MAX_WIDTH)
        self.heads = config.count("num_attention_heads", MAX_HEADS)
        self.kv_heads = config.count("num_key_value_heads", self.heads, self.heads)
        self.head_size = config.count("head_dim", MAX_HEAD_SIZE, self.width // self.heads)
        if self.heads % self.kv_heads:
            raise config.refusal("num_key_value_heads", f"Set it to a divisor of num_attention_heads, {self.heads}.")
        if self.head_size % 2:
            raise config.refusal("head_dim", f"Heads of {self.head_size} values cannot be rotated; set an even size.")
        rope, self._rope_tensors = describe_rope(config, self.head_size, self.context)
        self.metadata = self._describe(rope)

    def _refuse_inexpressible(self) -> None:
        if self.config.get("quantization_config"):
            method = self.config.section("quantization_config").get("quant_method", "bitsandbytes")
            raise Error(
                f"{self.config.path}: quantization_config says that the weights are already quantized ({method}). "
                "Use the original checkpoint, in F32, F16 or BF16."
            )
        for name, allowed in self.family.fixed.items():
            if self.config.get(name) not in (None, *allowed):
                remedy = f"Use a model where it is {allowed[0]}." if allowed else "Use a model without it."
                raise self.config.refusal(name, f"GGUF's {self.family.architecture} cannot express that. {remedy}")

    def _describe(self, rope: Metadata) -> Metadata:
        own: Metadata = {
            "vocab_size": self.vocab_size,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.config.real("rms_norm_eps", highest=1),
        }
        name = self.family.architecture
        return {"general.architecture": name} | {f"{name}.{key}": value for key, value in (own | rope).items()}

    def _size(self, name: str) -> Size:
        head = f"head_dim {self.head_size}"
        return {
            "vocab": Size(self.vocab_size, f"vocab_size {self.vocab_size}"),
            "width": Size(self.width, f"hidden_size {self.width}"),
            "hidden": Size(self.hidden, f"intermediate_size {self.hidden}"),
            "q": Size(self.heads * self.head_size, f"num_attention_heads {self.heads} x {head}"),
            "kv": Size(self.kv_heads * self.head_size, f"num_key_value_heads {self.kv_heads} x {head}"),
        }[name]

    def _take(self, unused: dict[str, StoredTensor], weight: Weight, layer: int = 0) -> Iterator[Tensor]:
        shapes = {"weight": weight.shape}
        if weight.bias_flag and self.config.flag(weight.bias_flag, False):
            shapes["bias"] = weight.shape[:1]
        for suffix, shape in shapes.items():
            source, target = (f"{name.format(layer)}.{suffix}" for name in (weight.source, weight.target))
            if not (stored := unused.pop(source, None)):
                raise Error(f"{self.config.path} calls for the tensor {source}, which is missing. {REMEDY_DAMAGED}")
            stored.float_type()
            sizes = [self._size(name) for name in shape]
            if stored.shape != tuple(size.value for size in sizes):
                raise Error(
                    f"{stored.path}: {source} has the shape {list(stored.shape)}, but {self.config.path.name} gives "
                    f"[{', '.join(size.fields for size in sizes)}]. Use the config that belongs to these weights."
                )
            if weight.adjacent_rope_pairs:
                yield with_adjacent_rope_pairs(target, stored, self.head_size)
            else:
                yield copied(target, stored)

    def _tie(self, unused: dict[str, StoredTensor]) -> bool:
        """As in transformers, either name may hold tied weights, and two that differ stay apart."""
        embedding, output = f"{self.family.embedding.source}.weight", f"{self.family.output.source}.weight"
        if not self.config.flag("tie_word_embeddings", False):
            return False
        if output in unused:
            if embedding in unused and not unused[embedding].equals(unused[output]):
                return False
            unused[embedding] = unused.pop(output)
        return True

    def tensors(self, stored: dict[str, StoredTensor]) -> list[Tensor]:
        family = self.family
        unused = {name: tensor for name, tensor in stored.items() if not name.endswith(family.ignored_suffixes)}
        ending = [family.final_norm] if self._tie(unused) else [family.final_norm, family.output]
        tensors = [*self._rope_tensors, *self._take(unused, family.embedding)]
        for layer in range(self.layers):
            tensors += (tensor for weight in family.layer for tensor in self._take(unused, weight, layer))
        tensors += (tensor for weight in ending for tensor in self._take(unused, weight))
        for extra in unused.values():
            raise Error(
                f"{extra.path}: {extra.name} has no place in the {self.layers}-layer {family.architecture} model that "
                f"{self.config.path.name} describes. Use the config that belongs to these weights."
            )
        return tensors
