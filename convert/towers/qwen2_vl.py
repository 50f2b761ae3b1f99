"""Qwen2-VL and Qwen2.5-VL: a tower with RoPE over a picture of any size, and a merger of two by two patches."""

from dataclasses import replace

from ..checkpoint.config import Config
from ..checkpoint.rearrange import Order, reshaped, take_rows
from ..checkpoint.tensor import Tensor
from ..families.common.sizes import MAX_WIDTH
from ..families.common.weight import Change, Weight, module, parameter, within
from .common.family import VisionFamily, inner_config, without
from .common.processor import CLIP_COLOURS, MAX_PIXELS, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import Tower, describe_tower, part_of_qkv, read_tower

WINDOW, MERGE, FRAMES = 112, 2, 2  # llama.cpp has no keys for these
_FIXED = {"spatial_merge_size": MERGE, "temporal_patch_size": FRAMES, "window_size": WINDOW, "in_channels": 3}
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
_DEFAULTS = {"num_attention_heads": 16, "num_hidden_layers": 32, "patch_size": 14}


def _text_config(config: Config) -> Config:
    """Older configs have the text model's fields at the top."""
    inner = inner_config(config) if config.get("text_config") else config
    return Config(config.path, inner.fields | {"model_type": "qwen2_vl_text"})


def _read_tower(section: Config, is_gated: bool) -> Tower:
    for name, value in _FIXED.items():
        if section.get(name, value) != value:
            raise section.refusal(name, f"GGUF cannot express that. Use a model where it is {value}.")
    if (rope := section.section("rope_parameters")).get("rope_theta", 1e4) != 1e4:
        raise rope.refusal("rope_theta", "GGUF cannot express that in a tower. Use a model where it is 10000.")
    fields = section.fields | {name: section.get(alias) for name, alias in _ALIASES.items() if section.get(alias)}
    if is_gated:
        fields = {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"} | fields
    else:  # here hidden_size is the text model's
        width = section.count("embed_dim", MAX_WIDTH, 1280)
        sizes = {"hidden_size": width, "intermediate_size": int(width * section.real("mlp_ratio", 4, MAX_WIDTH))}
        fields = {"hidden_act": "quick_gelu"} | fields | sizes
    tower = read_tower(Config(section.path, fields | {"layer_norm_eps": 1e-6, "image_size": 560}, _ALIASES), _DEFAULTS)
    if tower.width // tower.heads % 4:
        raise tower.config.refusal("num_attention_heads", "Use a tower whose head size is a multiple of 4.")
    return replace(tower, side=20 * MERGE * tower.patch)  # which only sizes llama.cpp's first run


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


def _frame(index: int) -> Change:
    """One frame's kernel, out of [width, channel, frame, row, column]."""

    def change(kernel: Tensor) -> Tensor:
        width, channels, frames, rows, columns = kernel.shape
        of_frame = take_rows(kernel, Order.grid(width * channels, frames, rows).part(1, index))
        return reshaped(of_frame, (width, channels, rows, columns))

    return change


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
    kernel_shape = (tower.width, 3, FRAMES, tower.patch, tower.patch)
    weights = [
        parameter("tower.patch_embed.proj.weight", "v.patch_embd.weight", kernel_shape, _frame(0)),
        parameter("tower.patch_embed.proj.weight", "v.patch_embd.weight.1", kernel_shape, _frame(1)),
    ]
    for index in range(tower.layers):
        weights += within(f"tower.blocks.{index}.", f"v.blk.{index}.", _layer(tower, is_gated))
    merged = tower.width * MERGE**2
    weights += module("tower.merger.ln_q", "v.post_ln", (tower.width,), bias=not is_gated)
    weights += module("tower.merger.mlp.0", "mm.0", (merged, merged), bias=True)
    weights += module("tower.merger.mlp.2", "mm.2", (text_width, merged), bias=True)
    return weights


def _describe_processor(projector: Projector, tower: Tower) -> None:
    shape = {"patch_size": tower.patch, "merge_size": MERGE, "temporal_patch_size": FRAMES}
    settings = with_defaults(saved_processor(projector.source), {**CLIP_COLOURS, **shape})
    describe_colours(projector, settings)
    for name, value in shape.items():
        if settings.get(name) != value:
            raise settings.refusal(name, f"Set it to the tower's, {value}.")
    size = settings.section("size")
    for end, edge, usual in (("min", "shortest_edge", 56 * 56), ("max", "longest_edge", 28 * 28 * 1280)):
        pixels = settings.count(f"{end}_pixels", 2**62, size.get(edge, size.get(f"{end}_pixels", usual)))
        projector.set("clip.vision", {f"image_{end}_pixels": min(pixels, MAX_PIXELS)})


def _describe(projector: Projector) -> None:
    is_gated = projector.config.get("model_type") == "qwen2_5_vl"
    tower = _read_tower(projector.config.section("vision_config"), is_gated)
    describe_tower(projector, "qwen2.5vl_merger" if is_gated else "qwen2vl_merger", tower, tower.layers)
    if is_gated:
        projector.set("clip.vision", {"n_wa_pattern": _full_attention_period(tower)})
    projector.weights += _weights(tower, projector.text_width, is_gated)
    _describe_processor(projector, tower)


QWEN2_VL = VisionFamily(
    model_types=("qwen2_vl", "qwen2_5_vl"),
    text_config=_text_config,
    describe=_describe,
    last_weight="tower.merger.mlp.2.weight",
    meaning=lambda keys: without(keys, "clip.vision.image_size"),  # since its pictures have any size
    optional_keys=("clip.vision.image_min_pixels", "clip.vision.image_max_pixels"),
)
