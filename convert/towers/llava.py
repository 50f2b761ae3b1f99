"""LLaVA 1.5 and 1.6: a CLIP or SigLIP tower that is read before its end, and two layers with a GELU between."""

from typing import Any

import numpy as np

from ..._binding.header import HEADER
from ..checkpoint.config import Config
from ..checkpoint.tensor import computed
from ..families.common.weight import module, parameter
from .common.family import VisionFamily, inner_config, without
from .common.processor import CLIP_COLOURS, HALF_COLOURS, MAX_SIDE, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import CLIP_DEFAULTS, SIGLIP_DEFAULTS, Tower, add_encoder, describe_tower, read_tower
from .llava_original import CLIP_LARGE, TEXT_TYPES, is_original, translate

MOST_GRIDS = HEADER.constant("GS_MAX_GRIDS")
_TOWERS = {"clip_vision_model": CLIP_DEFAULTS, "siglip_vision_model": SIGLIP_DEFAULTS}
_USUAL_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
# LLaVA's configs leave out what is equal to the text model's defaults.
_TEXT_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_HIDDEN_WIDTHS = {"llama": 11008, "mistral": 14336, "mixtral": 14336, "qwen2": 22016}


def llava_text_config(config: Config) -> Config:
    if is_original(config):
        return Config(config.path, config.fields | {"model_type": TEXT_TYPES.get(config.get("model_type"), "llama")})
    kind = config.section("text_config").get("model_type", "llama")
    sizes = _TEXT_SIZES | {"intermediate_size": _HIDDEN_WIDTHS[kind]} if str(kind) in _HIDDEN_WIDTHS else {}
    return inner_config(config, model_type=kind, **sizes)


def has_pixtral_tower(config: Config) -> bool:
    tower = config.get("vision_config")
    return config.get("model_type") == "llava" and isinstance(tower, dict) and tower.get("model_type") == "pixtral"


def _square_side(settings: Config, name: str) -> object:
    size = settings.get(name)
    return size.get("height") if isinstance(size, dict) and size.get("height") == size.get("width") else size


def _describe_processor(projector: Projector, saved: Config, side: int, is_clip: bool) -> None:
    square, kind = {"height": side, "width": side}, str(saved.get("image_processor_type", "" if is_clip else "Siglip"))
    usual = (
        {**HALF_COLOURS, "size": square}
        if kind.startswith("Siglip")
        else {**CLIP_COLOURS, "size": {"shortest_edge": side}, "crop_size": square, "do_center_crop": True}
    )
    settings = with_defaults(saved, usual)
    describe_colours(projector, settings)
    size, crops = settings.get("size"), settings.flag("do_center_crop", False)
    edge = size.get("shortest_edge") if isinstance(size, dict) else size
    if crops and _square_side(settings, "crop_size") != side:
        raise settings.refusal("crop_size", f"Set it to the tower's image_size, {side}.")
    is_tiled, pads = projector.config.get("model_type") == "llava_next", settings.flag("do_pad", False)
    if not edge:
        gives_the_square = _square_side(settings, "size") == side
    elif is_tiled or (pads and not crops):
        gives_the_square = edge == side
    else:
        gives_the_square = crops and edge in range(side, MAX_SIDE)
    if not gives_the_square:
        raise settings.refusal("size", f"That does not give the tower's square. Set its height and width to {side}.")
    if not is_tiled:
        projector.set("clip.ggsmith", {"shortest_edge": int(edge or 0), "pads": pads and kind.startswith("Llava")})


def _describe_grids(projector: Projector, side: int) -> None:
    config, name = projector.config, "image_grid_pinpoints"
    grids = config.get(name, _USUAL_GRIDS)
    are_pairs = (
        isinstance(grids, list)
        and 0 < len(grids) <= MOST_GRIDS
        and all(isinstance(g, list) and len(g) == 2 for g in grids)
    )
    if not are_pairs or not all(
        type(n) is int and 0 < n <= 4 * MAX_SIDE and n % side == 0 for grid in grids for n in grid
    ):
        raise config.refusal(name, f"Set it to up to {MOST_GRIDS} pairs of multiples of {side}.")
    if projector.processor.fields.setdefault(name, grids) != grids:
        raise projector.processor.refusal(name, f"Set it as in {config.path.name}.")
    widths_first = [length for grid in grids for length in grid[::-1]]
    projector.set("clip.vision", {name: widths_first, "mm_patch_merge_type": "spatial_unpad"})
    projector.weights.append(parameter("image_newline", "model.image_newline", (projector.text_width,)))


def layers_used(config: Config, tower: Tower, usual: int, strategy: str | None = None) -> int:
    """`strategy` is the one that takes every patch and no class token, in a model that has the setting."""
    fixed = {"vision_feature_select_strategy": ("default", strategy), "projector_hidden_act": ("gelu", "gelu")}
    for name, (default, value) in fixed.items():
        if value and config.get(name, default) != value:
            raise config.refusal(name, f"GGUF cannot express that with this tower. Use a model where it is {value}.")
    layer = config.get("vision_feature_layer", usual)
    if isinstance(layer, list) and len(layer) == 1:
        layer = layer[0]
    if type(layer) is not int or not 0 < abs(layer) <= tower.layers:
        raise config.refusal(
            "vision_feature_layer", f"Use a model that reads one of the tower's {tower.layers} layers."
        )
    return layer % (tower.layers + 1)


def _describe(projector: Projector) -> None:
    saved = translate(projector) if is_original(projector.config) else saved_processor(projector.source)
    config, width = projector.config, projector.text_width
    section = config.section("vision_config") if config.get("vision_config") else Config(config.path, CLIP_LARGE)
    if (kind := str(section.get("model_type", "clip_vision_model"))) not in _TOWERS:
        raise section.refusal(
            "model_type", f"Use a model whose tower is {' or '.join(_TOWERS)}, or a llava with pixtral."
        )
    tower, is_clip = read_tower(section, _TOWERS[kind]), kind == "clip_vision_model"
    layers = layers_used(config, tower, usual=-2, strategy="default" if is_clip else "full")
    describe_tower(projector, "mlp", tower, layers)
    projector.set("clip", {"has_llava_projector": True, "vision.feature_layer": [layers]})
    add_encoder(projector, tower, layers, is_clip)
    projector.ignored += [r"\.post_layernorm\.", r"\.image_newline$"]
    has_bias = config.flag("multimodal_projector_bias", True)
    for source, target, columns in (("linear_1", "mm.0", tower.width), ("linear_2", "mm.2", width)):
        projector.weights += module(f"multi_modal_projector.{source}", target, (width, columns), has_bias)
        if not has_bias:  # llama.cpp always adds one
            projector.computed[f"{target}.bias"] = computed("zeros", config.path, np.zeros(width))
    _describe_processor(projector, saved, tower.side, is_clip)
    if config.get("model_type") == "llava_next":
        _describe_grids(projector, tower.side)


def _meaning(keys: dict[str, Any]) -> dict[str, Any]:
    """Only the layers that run count. Without feature_layer, those are all but the last."""
    if isinstance(layers := keys.get("clip.vision.block_count"), int):
        keys = without(keys, "clip.vision.block_count")
        keys.setdefault("clip.vision.feature_layer", [layers - 1])
    return keys


LLAVA = VisionFamily(
    model_types=("llava", "llava_next", *TEXT_TYPES),
    text_config=llava_text_config,
    describe=_describe,
    last_weight="multi_modal_projector.linear_2.weight",
    meaning=_meaning,
    optional_keys=("clip.vision.mm_patch_merge_type",),
    has_tower=lambda config: not has_pixtral_tower(config),
)
