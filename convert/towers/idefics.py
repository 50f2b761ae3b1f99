"""SmolVLM and Idefics3: a SigLIP tower, whose patches are joined in squares and projected."""

from ..families.common.weight import module, parameter
from .common.family import VisionFamily, inner_config
from .common.processor import HALF_COLOURS, LANCZOS, MAX_SIDE, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import SIGLIP_DEFAULTS, add_encoder, describe_tower, read_tower

_TOWER_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_CONNECTOR = "connector.modality_projection.proj.weight"


def _describe(projector: Projector) -> None:
    tower = read_tower(projector.config.section("vision_config"), _TOWER_DEFAULTS)
    merge = projector.config.count("scale_factor", 16, 2)
    if tower.side // tower.patch % merge:
        raise projector.config.refusal("scale_factor", f"Set it to a divisor of {tower.side // tower.patch} patches.")
    describe_tower(projector, "idefics3", tower, tower.layers)
    add_encoder(projector, tower, tower.layers)
    projector.weights += module("tower.post_layernorm", "v.post_ln", (tower.width,), bias=True)
    merged_width = tower.width * merge**2
    projector.weights.append(parameter(_CONNECTOR, "mm.model.fc.weight", (projector.text_width, merged_width)))

    sizes = {"size": {"longest_edge": 4 * tower.side}, "max_image_size": {"longest_edge": tower.side}}
    settings = with_defaults(saved_processor(projector.source), {**HALF_COLOURS, **sizes, "resample": LANCZOS})
    describe_colours(projector, settings)
    if settings.section("max_image_size").get("longest_edge") != tower.side:
        raise settings.refusal("max_image_size", f"Set its longest_edge to the tower's image_size, {tower.side}.")
    longest = settings.section("size").count("longest_edge", 4 * MAX_SIDE)
    projector.set("clip.vision", {"projector.scale_factor": merge, "preproc_image_size": longest})
    projector.set("clip.ggsmith", {"splits": settings.flag("do_image_splitting", True)})


IDEFICS3 = VisionFamily(
    model_types=("idefics3", "smolvlm"),
    text_config=lambda config: inner_config(config, model_type="llama"),
    describe=_describe,
    last_weight=_CONNECTOR,
    optional_keys=("clip.vision.preproc_image_size",),
)
