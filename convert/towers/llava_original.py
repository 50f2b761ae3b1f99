"""LLaVA as its authors saved it: a text model's config with mm_ fields, and a tower that may be another model."""

import logging
import re
from typing import Any

from ..._errors import Error
from ..checkpoint import files
from ..checkpoint.config import Config
from ..checkpoint.hub import open_named, open_source
from ..checkpoint.source import Folder, read_json
from ..checkpoint.tensor import Weights
from .common.processor import HALF_COLOURS, saved_processor
from .common.projector import Projector

TEXT_TYPES = {"llava_llama": "llama", "llava_mistral": "mistral", "llava_qwen2": "qwen2", "llava_qwen": "qwen2"}
CLIP_LARGE: dict[str, Any] = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
CLIP_LARGE |= {"num_hidden_layers": 24, "num_attention_heads": 16, "image_size": 336, "patch_size": 14}

_KNOWN_TOWER = "openai/clip-vit-large-patch14-336"  # of nearly every such model; its config needs no download
_FIXED = {
    "mm_projector_type": ("linear", "mlp2x_gelu"),
    "mm_vision_select_feature": ("patch", "patch"),
    "mm_use_im_start_end": (False, False),
}
_REMEDY = "Give the tower's folder or hub id with --vision-tower."


def is_original(config: Config) -> bool:
    return "mm_vision_tower" in config.fields or str(config.get("model_type")) in TEXT_TYPES


def _tower_config(source: Folder) -> dict[str, Any]:
    """Of a whole CLIP or SigLIP model, or of its tower alone."""
    config = Config(path := source.require("config.json", _REMEDY), read_json(path))
    kind = str(config.get("model_type")).removesuffix("_vision_model")
    return (config.section("vision_config").fields or config.fields) | {"model_type": f"{kind}_vision_model"}


def _with_tower(projector: Projector, source: Folder | None, original: Config, weights: Weights) -> Weights:
    """A tower inside the checkpoint was trained further. Only one that is given, with weights, takes its place."""
    inside = {name for name in weights if name.startswith("model.tower.")}
    if inside and not (projector.given_tower and source and any(map(source.has, files.MODEL_FILES))):
        return weights
    source = projector.tower_source = source or open_named(original, "mm_vision_tower", projector.source, _REMEDY)
    if inside:
        logging.getLogger("ggsmith").warning(
            f"{source.location} replaces the tower inside {projector.source.location}."
        )
    if not any(map(source.has, files.MODEL_FILES)):
        raise Error(f"{source.location} has no weights, and the checkpoint has no tower inside. {_REMEDY}")
    tower = {
        f"model.tower.{name.removeprefix('vision_model.')}": tensor
        for name, tensor in files.read_first(source, files.MODEL_FILES).items()
        if not re.match(r"text_model\.|text_projection\.|visual_projection\.|logit_", name)
    }
    return {name: tensor for name, tensor in weights.items() if name not in inside} | tower


def translate(projector: Projector) -> Config:
    """Puts the projector's config into transformers' terms, and gives the image processor's settings."""
    original = projector.config
    for name, (usual, value) in _FIXED.items():
        if original.get(name, usual) != value:
            raise original.refusal(name, f"GGUF cannot express that. Use a model where it is {value}.")
    if (fit := original.get("image_aspect_ratio", "square")) not in ("square", "pad", "anyres"):
        raise original.refusal("image_aspect_ratio", "Use a model where it is square, pad or anyres.")
    if fit == "anyres" and original.get("mm_patch_merge_type") != "spatial_unpad":
        raise original.refusal("mm_patch_merge_type", "Use a model where it is spatial_unpad.")
    source = None
    if projector.given_tower:
        source = open_source(projector.given_tower)
    elif original.get("mm_vision_tower") != _KNOWN_TOWER:
        source = open_named(original, "mm_vision_tower", projector.source, _REMEDY)
    tower, grids = _tower_config(source) if source else CLIP_LARGE, original.get("image_grid_pinpoints")
    fields: dict[str, Any] = {"model_type": "llava_next" if fit == "anyres" else "llava", "vision_config": tower}
    fields["vision_feature_layer"] = original.get("mm_vision_select_layer", -2)
    fields["vision_feature_select_strategy"] = "default" if tower["model_type"].startswith("clip") else "full"
    if fit == "anyres":  # the original has the width first
        fields["image_grid_pinpoints"] = (
            [grid[::-1] if isinstance(grid, list) else grid for grid in grids] if isinstance(grids, list) else grids
        )
    projector.config = Config(original.path, fields, {"vision_feature_layer": "mm_vision_select_layer"})
    projector.is_translated, projector.tower_source = True, source
    projector.complete = lambda weights: _with_tower(projector, source, original, weights)
    saved = saved_processor(source) if source else Config(original.path, {})
    if fit == "pad":
        usual = {} if tower["model_type"].startswith("clip") else {**HALF_COLOURS, "do_center_crop": False}
        return Config(
            saved.path, usual | saved.fields | {"do_pad": True, "image_processor_type": "LlavaImageProcessor"}
        )
    return saved
