"""Mixtures of experts beyond Mixtral's: DeepSeek V3's router, shared experts, and dense first layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...checkpoint.rearrange import reshaped
from ...gguf.writer import Metadata
from .parts import experts, feed_forward
from .sizes import MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH, Sizes
from .weight import Weight, module, parameter

SOFTMAX, SIGMOID = 1, 2  # the values of expert_gating_func
DENSE_KEY = "leading_dense_block_count"
NUMBERED_MATRICES = {r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj."}
ALL_LAYERS_SPARSE: dict[str, tuple[Any, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}


def of_one_expert(sizes: Sizes) -> Sizes:
    return replace(sizes, hidden=sizes.config.size("moe_intermediate_size", MAX_WIDTH))


def choice_biases(sizes: Sizes, source: str = "mlp.gate.e_score_correction_bias") -> Weight:
    return parameter(source, "exp_probs_b.bias", (sizes.experts,))


def shared_expert(sizes: Sizes, source: str, hidden: int) -> list[Weight]:
    return [
        *module(f"{source}.gate_proj", "ffn_gate_shexp", (hidden, sizes.width)),
        *module(f"{source}.up_proj", "ffn_up_shexp", (hidden, sizes.width)),
        *module(f"{source}.down_proj", "ffn_down_shexp", (sizes.width, hidden)),
    ]


def qwen_shared_width(sizes: Sizes) -> int:
    return sizes.config.size("shared_expert_intermediate_size", MAX_WIDTH)


def qwen_shared_expert(sizes: Sizes) -> list[Weight]:
    """A gate of its own weighs its result."""
    as_vector = partial(reshaped, shape=(sizes.width,))
    return [
        *module("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, sizes.width), change=as_vector),
        *shared_expert(sizes, "mlp.shared_expert", qwen_shared_width(sizes)),
    ]


def describe_router(sizes: Sizes) -> Metadata:
    """transformers scores by the sigmoid whatever scoring_func says."""
    config = sizes.config
    keys: Metadata = {"expert_gating_func": SIGMOID, "expert_feed_forward_length": of_one_expert(sizes).hidden}
    keys["expert_weights_norm"] = config.flag("norm_topk_prob", False)
    keys["expert_weights_scale"] = config.real("routed_scaling_factor")
    groups = config.count("n_group", MAX_EXPERTS)
    if (used := config.count("topk_group", groups)) == groups:
        return keys
    size, rest = divmod(sizes.experts, groups)
    if rest or size < 2:
        raise config.refusal("n_group", f"Set it so that the {sizes.experts} experts make equal groups of 2 or more.")
    if used * size < sizes.experts_used:
        raise config.refusal("topk_group", f"Set it so that the groups hold a token's {sizes.experts_used} experts.")
    return keys | {"expert_group_count": groups, "expert_group_used_count": used}


def _dense_layers(sizes: Sizes) -> int:
    return min(sizes.config.count("first_k_dense_replace", MAX_LAYERS, lowest=0), sizes.layers)


def _shared_count(sizes: Sizes) -> int:
    return sizes.config.count("n_shared_experts", MAX_WIDTH // of_one_expert(sizes).hidden)


def deepseek_feed_forward(sizes: Sizes, index: int) -> list[Weight]:
    if index < _dense_layers(sizes):
        return feed_forward(sizes)
    one = of_one_expert(sizes)
    shared = shared_expert(sizes, "mlp.shared_experts", _shared_count(sizes) * one.hidden)
    return [*experts(one), choice_biases(sizes), *shared]


def describe_deepseek_feed_forward(sizes: Sizes) -> Metadata:
    return describe_router(sizes) | {DENSE_KEY: _dense_layers(sizes), "expert_shared_count": _shared_count(sizes)}


def mtp_layer_numbers(sizes: Sizes) -> range:
    """DeepSeek and GLM number their layers for multi-token prediction after the model's own."""
    name = "num_mtp_layers" if "num_mtp_layers" in sizes.config.fields else "num_nextn_predict_layers"
    return range(sizes.layers, sizes.layers + sizes.config.count(name, MAX_LAYERS, 1, lowest=0))


def assumed_routing(scoring: int, is_normalized: bool) -> Metadata:
    return {"expert_gating_func": scoring, "expert_weights_norm": is_normalized, "expert_weights_scale": 1}


def settle_routing(keys: dict[str, Any], sizes: Sizes) -> None:
    """Groups count only if some are left out. The tensors show the shared experts."""
    if keys.get("expert_group_count", 1) == keys.get("expert_group_used_count", 1):
        keys["expert_group_count"] = keys["expert_group_used_count"] = None
    for key in ("expert_shared_count", "expert_shared_feed_forward_length"):
        keys.pop(key, None)
    keys.setdefault(DENSE_KEY, None)
