"""Sorts the tensors that PEFT saves, and merges them into the base's. The result is PEFT's model as it runs.

M.lora_A.weight, M.lora_B.weight              a linear layer's or a convolution's update, B @ A
M.lora_embedding_A, M.lora_embedding_B        an embedding's, transposed
M.lora_B.bias, M.lora_magnitude_vector        from lora_bias, and from use_dora
M.base_layer.lora_A.weight                    each target parameter of M wraps the one before it
M.token_adapter.trainable_tokens_delta        whole rows, despite the name
M.base_layer.weight, M.original_module.weight the base's tensor, saved again since it may have been resized
M.weight, M.modules_to_save.weight            a tensor that takes the base's place
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..._errors import Error
from . import lora
from .adapter_config import REMEDY_UNMERGEABLE, AdapterConfig
from .config import optional_config
from .files import ADAPTER_FILES, read_first
from .rearrange import reshaped, split_rows, stacked
from .source import Folder
from .tensor import FLOATS, Tensor, Weights

# transformers 5 holds a layer's experts as [expert, gate and up, width] and [expert, width, hidden].
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
# The matrices that a module may have, in the order in which PEFT wraps them.
_PARAMETERS = ("weight", "in_proj_weight", "query", "proj")
_BESIDE_THE_ADAPTER = "non_lora_trainables.bin"  # where LLaVA's own code saves the projector that it trained
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora|monteclora)_|\.trainable_tokens_original\b")
_TOKEN_MATRIX = re.compile(r"\b(embed_tokens|wte|lm_head)(\.weight)?$")
_REMEDY_BASE = "Give the model that it was trained on with --base."
_REMEDY_RESIZED = "If the vocabulary was resized, save the adapter with save_embedding_layers=True."

Rename = Callable[[str], str | None]  # to a tensor's usual name; None for one that is to be passed over


class TrainedTokens(NamedTuple):
    ids: list[int]
    rows: Tensor

    def put_into(self, matrix: Tensor) -> Tensor:
        if self.rows.shape[1:] != matrix.shape[1:]:
            raise Error(f"{self.rows.origin} does not have the width of {matrix.origin}. {_REMEDY_BASE}")
        if len({id_ for id_ in self.ids if id_ >= matrix.rows}) < max(self.ids) + 1 - matrix.rows:
            raise Error(
                f"{self.rows.origin} has the token {max(self.ids)}, but {matrix.origin} has only {matrix.rows} rows. "
                f"{_REMEDY_RESIZED}"
            )
        return lora.with_rows_replaced(matrix, self.ids, self.rows)


class Adapter:
    def __init__(self, source: Folder) -> None:
        config = optional_config(source, "adapter_config.json")
        self.config = AdapterConfig(config.path, config.fields)
        self.config.check()
        stored = read_first(source, ADAPTER_FILES)
        if not stored:
            raise Error(f"{source.location}: the adapter has no tensors. Save it again, with its weights gathered.")
        if source.has(_BESIDE_THE_ADAPTER):
            stored = read_first(source, [_BESIDE_THE_ADAPTER]) | stored
        self.base_tensors: Weights = {}
        self.replacements: Weights = {}
        self.tokens: dict[str, TrainedTokens] = {}  # by module
        self.wrappers: dict[str, Weights] = {}  # the parts of each, by their names after `lora_`
        for name, tensor in stored.items():
            self._sort(name.replace("_orig_mod.", "").removeprefix("base_model.model."), tensor)

    def _sort(self, name: str, tensor: Tensor) -> None:
        plain_name = re.sub(r"\.(base_layer|original_module|token_adapter|modules_to_save(\.default)?)\b", "", name)
        if _ONLY_FOR_TRAINING.search(name):
            return
        if not tensor.size:
            raise Error(f"{tensor.origin} is empty. Save the adapter again, with its weights gathered.")
        if found := re.fullmatch(r"(.+)\.lora_(.+?)(\.weight)?", name):
            self.wrappers.setdefault(found[1], {})[found[2]] = tensor
        elif found := re.fullmatch(r"(.+)\.trainable_tokens_delta(\.default)?", plain_name):
            if ids := self.config.token_ids(found[1], tensor.rows):
                self.tokens[found[1]] = TrainedTokens(ids, tensor)
            elif not found[1].endswith("lm_head"):  # a tied output matrix repeats the embedding's
                raise self.config.refusal("trainable_token_indices", f"Add the tokens of {found[1]}.")
        elif re.search(r"\.(base_layer|original_module)\.", name):
            self.base_tensors[plain_name] = tensor
        else:
            self.replacements[plain_name] = tensor

    @property
    def vocab_size(self) -> int | None:
        """Of the embedding or the output matrix that it brings or adapts."""
        for name, tensor in (self.base_tensors | self.replacements).items():
            if _TOKEN_MATRIX.search(name):
                return tensor.rows
        for parts in (parts for module, parts in self.wrappers.items() if _TOKEN_MATRIX.search(module)):
            if "embedding_A" in parts:
                return parts["embedding_A"].row_size
            if "B" in parts:
                return parts["B"].rows
        return None

    @property
    def least_vocab_size(self) -> int:
        """Trained tokens may be new ones, past the base's rows."""
        return max((max(each.ids) + 1 for name, each in self.tokens.items() if _TOKEN_MATRIX.search(name)), default=0)

    def _update(self, target: str, parts: Weights, experts: int = 1) -> lora.Update:
        origin, is_embedding = next(iter(parts.values())).origin, "embedding_A" in parts
        down_name, up_name = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
        wanted = {down_name, up_name} | ({"magnitude_vector"} if self.config.flag("use_dora", False) else set())
        if parts.keys() - {"B.bias"} != wanted or any(part.dtype not in FLOATS for part in parts.values()):
            raise Error(
                f"{origin}: its module has the parts {', '.join(sorted(parts))}, "
                f"which cannot be merged. {REMEDY_UNMERGEABLE}"
            )
        down, up, rank = lora.as_matrix(parts[down_name]), lora.as_matrix(parts[up_name]), self.config.rank(target)
        if down.rows != rank * experts or up.shape[1:] != (down.rows,):
            raise Error(
                f"{down.origin} has the rank {down.rows / experts:g}, but {self.config.path.name} says {rank:g}. "
                "Use the config and the base that belong to this adapter."
            )
        update = lora.Update(up, down, self.config.scale(target))
        return update.transposed() if is_embedding else update

    def _merge_matrix(self, weights: Weights, name: str, target: str, parts: Weights) -> None:
        base, update, is_embedding = weights[name], self._update(target, parts), "embedding_A" in parts
        matrix, norms = lora.as_matrix(base), parts.get("magnitude_vector")
        if update.shape != matrix.shape or (norms and norms.size != matrix.shape[1 if is_embedding else 0]):
            is_resized = _TOKEN_MATRIX.search(name) and update.shape[1:] == matrix.shape[1:]
            raise Error(
                f"{update.left.origin} is for a matrix of {list(update.shape)}, but {base.origin} is "
                f"{list(matrix.shape)}. {_REMEDY_RESIZED if is_resized else _REMEDY_BASE}"
            )
        merged = update.added_to(matrix)
        if norms:
            merged = (lora.with_column_norms if is_embedding else lora.with_row_norms)(merged, norms)
        weights[name] = merged if merged.shape == base.shape else reshaped(merged, base.shape)
        if added := parts.get("B.bias"):
            bias_name = f"{name.removesuffix('weight')}bias"
            if not (bias := weights.get(bias_name)) or bias.shape != added.shape:
                raise Error(f"{added.origin} has no bias of the base to join. Train the adapter without lora_bias.")
            weights[bias_name] = lora.with_scaled_sum(bias, added, update.scale)

    def _merge_experts(self, weights: Weights, owner: str, target: str, parts: Weights) -> None:
        """The base's experts are apart, and so are each one's gate and up matrices."""
        part_names, experts = FUSED_EXPERTS[target.rpartition(".")[2]], 0
        while all(f"{owner}.{experts}.{part}.weight" in weights for part in part_names):
            experts += 1
        if not experts:
            raise Error(f"{next(iter(parts.values())).origin} adapts {owner}, which the base lacks. {_REMEDY_BASE}")
        whole = self._update(target, parts, experts)
        for expert in range(experts):
            names = [f"{owner}.{expert}.{part}.weight" for part in part_names]
            update, first = whole.of_expert(expert, experts), weights[names[0]]
            shape = (len(names) * first.rows, first.row_size)
            if update.shape == shape[::-1] and (update.shape != shape or self.config.has_transposed_experts):
                update = update.transposed()
            if update.shape != shape or any(weights[name].shape != first.shape for name in names):
                raise Error(
                    f"{update.left.origin} is for experts of {list(update.shape)}, but the base's are {list(shape)}. "
                    f"{_REMEDY_BASE}"
                )
            for index, name in enumerate(names):
                weights[name] = update.of_rows(index * first.rows, first.rows).added_to(weights[name])

    def _merge_stack(self, weights: Weights, name: str, target: str, parts: Weights) -> None:
        """For experts that stay in one tensor. The base stores them transposed, so every PEFT has the outputs in B."""
        stack = weights[name]
        whole = self._update(target, parts, experts := stack.shape[0])
        if whole.shape != stack.shape[1:]:
            raise Error(
                f"{whole.left.origin} is for experts of {list(whole.shape)}, but the base's are "
                f"{list(stack.shape[1:])}. {_REMEDY_BASE}"
            )
        matrices = enumerate(split_rows(stack, experts))
        weights[name] = stacked([whole.of_expert(expert, experts).added_to(matrix) for expert, matrix in matrices])

    def _merge_module(self, weights: Weights, module: str, owner: str, wrappers: list[Weights]) -> None:
        """`owner` is the module's usual name, and `wrappers` has the innermost first."""
        are_experts = owner.endswith(".experts")
        has_no_gate = f"{owner}.0.up_proj.weight" in weights and f"{owner}.0.gate_proj.weight" not in weights
        of_experts = ["up_proj" if has_no_gate else "gate_up_proj", "down_proj"]
        present = of_experts if are_experts else [name for name in _PARAMETERS if f"{owner}.{name}" in weights]
        targeted = [name for name in present if self.config.targets_parameter(f"{module}.{name}")]
        origin = next(iter(wrappers[0].values())).origin
        if not present:
            raise Error(f"{origin} adapts {owner}, which the base lacks. {_REMEDY_BASE}")
        if len(targeted) != len(wrappers) and (targeted or are_experts or len(wrappers) > 1):
            raise self.config.refusal("target_parameters", f"Set it to the parameters that {origin} was trained on.")
        if not targeted:
            self._merge_matrix(weights, f"{owner}.{present[0]}", module, wrappers[0])
            return
        for name, parts in zip(targeted, wrappers, strict=True):
            if are_experts and f"{owner}.{name}" in weights:
                self._merge_stack(weights, f"{owner}.{name}", f"{module}.{name}", parts)
            elif are_experts:
                self._merge_experts(weights, owner, f"{module}.{name}", parts)
            else:
                self._merge_matrix(weights, f"{owner}.{name}", f"{module}.{name}", parts)

    def merge_into(self, weights: Weights, rename: Rename) -> None:
        """The matrices must be [outputs, inputs], whatever the base stores, so `fan_in_fan_out` has no part."""
        modules: dict[str, list[Weights]] = {}
        for wrapper in sorted(self.wrappers, key=len, reverse=True):
            modules.setdefault(wrapper.replace(".base_layer", ""), []).append(self.wrappers[wrapper])
        for module, wrappers in modules.items():
            if not (name := rename(f"{module}.weight")):
                continue
            self._merge_module(weights, module, name.removesuffix(".weight"), wrappers)
            # Inside torch's MultiheadAttention, PEFT adds out_proj's update twice, in training too.
            if module.endswith(".out_proj") and module.removesuffix(".out_proj") in modules:
                matrices = {part: tensor for part, tensor in wrappers[0].items() if part != "B.bias"}
                self._merge_matrix(weights, name, module, matrices)
