"""Qwen2-VL and Qwen2.5-VL: a tower with RoPE over a picture of any size, and a merger of two by two patches."""

from ..checkpoint.config import Config
from ..families.common.sizes import MAX_WIDTH
from ..families.common.weight import Weight, module, within
from .common.family import VisionFamily, inner_config
from .common.projector import Projector
from .common.qwen import MERGE, PIXEL_KEYS, describe_processor, patch_kernels, read_qwen_tower, without_image_size
from .common.tower import Tower, describe_tower, part_of_qkv

WINDOW = 112  # llama.cpp has no key for it
_DEFAULTS = {"num_attention_heads": 16, "num_hidden_layers": 32, "patch_size": 14}


def _text_config(config: Config) -> Config:
    """Older configs have the text model's fields at the top."""
    inner = inner_config(config) if config.get("text_config") else config
    return Config(config.path, inner.fields | {"model_type": "qwen2_vl_text"})


def _read_tower(section: Config, is_gated: bool) -> Tower:
    if section.get("window_size", WINDOW) != WINDOW:
        raise section.refusal("window_size", f"GGUF cannot express that. Use a model where it is {WINDOW}.")
    if is_gated:
        fields = {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"} | section.fields
    else:  # here hidden_size is the text model's
        width = section.count("embed_dim", MAX_WIDTH, 1280)
        sizes = {"hidden_size": width, "intermediate_size": int(width * section.real("mlp_ratio", 4, MAX_WIDTH))}
        fields = {"hidden_act": "quick_gelu"} | section.fields | sizes
    return read_qwen_tower(Config(section.path, fields), _DEFAULTS)


def _full_attention_period(tower: Tower) -> int:
    """0 if no layer has windows."""
    given = tower.config.get("fullatt_block_indexes", [7, 15, 23, 31])
    full = [layer for layer in range(tower.layers) if isinstance(given, list) and layer in given]
    period = (full[0] if full else tower.layers) + 1
    if not isinstance(given, list) or full != list(range(period - 1, tower.layers, period)):
        raise tower.config.refusal(
            "fullatt_block_indexes", "GGUF cannot express that. Use a model where every n-th layer is full."
        )
    return 0 if period == 1 else period


def _layer(tower: Tower, is_gated: bool) -> list[Weight]:
    width, hidden = tower.width, tower.hidden
    up, down = tower.feed_forward_names
    weights = [
        *module("norm1", "ln1", (width,), bias=not is_gated),
        *module("norm2", "ln2", (width,), bias=not is_gated),
        *module("attn.qkv", "attn_q", (3 * width, width), bias=True, change=part_of_qkv(0)),
        *module("attn.qkv", "attn_k", (3 * width, width), bias=True, change=part_of_qkv(1)),
        *module("attn.qkv", "attn_v", (3 * width, width), bias=True, change=part_of_qkv(2)),
        *module("attn.proj", "attn_out", (width, width), bias=True),
    ]
    if is_gated:
        weights += module("mlp.gate_proj", "ffn_gate", (hidden, width), bias=True)
        weights += module("mlp.up_proj", up, (hidden, width), bias=True)
        weights += module("mlp.down_proj", down, (width, hidden), bias=True)
    else:
        weights += module("mlp.fc1", up, (hidden, width), bias=True)
        weights += module("mlp.fc2", down, (width, hidden), bias=True)
    return weights


def _weights(tower: Tower, text_width: int, is_gated: bool) -> list[Weight]:
    weights = patch_kernels(tower)
    for index in range(tower.layers):
        weights += within(f"tower.blocks.{index}.", f"v.blk.{index}.", _layer(tower, is_gated))
    merged = tower.width * MERGE**2
    weights += module("tower.merger.ln_q", "v.post_ln", (tower.width,), bias=not is_gated)
    weights += module("tower.merger.mlp.0", "mm.0", (merged, merged), bias=True)
    weights += module("tower.merger.mlp.2", "mm.2", (text_width, merged), bias=True)
    return weights


def _describe(projector: Projector) -> None:
    is_gated = projector.config.get("model_type") == "qwen2_5_vl"
    tower = _read_tower(projector.config.section("vision_config"), is_gated)
    describe_tower(projector, "qwen2.5vl_merger" if is_gated else "qwen2vl_merger", tower, tower.layers)
    if is_gated:
        projector.set("clip.vision", {"n_wa_pattern": _full_attention_period(tower)})
    projector.weights += _weights(tower, projector.text_width, is_gated)
    describe_processor(projector, tower)


QWEN2_VL = VisionFamily(
    model_types=("qwen2_vl", "qwen2_5_vl"),
    text_config=_text_config,
    describe=_describe,
    last_weight="tower.merger.mlp.2.weight",
    meaning=without_image_size,
    optional_keys=PIXEL_KEYS,
)
