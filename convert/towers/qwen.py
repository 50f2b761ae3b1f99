"""Qwen2-VL and Qwen2.5-VL: a tower with RoPE over a picture of any size, and a merger of two by two patches."""

from dataclasses import replace

from ..checkpoint.config import Config
from ..checkpoint.tensor import Array, Tensor, in_groups
from .family import VisionFamily, inner_config
from .processor import CLIP_COLOURS, MAX_PIXELS, describe_colours, saved_processor, with_defaults
from .projector import Change, Projector, third
from .tower import MAX_WIDTH, Tower, describe_tower, read_tower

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
    period = (full or [tower.layers])[0] + 1
    if not isinstance(given, list) or full != list(range(period - 1, tower.layers, period)):
        raise tower.config.refusal(
            "fullatt_block_indexes", "GGUF cannot express that. Use a model where every n-th layer is full."
        )
    return 0 if period == 1 else period


def _frame(index: int) -> Change:
    """One frame's kernel, out of [width, channel, frame, row, column]."""

    def change(tensor: Tensor) -> Tensor:
        def read(first: int, count: int) -> Array:
            return tensor.read(FRAMES * first, FRAMES * count).reshape(-1, FRAMES, *tensor.shape[3:])[:, index]

        return tensor.derive(
            in_groups(tensor.shape[3], tensor.rows // FRAMES, read), shape=tensor.shape[:2] + tensor.shape[3:]
        )

    return change


def _want_tower(projector: Projector, tower: Tower, is_gated: bool) -> None:
    width, (up, down) = tower.width, tower.feed_forward_names
    for index, target in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        projector.want(
            "tower.patch_embed.proj.weight", target, (width, 3, FRAMES, tower.patch, tower.patch), _frame(index)
        )
    widening = {"gate_proj": "ffn_gate", "up_proj": up} if is_gated else {"fc1": up}
    for layer in range(tower.layers):
        source, target = f"tower.blocks.{layer}", f"v.blk.{layer}"
        for n in (1, 2):
            projector.want_module(f"{source}.norm{n}", f"{target}.ln{n}", (width,), bias=not is_gated)
        for index, x in enumerate("qkv"):
            projector.want_module(f"{source}.attn.qkv", f"{target}.attn_{x}", (3 * width, width), change=third(index))
        projector.want_module(f"{source}.attn.proj", f"{target}.attn_out", (width, width))
        for name, own in widening.items():
            projector.want_module(f"{source}.mlp.{name}", f"{target}.{own}", (tower.hidden, width))
        projector.want_module(
            f"{source}.mlp.{'down_proj' if is_gated else 'fc2'}", f"{target}.{down}", (width, tower.hidden)
        )
    merged = width * MERGE**2
    projector.want_module("tower.merger.ln_q", "v.post_ln", (width,), bias=not is_gated)
    projector.want_module("tower.merger.mlp.0", "mm.0", (merged, merged))
    projector.want_module("tower.merger.mlp.2", "mm.2", (projector.text_width, merged))


def _describe_processor(projector: Projector, tower: Tower) -> None:
    shape = {"patch_size": tower.patch, "merge_size": MERGE, "temporal_patch_size": FRAMES}
    settings = with_defaults(saved_processor(projector.source), {**CLIP_COLOURS, **shape})
    describe_colours(projector, settings)
    for name in (name for name, value in shape.items() if settings.get(name) != value):
        raise settings.refusal(name, f"Set it to the tower's, {shape[name]}.")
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
    _want_tower(projector, tower, is_gated)
    _describe_processor(projector, tower)


QWEN2_VL = VisionFamily(("qwen2_vl", "qwen2_5_vl"), _text_config, _describe, "tower.merger.mlp.2.weight")
