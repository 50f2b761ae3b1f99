"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after some dense layers."""

from dataclasses import replace
from typing import Any

from ..checkpoint.config import Config
from ..gguf.writer import Metadata
from .common.family import Description, Family
from .common.latent_attention import WEIGHT_KEY, describe_latent_attention, latent_attention
from .common.mixture import (
    SIGMOID,
    SOFTMAX,
    assumed_routing,
    deepseek_feed_forward,
    describe_deepseek_feed_forward,
    mtp_layer_numbers,
    settle_routing,
)
from .common.parts import SWIGLU, norms, rms_epsilon
from .common.sizes import Sizes
from .common.weight import Weight

DEPTHS_OF_LITE, VOCAB_OF_GLM = (26, 27), 154880  # by which llama.cpp tells those two


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*norms(sizes), *latent_attention(sizes), *deepseek_feed_forward(sizes, index)]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_latent_attention(sizes)
    if sizes.layers in DEPTHS_OF_LITE and keys["attention.q_lora_rank"]:
        sizes.warn(f"llama.cpp has no q_lora_rank with {sizes.layers} layers, and cannot load the file. ggsmith can.")
    return rms_epsilon(sizes) | keys | describe_deepseek_feed_forward(sizes), tensors


def _assumed(sizes: Sizes) -> Metadata:
    return assumed_routing(SIGMOID if sizes.vocab == VOCAB_OF_GLM else SOFTMAX, is_normalized=False) | {WEIGHT_KEY: 0}


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    """Older files give the sizes of whole keys and values, where later ones give those of their cache."""
    settle_routing(keys, sizes)
    for side in ("key", "value"):
        keys[f"attention.{side}_length"] = keys.pop(f"attention.{side}_length_mla", keys[f"attention.{side}_length"])
    del keys["attention.head_count_kv"]


DEEPSEEK_V3 = Family(
    architecture="deepseek2",
    model_type="deepseek_v3",
    has_experts=True,
    layer=_layer,
    unused_modules=lambda sizes: [f"model.layers.{number}" for number in mtp_layer_numbers(sizes)],
    describe=_describe,
    assumed=_assumed,
    settle=_settle,
    defaults={
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "rope_interleave": True,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
    },
    fixed={**SWIGLU, "attention_bias": (False,)},
    aliases={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
)

# transformers has no class under this name, so `verify` needs the one whose code Kimi K2 ships.
KIMI_K2 = replace(
    DEEPSEEK_V3,
    model_type="kimi_k2",
    prepared=lambda config: replace(config, fields=config.fields | {"model_type": DEEPSEEK_V3.model_type}),
)


def _with_dense_layers_counted(config: Config) -> Config:
    """Its first_k_dense_replace plays no part."""
    kinds = config.get("mlp_layer_types", ["dense"])
    count = kinds.count("dense") if isinstance(kinds, list) else 0
    if not isinstance(kinds, list) or kinds != ["dense"] * count + ["sparse"] * (len(kinds) - count):
        raise config.refusal("mlp_layer_types", "GGUF cannot express that. Use a model whose dense layers come first.")
    return replace(config, fields=config.fields | {"first_k_dense_replace": count})


GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    prepared=_with_dense_layers_counted,
    defaults={
        **DEEPSEEK_V3.defaults,
        "vocab_size": VOCAB_OF_GLM,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "num_local_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
    },
)
