"""Reads a decoder-only model's config by its family's row, and matches the checkpoint's tensors to it."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping

from ..._errors import Error
from ..checkpoint.config import Config
from ..checkpoint.source import REMEDY_DAMAGED
from ..checkpoint.tensor import FLOATS, Stored, Tensor, Weights, some_rows, stacked
from ..gguf.writer import Metadata
from . import FAMILIES, MODEL_TYPES
from .family import OUTPUT, Family, Weight
from .sizes import Sizes

_FIXED_EVERYWHERE: dict[str, tuple[object, ...]] = {"is_causal": (True,), "per_layer_config": ({}, [])}


def _family_of(config: Config, other_types: Iterable[str]) -> tuple[Family, Config]:
    """Also gives the text model's own fields."""
    for family in FAMILIES:
        if config.get("model_type") == family.model_type:
            return family, config
        if family.wrapper_type and config.get("model_type") == family.wrapper_type:
            logging.getLogger("ggsmith").warning(f"{config.path}: the GGUF file holds the text model alone.")
            outer = {
                name: value for name, value in config.fields.items() if name.endswith(("_token_id", "_embeddings"))
            }
            return family, Config(config.path, config.section("text_config").fields | outer)
    raise config.refusal("model_type", f"Use a model of a supported type: {', '.join([*MODEL_TYPES, *other_types])}.")


def _unfused(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """transformers 5 may save a layer's experts as [expert, gate and up, width] and [expert, width, hidden]."""
    for name, tensor in weights.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) or len(tensor.shape) != 3:
            yield name, tensor
            continue
        parts = found[2].split("_")
        rows = tensor.shape[1] // len(parts)
        for index in range(min(tensor.shape[0] * len(parts), 1 << 12)):
            expert, part = divmod(index, len(parts))
            yield f"{found[1]}.{expert}.{parts[part]}_proj.weight", some_rows(tensor, index * rows, rows)


class Decoder:
    """Making one checks the whole config, so a model is refused before its weights are downloaded."""

    def __init__(
        self, config: Config, vocab_size: int | None, renames: Mapping[str, str], other_types: Iterable[str]
    ) -> None:
        """`renames` are those of a model around this one. `other_types` only complete a message."""
        self.family, config = _family_of(config, other_types)
        self._renames = [*renames.items(), *self.family.renames.items()]
        aliases, fields = self.family.aliases, {**self.family.defaults, **config.fields}
        used = {name: alias for name, alias in aliases.items() if alias in fields}
        fields |= {name: fields[alias] for name, alias in used.items()} | (
            {"vocab_size": vocab_size} if vocab_size else {}
        )
        self.config = Config(config.path, fields, used)
        self._refuse_inexpressible()
        self.sizes = Sizes(self.config, has_experts=any("{}" in weight.source for weight in self.family.layer))
        keys, self._computed = self.family.describe(self.sizes)
        name = self.family.architecture
        self.metadata: Metadata = {"general.architecture": name}
        self.metadata |= {f"{name}.{key}": value for key, value in (self.sizes.keys() | keys).items()}
        self.embedding_name, self.output_name = (f"{each.source}.weight" for each in (self.family.before[0], OUTPUT))
        self.is_tied = self.config.flag("tie_word_embeddings", False)

    def _refuse_inexpressible(self) -> None:
        for name, allowed in {**_FIXED_EVERYWHERE, **self.family.fixed}.items():
            if self.config.get(name) not in (None, *allowed):
                remedy = f"Use a model where it is {allowed[0]}." if allowed else "Use a model without it."
                raise self.config.refusal(name, f"GGUF's {self.family.architecture} cannot express that. {remedy}")

    def usual_name(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name if name.startswith(("model.", "transformer.", "lm_head.")) else f"model.{name}"

    def in_usual_form(self, stored: Weights) -> Weights:
        """One name and one layout for each tensor, and none that transformers would ignore."""
        weights = Weights()
        for name, tensor in _unfused(stored):
            if re.search(self.family.ignored, name):
                continue
            # A dequantized tensor is no longer stored, and has the usual layout in every family.
            usual = (
                tensor.transposed()
                if isinstance(tensor, Stored) and re.search(self.family.transposed, name)
                else tensor
            )
            if (earlier := weights.setdefault(self.usual_name(name), usual)) is not usual:
                raise Error(f"{earlier.origin} is also stored as {name}. {REMEDY_DAMAGED}")
        return weights

    def tie(self, weights: Weights) -> None:
        """As in transformers, either name may hold tied weights. Afterwards both do."""
        if self.is_tied and (either := weights.get(self.embedding_name) or weights.get(self.output_name)):
            weights.setdefault(self.embedding_name, either)
            weights.setdefault(self.output_name, either)

    def _take_one(self, unused: Weights, name: str, shape: tuple[str, ...]) -> Tensor:
        if not (tensor := unused.pop(name, None)):
            if packed := unused.get(name.replace(".weight", ".qweight")):
                raise Error(
                    f"{packed.origin} is quantized, but {self.config.path} does not say how. "
                    "Add its quantization_config."
                )
            raise Error(f"{self.config.path} calls for the tensor {name}, which is missing. {REMEDY_DAMAGED}")
        if tensor.dtype not in FLOATS:
            raise Error(
                f"{tensor.origin} is {tensor.dtype}, and no quantization_config says how to read that. "
                "Use a checkpoint in F32, F16 or BF16."
            )
        lengths, fields = zip(*map(self.sizes.named, shape), strict=True)
        if tensor.shape != lengths:
            raise Error(
                f"{tensor.origin} has the shape {list(tensor.shape)}, but {self.config.path.name} gives "
                f"[{', '.join(fields)}]. Use the config that belongs to these weights."
            )
        return tensor

    def _take(self, unused: Weights, weight: Weight, layer: int | None = None) -> Iterator[tuple[str, Tensor]]:
        source = weight.source if layer is None else self.family.layer_prefix.format(layer) + weight.source
        target = weight.target if layer is None else f"blk.{layer}.{weight.target}"
        has_bias = self.config.flag(weight.bias, False) if isinstance(weight.bias, str) else weight.bias
        for suffix, shape in [("weight", weight.shape), ("bias", weight.shape[:1])][: 1 + has_bias]:
            names = [
                f"{source.format(expert)}.{suffix}" for expert in range(self.sizes.experts if "{}" in source else 1)
            ]
            parts = [weight.change(self._take_one(unused, name, shape), self.sizes) for name in names]
            yield f"{target}.{suffix}", stacked(parts) if "{}" in source else parts[0]

    def tensors(self, weights: Weights) -> Weights:
        """The file's tensors by GGUF's names, from those in the usual form."""
        unused, family, tensors = dict(weights), self.family, dict(self._computed)
        for weight in family.before:
            tensors.update(self._take(unused, weight))
        for layer in range(self.sizes.layers):
            tensors.update(each for weight in family.layer for each in self._take(unused, weight, layer))
        tensors.update([*self._take(unused, family.final_norm), *self._take(unused, OUTPUT)])
        if self.is_tied and tensors["token_embd.weight"].equals(tensors["output.weight"]):  # two that differ stay apart
            del tensors["output.weight"]
        for name, extra in unused.items():
            if not name.endswith(".bias") or extra.floats().any():  # GPTQ gives every layer a bias, of zeros
                raise Error(
                    f"{extra.origin} has no place in the {self.sizes.layers}-layer {family.model_type} model that "
                    f"{self.config.path.name} describes. Use the config that belongs to these weights."
                )
        return tensors
