"""Gemma 3: a SigLIP tower, whose patches are averaged in squares, normed and projected."""

import math
from typing import Any

from ..._binding.header import HEADER
from ..checkpoint.config import Config
from ..families.common.parts import zero_centred_norm
from ..families.common.weight import module, parameter
from .common.family import VisionFamily
from .common.processor import BILINEAR, HALF_COLOURS, MAX_PIXELS, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import (
    MAX_POOLING,
    SIGLIP_DEFAULTS,
    Tower,
    add_encoder,
    describe_tower,
    read_tower,
    warn_of_long_span,
)

MOST_CROPS = HEADER.constant("GS_MAX_CROPS")
USUAL_POOLING = 4
_PROJECTION = "multi_modal_projector.mm_input_projection_weight"


def _describe_pooling(projector: Projector, tower: Tower) -> None:
    name, patches = "mm_tokens_per_image", tower.side // tower.patch
    tokens = projector.config.count(name, patches**2, 256)
    side = math.isqrt(tokens)
    if side**2 != tokens or patches % side or patches // side > MAX_POOLING:
        raise projector.config.refusal(
            name, f"Set it to a square whose side goes up to {MAX_POOLING} whole times into {patches} patches."
        )
    projector.set("clip.vision", {"projector.scale_factor": patches // side})
    warn_of_long_span(projector, projector.config, name, tokens)


def _describe_crops(projector: Projector, settings: Config) -> None:
    if not settings.flag("do_pan_and_scan", False):
        projector.set("clip.ggsmith", {"most_crops": 0})
        return
    projector.set(
        "clip.ggsmith",
        {
            "most_crops": settings.count("pan_and_scan_max_num_crops", MOST_CROPS),
            "smallest_crop": settings.count("pan_and_scan_min_crop_size", MAX_PIXELS),
            "cropped_ratio": settings.real("pan_and_scan_min_ratio_to_activate"),
        },
    )
    projector.warn_of_llama_cpp(settings, "do_pan_and_scan", "shows the model no crops")


def _describe_processor(projector: Projector, tower: Tower) -> None:
    square = {"height": tower.side, "width": tower.side}
    usual = {**HALF_COLOURS, "size": square, "resample": BILINEAR, "pan_and_scan_max_num_crops": 4}
    usual |= {"pan_and_scan_min_crop_size": 256, "pan_and_scan_min_ratio_to_activate": 1.2}
    settings = with_defaults(saved_processor(projector.source), usual)
    describe_colours(projector, settings)
    size = settings.get("size")
    if size != tower.side and not (isinstance(size, dict) and size.items() >= square.items()):
        raise settings.refusal("size", f"Set its height and width to the tower's image_size, {tower.side}.")
    _describe_crops(projector, settings)


def _describe(projector: Projector) -> None:
    section = projector.config.section("vision_config")
    if section.get("model_type", "siglip_vision_model") != "siglip_vision_model":
        raise section.refusal("model_type", "Use a model whose tower is siglip_vision_model.")
    tower = read_tower(section, SIGLIP_DEFAULTS)
    describe_tower(projector, "gemma3", tower, tower.layers)
    add_encoder(projector, tower, tower.layers)
    projector.weights += module("tower.post_layernorm", "v.post_ln", (tower.width,), bias=True)
    projector.weights += zero_centred_norm("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", tower.width)
    projector.weights.append(parameter(_PROJECTION, "mm.input_projection.weight", (tower.width, projector.text_width)))
    _describe_pooling(projector, tower)
    _describe_processor(projector, tower)


def _meaning(keys: dict[str, Any]) -> dict[str, Any]:
    return {"clip.vision.projector.scale_factor": USUAL_POOLING, "clip.ggsmith.most_crops": 0, **keys}


GEMMA3 = VisionFamily(
    model_types=("gemma3",),
    describe=_describe,
    last_weight=_PROJECTION,
    meaning=_meaning,
    tokens=("<start_of_image>", "<end_of_image>"),
    is_optional=True,
)
