"""The tower of Qwen3-VL, Qwen3.5 and Qwen4: Qwen2-VL's, with a table of positions interpolated to the picture.

In Qwen3-VL, some layers have a merger of their own, whose tokens add to the first text layers (deepstack).
"""

import math
from dataclasses import replace
from typing import Any

from ..checkpoint.config import Config
from ..families.common.sizes import MAX_LAYERS
from ..families.common.weight import Weight, module, parameter, within
from ..families.qwen3_vl import DEEPSTACK_LAYERS
from .common.family import VisionFamily, inner_config
from .common.processor import HALF_COLOURS
from .common.projector import Projector
from .common.qwen import MERGE, PIXEL_KEYS, describe_processor, patch_kernels, read_qwen_tower, without_image_size
from .common.tower import Tower, describe_tower

MOST_POSITIONS = 512**2
_WITH_DEEPSTACK = ("qwen3_vl", "qwen3_vl_moe")
_DEPTH = 27
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": _DEPTH,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
_USUAL_PROCESSOR = {**HALF_COLOURS, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
_DEEPSTACK_KEY = "clip.vision.is_deepstack_layers"


def _listed_deepstack_layers(config: Config) -> list[int]:
    """Each has the merger of its place in this list."""
    if config.get("model_type") not in _WITH_DEEPSTACK:
        return []
    section = config.section("vision_config")
    layers = section.get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(layers, list) or any(type(layer) not in (int, float) or layer % 1 for layer in layers):
        raise section.refusal("deepstack_visual_indexes", "Set it to a list of the tower's layers.")
    return list(map(int, layers))


def _deepstack_mergers(config: Config) -> dict[int, int]:
    """The number of each layer's merger. transformers never runs one for a repeated layer, or for one it lacks."""
    if not (listed := _listed_deepstack_layers(config)):
        return {}
    section = config.section("vision_config")
    depth = section.count("depth", MAX_LAYERS, section.get("num_hidden_layers", _DEPTH))
    return {layer: listed.index(layer) for layer in range(depth) if layer in listed}


def _text_config(config: Config) -> Config:
    own = {"model_type": f"{config.get('model_type')}_text", DEEPSTACK_LAYERS: len(_deepstack_mergers(config))}
    return Config(config.path, inner_config(config).fields | own)


def _layer(tower: Tower) -> list[Weight]:
    width, hidden = tower.width, tower.hidden
    return [
        *module("norm1", "ln1", (width,), bias=True),
        *module("norm2", "ln2", (width,), bias=True),
        *module("attn.qkv", "attn_qkv", (3 * width, width), bias=True),
        *module("attn.proj", "attn_out", (width, width), bias=True),
        *module("mlp.linear_fc1", "ffn_up", (hidden, width), bias=True),
        *module("mlp.linear_fc2", "ffn_down", (width, hidden), bias=True),
    ]


def _position_count(tower: Tower) -> int:
    count = tower.config.count("num_position_embeddings", MOST_POSITIONS, 2304)
    if math.isqrt(count) ** 2 != count:
        raise tower.config.refusal("num_position_embeddings", "GGUF cannot express that. Use a square number.")
    return count


def _weights(tower: Tower, text_width: int, mergers: dict[int, int]) -> list[Weight]:
    merged = tower.width * MERGE**2
    weights = [
        *patch_kernels(tower),
        parameter("tower.patch_embed.proj.bias", "v.patch_embd.bias", (tower.width,)),
        *module("tower.pos_embed", "v.position_embd", (_position_count(tower), tower.width)),
    ]
    for index in range(tower.layers):
        weights += within(f"tower.blocks.{index}.", f"v.blk.{index}.", _layer(tower))
    deepstack_merger = [
        *module("norm", "norm", (merged,), bias=True),
        *module("linear_fc1", "fc1", (merged, merged), bias=True),
        *module("linear_fc2", "fc2", (text_width, merged), bias=True),
    ]
    for layer, number in mergers.items():
        weights += within(f"tower.deepstack_merger_list.{number}.", f"v.deepstack.{layer}.", deepstack_merger)
    weights += module("tower.merger.norm", "v.post_ln", (tower.width,), bias=True)
    weights += module("tower.merger.linear_fc1", "mm.0", (merged, merged), bias=True)
    weights += module("tower.merger.linear_fc2", "mm.2", (text_width, merged), bias=True)
    return weights


def _describe(projector: Projector) -> None:
    section, mergers = projector.config.section("vision_config"), _deepstack_mergers(projector.config)
    tower = read_qwen_tower(section, _DEFAULTS)
    describe_tower(projector, "qwen3vl_merger", tower, tower.layers)
    projector.metadata["clip.vision.spatial_merge_size"] = MERGE
    projector.metadata[_DEEPSTACK_KEY] = [layer in mergers for layer in range(tower.layers)]
    projector.weights += _weights(tower, projector.text_width, mergers)
    for number in range(len(_listed_deepstack_layers(projector.config))):
        if number not in mergers.values():
            projector.ignored.append(rf"\.deepstack_merger_list\.{number}\.")
    describe_processor(projector, tower, _USUAL_PROCESSOR)


def _meaning(keys: dict[str, Any]) -> dict[str, Any]:
    layers = keys.get("clip.vision.block_count")
    none = [False] * min(layers, MAX_LAYERS) if isinstance(layers, int) else None
    return without_image_size({"clip.vision.spatial_merge_size": MERGE, _DEEPSTACK_KEY: none} | keys)


QWEN3_VL = VisionFamily(
    model_types=_WITH_DEEPSTACK,
    text_config=_text_config,
    describe=_describe,
    last_weight="tower.merger.linear_fc2.weight",
    meaning=_meaning,
    optional_keys=PIXEL_KEYS,
    tokens=("<|vision_start|>", "<|vision_end|>"),
)

# Many of its fine-tunes keep the whole model's config, but only the text model's weights.
QWEN3_5 = replace(
    QWEN3_VL,
    model_types=("qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"),
    text_config=lambda config: config,
    has_tower=lambda config: config.get("vision_config") is not None,
    is_optional=True,
)
