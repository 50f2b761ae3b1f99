"""The text model of Qwen3-VL, dense or with experts: Qwen3 with interleaved M-RoPE."""

import logging
from dataclasses import replace

from ..checkpoint.config import Config
from .common.family import Description
from .common.parts import rms_epsilon
from .common.rope import PLAIN_ROPE_TYPES, describe_rope, kind_field, rope_settings
from .common.sections import interleaved_sections, settle_sections
from .common.sizes import MAX_LAYERS, Sizes
from .qwen3 import QWEN3
from .qwen3_moe import QWEN3_MOE

# How many of the tower's layers add to the first text layers. A key, and a field that the tower fills in.
DEEPSTACK_LAYERS = "n_deepstack_layers"

_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5}


def _deepstack_layers(sizes: Sizes) -> int:
    count = sizes.config.count(DEEPSTACK_LAYERS, MAX_LAYERS, 0, lowest=0)
    if count >= sizes.layers:
        logging.getLogger("ggsmith").warning(
            f"{sizes.config.path}: deepstack_visual_indexes reach the last of the {sizes.layers} text layers, and "
            "llama.cpp aborts on such a model. ggsmith runs the file correctly."
        )
    return count


def _describe(sizes: Sizes) -> Description:
    rope = rope_settings(sizes.config)
    if rope.get(kind_field(rope)) == "mrope":
        rope = Config(rope.path, rope.fields | {"rope_type": "default"})
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, rope)
    keys |= interleaved_sections(sizes, sizes.head, (24, 20, 20))
    keys[DEEPSTACK_LAYERS] = _deepstack_layers(sizes)
    if sizes.experts:
        keys["expert_feed_forward_length"] = sizes.hidden
    return rms_epsilon(sizes) | keys, tensors


QWEN3_VL_TEXT = replace(
    QWEN3,
    architecture="qwen3vl",
    model_type="qwen3_vl_text",
    describe=_describe,
    settle=settle_sections,
    assumed=lambda sizes: {DEEPSTACK_LAYERS: 0},
    defaults={**_DEFAULTS, "num_key_value_heads": 32, "head_dim": 128},
)

QWEN3_VL_MOE_TEXT = replace(
    QWEN3_MOE,
    architecture="qwen3vlmoe",
    model_type="qwen3_vl_moe_text",
    describe=_describe,
    settle=settle_sections,
    assumed=QWEN3_VL_TEXT.assumed,
    defaults={
        **_DEFAULTS,
        "num_key_value_heads": 16,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    },
    unread=("norm_topk_prob",),  # its router always normalizes
)
