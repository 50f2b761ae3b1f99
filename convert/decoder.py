"""Reads a decoder-only model's config as its family says, and matches the checkpoint's tensors to it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .._errors import Error
from .checkpoint.adapter import FUSED_EXPERTS, Adapter
from .checkpoint.config import Config, explained
from .checkpoint.rearrange import row_range, split_rows, transposed
from .checkpoint.source import REMEDY_MISWRITTEN
from .checkpoint.tensor import FLOATS, Stored, Tensor, Weights
from .families import FAMILIES, MODEL_TYPES
from .families.common.family import UNCAPPED_LOGITS, Family
from .families.common.meaning import meaning_of
from .families.common.sizes import MAX_EXPERTS, MAX_VOCAB, Sizes
from .families.common.weight import Source, Weight, module, within
from .gguf.writer import Metadata
from .towers.common.family import IN_PROJECTOR

OUTPUT = "lm_head"
MTP_PREFIX = "model.mtp."
_DENSE_QWEN4 = ("qwen4", "qwen4_text")
_FIXED_EVERYWHERE: dict[str, tuple[object, ...]] = {"is_causal": (True,)}
_SAME_LAYERS: dict[str, tuple[object, ...]] = {"per_layer_config": ({}, [])}


def _family_of(config: Config, other_types: Iterable[str]) -> tuple[Family, Config]:
    """Also gives the text model's own fields."""
    for family in FAMILIES:
        if config.get("model_type") == family.model_type:
            return family, config
        if family.wrapper_type and config.get("model_type") == family.wrapper_type:
            outer = {
                name: value for name, value in config.fields.items() if name.endswith(("_token_id", "_embeddings"))
            }
            if outer.get("pad_token_id") is None:  # Gemma 4 reads the text model's own
                outer.pop("pad_token_id", None)
            outer = {
                **family.wrapper_defaults,
                **{name: outer[name] for name in outer if name not in family.inner_fields},
            }
            outer |= {} if family.wrapper_caps_logits else UNCAPPED_LOGITS
            return family, Config(config.path, config.section("text_config").fields | outer)
    if config.get("model_type") in _DENSE_QWEN4:
        raise config.refusal(
            "model_type",
            "GGUF has no layout for the dense Qwen4: llama.cpp's qwen4exp needs experts in every layer. "
            "Use a qwen4_moe or qwen4_exp model.",
        )
    raise config.refusal("model_type", f"Use a model of a supported type: {', '.join([*MODEL_TYPES, *other_types])}.")


def _completed(config: Config, family: Family, adapter: Adapter | None) -> Config:
    """With the family's defaults, and with each field under Llama's name too."""
    fields = {**family.defaults, **{name: value for name, value in config.fields.items() if name not in family.unread}}
    aliases = {name: alias for name, alias in family.aliases.items() if alias in fields}
    fields |= {name: fields[alias] for name, alias in aliases.items()}
    fields = family.prepared(Config(config.path, fields, aliases)).fields
    if adapter:
        rows = adapter.vocab_size or Config(config.path, fields).count("vocab_size", MAX_VOCAB)
        fields["vocab_size"] = max(rows, adapter.least_vocab_size)
    fields |= dict.fromkeys(family.token_tables.values(), fields.get("vocab_size"))
    return Config(config.path, fields, aliases)


def _with_outputs_first(matrices: list[Tensor], last_name: str, width: int) -> list[Tensor]:
    """Qwen3-VL's experts are published as [inputs, outputs]. As in transformers, only their shape tells."""
    rows, columns = matrices[0].shape
    usual_side, other_side = (rows, columns) if last_name == "down_proj" else (columns, rows)
    return list(map(transposed, matrices)) if usual_side != width == other_side else matrices


def _with_experts_apart(weights: Weights, width: int, usual_name: Callable[[str], str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights.items():
        owner, _, last_name = usual_name(name).rpartition(".")
        is_fused = owner.endswith(".experts") and last_name in FUSED_EXPERTS and len(tensor.shape) == 3
        if not is_fused:
            yield name, tensor
            continue
        part_names = FUSED_EXPERTS[last_name]
        if not 0 < tensor.shape[0] <= MAX_EXPERTS or tensor.shape[1] % len(part_names):
            raise Error(
                f"{tensor.origin} has the shape {list(tensor.shape)}, which no experts have. {REMEDY_MISWRITTEN}"
            )
        for expert, matrix in enumerate(_with_outputs_first(split_rows(tensor, tensor.shape[0]), last_name, width)):
            for part_name, part in zip(part_names, split_rows(matrix, len(part_names)), strict=True):
                yield f"{owner}.{expert}.{part_name}.weight", part


def _all_weights(family: Family, sizes: Sizes) -> list[Weight]:
    weights = module(family.embedding, "token_embd", (sizes.vocab, sizes.width))
    weights += family.before_layers(sizes)
    for index in range(sizes.layers):
        weights += within(f"{family.layer_prefix}.{index}.", f"blk.{index}.", family.layer(sizes, index))
    weights += family.after_layers(sizes)
    return weights + module(OUTPUT, "output", (sizes.vocab, sizes.width))


class Decoder:
    """Making one checks the whole config, so a model is refused before its weights are downloaded."""

    generates = True  # and so is expected to have generation_config.json and a chat template

    def __init__(
        self,
        config: Config,
        adapter: Adapter | None,
        renames: Mapping[str, str],
        other_types: Iterable[str],
        family: Family | None = None,
    ) -> None:
        """`renames` are those of a vision model around this one. `other_types` only complete a message. Without
        a `family`, the config's model_type chooses one."""
        self.family, config = (family, config) if family else _family_of(config, other_types)
        self.warnings: list[str] = []  # about the file
        self.family = self.family.for_config(config) or self.family
        self._has_tower = bool(renames)
        self._renames = [*renames.items(), *self.family.renames.items()]
        self.config = _completed(config, self.family, adapter)
        self._refuse_inexpressible()
        experts = self.family.has_experts
        self.sizes = Sizes.of(self.config, self.config.flag(experts, False) if isinstance(experts, str) else experts)
        self._renames += self.family.renames_for(self.sizes).items()
        keys, self._computed = self.family.describe(self.sizes)
        architecture = self.family.architecture
        self.metadata: Metadata = {"general.architecture": architecture}
        self.metadata |= {f"{architecture}.{key}": value for key, value in (self.sizes.keys() | keys).items()}
        self.wanted = _all_weights(self.family, self.sizes)
        self._unused = tuple(f"{name}." for name in self.family.unused_modules(self.sizes))
        self.embedding_name, self.output_name = f"{self.family.embedding}.weight", f"{OUTPUT}.weight"
        self.is_tied = self.config.flag("tie_word_embeddings", False)

    def _refuse_inexpressible(self) -> None:
        same_layers = {} if self.family.has_per_layer_config else _SAME_LAYERS
        for name, allowed in {**_FIXED_EVERYWHERE, **same_layers, **self.family.fixed}.items():
            if self.config.get(name) not in (None, *allowed):
                remedy = f"Use a model where it is {allowed[0]}." if allowed else "Use a model without it."
                raise self.config.refusal(name, f"GGUF's {self.family.architecture} cannot express that. {remedy}")

    def accept_architecture(self, found: object) -> None:
        """Of another converter's file. llama.cpp's has called Mistral Small 3 both llama and mistral3."""
        if (self.family.model_type, found) == ("mistral", "mistral3"):
            self.family = replace(self.family, architecture="mistral3")
            self.metadata = {re.sub(r"^llama\.", "mistral3.", key): value for key, value in self.metadata.items()}
            self.metadata["general.architecture"] = "mistral3"

    def meaning_of(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Of the keys of any converter's file of this model."""
        return meaning_of(metadata, self.family, self.sizes, self.metadata)

    def usual_name(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name if name.startswith(("model.", "transformer.", f"{OUTPUT}.")) else f"model.{name}"

    def ignores(self, name: str) -> bool:
        usual_name = self.usual_name(name)
        if self._has_tower and IN_PROJECTOR.match(usual_name):  # the text model by itself would ignore it
            return False
        return bool(re.search(self.family.ignored, name)) or usual_name.startswith(self._unused)

    def is_mtp(self, usual_name: str) -> bool:
        """Whether it is in a layer for multi-token prediction, which mtp.py converts."""
        return bool(self.family.mtp_layer) and usual_name.startswith(MTP_PREFIX)

    def is_stored_transposed(self, name: str) -> bool:
        return bool(self.family.transposed and re.search(self.family.transposed, name))

    def in_usual_form(self, stored: Weights) -> Weights:
        """One name and one layout for each tensor, and none that transformers would ignore."""
        weights = Weights()
        used = {name: tensor for name, tensor in stored.items() if not self.ignores(name)}
        apart = _with_experts_apart(used, self.sizes.width, self.usual_name)
        for name, tensor in used.items() if self.family.keeps_experts_stacked else apart:
            # A dequantized tensor is no longer stored, and has the usual layout in every family.
            if isinstance(tensor, Stored) and tensor.size and self.is_stored_transposed(name):
                tensor = transposed(tensor)
            usual_name = self.usual_name(name)
            if usual_name in weights:
                raise Error(f"{weights[usual_name].origin} is also stored as {name}. {REMEDY_MISWRITTEN}")
            if usual_name in self.family.token_tables and tensor.rows > self.sizes.vocab:
                tensor = row_range(tensor, 0, self.sizes.vocab)  # no token has the other rows
            weights[usual_name] = tensor
        return self.family.joined(weights)

    def tie(self, weights: Weights) -> None:
        """As in transformers, either name may hold tied weights. Afterwards both do."""
        either = weights.get(self.embedding_name) or weights.get(self.output_name)
        if self.is_tied and either:
            weights.setdefault(self.embedding_name, either)
            weights.setdefault(self.output_name, either)

    def _find(self, weights: Weights, source: Source) -> Tensor:
        if not (tensor := weights.get(source.name)):
            if packed := weights.get(source.name.replace(".weight", ".qweight")) or weights.get(
                f"{source.name}_blocks"
            ):
                raise Error(
                    f"{packed.origin} is quantized, but {self.config.path} does not say how. "
                    "Add its quantization_config."
                )
            raise Error(
                f"{self.config.path} calls for the tensor {source.name}, which is missing. "
                "Use a whole language model, with the config that belongs to its weights."
            )
        if tensor.dtype not in FLOATS:
            raise Error(
                f"{tensor.origin} is {tensor.dtype}, and no quantization_config says how to read that. "
                "Use a checkpoint in F32, F16 or BF16."
            )
        if tensor.shape != source.shape:
            raise Error(
                f"{tensor.origin} has the shape {list(tensor.shape)}, but {self.config.path.name} gives "
                f"[{', '.join(map(explained, source.shape))}]. Use the config that belongs to these weights."
            )
        return tensor

    def _refuse_unused(self, wanted: list[Weight], weights: Weights) -> None:
        used = {source.name for weight in wanted for source in weight.sources}
        for name, tensor in weights.items():
            if name in used:
                continue
            if name.endswith(".bias") and not tensor.floats().any():  # GPTQ gives every layer a bias, of zeros
                continue
            raise Error(
                f"{tensor.origin} has no place in the {self.sizes.layers}-layer {self.family.model_type} model that "
                f"{self.config.path.name} describes. Use the config that belongs to these weights."
            )

    def matched(self, wanted: list[Weight], weights: Weights) -> Weights:
        """The wanted tensors by GGUF's names. They must use up those that are given."""
        tensors = {weight.target: weight.made_from(lambda source: self._find(weights, source)) for weight in wanted}
        self._refuse_unused(wanted, weights)
        return tensors

    def fits(self, stored: Weights) -> bool:
        """Whether these are this model's tensors, by their names and shapes alone."""
        self.tie(weights := self.in_usual_form(stored))
        shapes = {name: tensor.shape for name, tensor in weights.items() if not self.is_mtp(name)}
        return shapes == {name: shape for weight in self.wanted for name, shape in weight.sources}

    def metadata_with(self, weights: Weights) -> Metadata:
        """With the keys that a checkpoint stores as tensors."""
        stored = self.family.take_keys(self.sizes, dict(weights))
        return self.metadata | {f"{self.family.architecture}.{key}": value for key, value in stored.items()}

    def tensors(self, weights: Weights) -> Weights:
        """The file's tensors by GGUF's names, from those in the usual form."""
        own = {name: tensor for name, tensor in weights.items() if not self.is_mtp(name)}
        self.family.take_keys(self.sizes, own)
        tensors = self._computed | self.matched(self.wanted, own)
        may_share = self.is_tied and self.family.llama_cpp_has_tie
        if may_share and tensors["token_embd.weight"].equals(tensors["output.weight"]):  # two that differ stay apart
            del tensors["output.weight"]
        return tensors
