"""Merges a PEFT LoRA adapter into its base's weights."""

import math
import re
from collections.abc import Callable

import numpy as np

from ..._errors import Error
from .config import Config
from .files import ADAPTER_FILES, read_first
from .source import REMEDY_DAMAGED, Folder, expecting_layout
from .tensor import F32, Array, Tensor, Weights

# Kinds of LoRA that are no sum of the base and two matrices' product.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_REMEDY_UNMERGEABLE = "Merge it with PEFT's merge_and_unload, and convert the result."
_REMEDY_BASE = "Give the model that it was trained on with --base."


class Adapter:
    def __init__(self, source: Folder, config: Config) -> None:
        self.config = config
        if config.get("peft_type") != "LORA":
            raise config.refusal("peft_type", _REMEDY_UNMERGEABLE)
        if config.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
            raise config.refusal("task_type", "Use an adapter for CAUSAL_LM.")
        for name in _UNMERGEABLE:
            if config.get(name):
                raise config.refusal(name, _REMEDY_UNMERGEABLE)
        if str(config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
            raise config.refusal("init_lora_weights", f"That changes the base too. {_REMEDY_UNMERGEABLE}")
        stored = read_first(source, ADAPTER_FILES)
        if not stored:
            raise Error(f"{source.location}: the adapter has no tensors. {REMEDY_DAMAGED}")
        self._modules: dict[str, Weights] = {}  # the parts of each, by their names after `lora_`
        self.wrapped: Weights = {}  # base tensors that were saved again, such as a resized embedding
        self.retrained: Weights = {}  # whole tensors that were trained beside the adapter
        for name, tensor in stored.items():
            name = name.removeprefix("base_model.model.")
            if found := re.fullmatch(r"(.+)\.lora_(.+?)(\.weight)?", name):
                self._modules.setdefault(found[1], {})[found[2]] = tensor
            elif ".base_layer." in name:
                self.wrapped[name.replace(".base_layer.", ".")] = tensor
            else:
                self.retrained[name] = tensor

    @property
    def vocab_size(self) -> int | None:
        """Of the embedding that it brings, which may have grown."""
        whole = self.wrapped | self.retrained
        return next((whole[name].rows for name in whole if re.search(r"\b(embed_tokens|wte)\.weight$", name)), None)

    def _setting(self, module: str, name: str, patterns: str) -> float:
        """PEFT's default for both the rank and alpha is 8."""
        own = self.config.section(patterns)
        with expecting_layout(self.config.path):
            key = next((key for key in own.fields if re.match(rf"(.*\.)?({key})$", module)), None)
        return self.config.real(name, 8) if key is None else own.real(key)

    def _scale(self, module: str, down: Tensor) -> float:
        rank = self._setting(module, "r", "rank_pattern")
        if down.rows != rank:
            raise Error(
                f"{down.origin} has the rank {down.rows}, but {self.config.path.name} says {rank:g}. {REMEDY_DAMAGED}"
            )
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)

    def _merge_module(self, weights: Weights, module: str, target: str, parts: Weights) -> None:
        origin, is_embedding = next(iter(parts.values())).origin, "embedding_A" in parts
        has_norms = self.config.flag("use_dora", False)
        down_name, up_name = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
        wanted = {down_name, up_name, "magnitude_vector"} if has_norms else {down_name, up_name}
        if parts.keys() - {"B.bias"} != wanted or (is_embedding and has_norms):
            raise Error(
                f"{origin}: its module has the parts {', '.join(sorted(parts))}, "
                f"which cannot be merged. {_REMEDY_UNMERGEABLE}"
            )
        if not (base := weights.get(f"{target}.weight")):
            raise Error(f"{origin} adapts {target}, which the base lacks. {_REMEDY_BASE}")
        down, up = parts[down_name], parts[up_name]
        norms, scale = parts.get("magnitude_vector"), self._scale(module, down)
        shape = (down.row_size, up.rows) if is_embedding else (up.rows, down.row_size)
        if shape != base.shape or up.shape[1:] != (down.rows,) or (norms and norms.size != base.rows):
            raise Error(
                f"{origin} is for a matrix of {list(shape)}, but {base.origin} is {list(base.shape)}. {_REMEDY_BASE}"
            )

        def read(first: int, count: int) -> Array:
            left = down.floats().T[first : first + count] if is_embedding else up.floats(first, count)
            right = up.floats().T if is_embedding else down.floats()
            merged = base.floats(first, count) + scale * (left.astype(np.float64) @ right.astype(np.float64))
            if norms:
                merged *= norms.floats().reshape(-1, 1)[first : first + count] / np.linalg.norm(
                    merged, axis=1, keepdims=True
                )
            return np.asarray(merged, F32)

        weights[f"{target}.weight"] = base.derive(read, F32)
        if added := parts.get("B.bias"):
            if not (bias := weights.get(f"{target}.bias")) or bias.shape != added.shape:
                raise Error(f"{added.origin} has no bias of the base to join. Train the adapter without lora_bias.")
            weights[f"{target}.bias"] = bias.derive(lambda *rows: bias.floats(*rows) + scale * added.floats(*rows), F32)

    def merge_into(self, weights: Weights, rename: Callable[[str], str]) -> None:
        """The matrices must be [outputs, inputs], whatever the base stores, so `fan_in_fan_out` has no part."""
        for module, parts in self._modules.items():
            self._merge_module(weights, module, rename(f"{module}.weight").removesuffix(".weight"), parts)
