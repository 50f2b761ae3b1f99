"""MiniCPM-V 2.6: a SigLIP tower over slices of any shape, and a resampler that makes equally many tokens of each."""

import numpy as np

from ..._binding.header import HEADER
from ..checkpoint.config import Config
from ..checkpoint.rearrange import transposed
from ..checkpoint.tensor import computed
from ..families.common.weight import module, parameter, within
from ..gguf.writer import Int32
from .common.family import VisionFamily
from .common.processor import BICUBIC, HALF_COLOURS, MAX_SIDE, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import SIGLIP_DEFAULTS, add_encoder, describe_tower, part_of_qkv, read_tower

TABLE_SIDE, HEAD_SIZE, EPSILON = 70, 128, 1e-6  # llama.cpp has no keys for these
VERSION_IN_GGUF, USUAL_QUERIES = 3, 64
MOST_QUERIES = HEADER.constant("GS_MAX_QUERIES")
MOST_SLICES = HEADER.constant("GS_MAX_SLICES")
_USUAL_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_USUAL_TOWER |= {"image_size": 980, "patch_size": 14}


def _text_config(config: Config) -> Config:
    if str(config.get("version", 2.6)) != "2.6":
        raise config.refusal("version", "Use MiniCPM-V 2.6.")
    return Config(config.path, config.fields | {"model_type": "qwen2"})


def _add_resampler(projector: Projector, tower_width: int, queries: int) -> None:
    width, path = projector.text_width, projector.config.path
    if width % HEAD_SIZE:
        raise projector.config.refusal("hidden_size", f"The resampler needs a multiple of {HEAD_SIZE}.")
    weights = [parameter("query", "query", (queries, width))]
    if tower_width == width:
        projector.computed["resampler.kv.weight"] = computed("the identity", path, np.eye(width))
    else:
        weights += module("kv_proj", "kv", (width, tower_width))
    for index, target in enumerate(("attn.q", "attn.k", "attn.v")):
        weights.append(parameter("attn.in_proj_weight", f"{target}.weight", (3 * width, width), part_of_qkv(index)))
        weights.append(parameter("attn.in_proj_bias", f"{target}.bias", (3 * width,), part_of_qkv(index)))
    weights += module("attn.out_proj", "attn.out", (width, width), bias=True)
    for norm in ("ln_q", "ln_kv", "ln_post"):
        weights += module(norm, norm, (width,), bias=True)
    weights.append(parameter("proj", "proj.weight", (width, width), transposed))
    projector.weights += within("resampler.", "resampler.", weights)
    # llama.cpp demands this tensor, and then computes the values itself.
    projector.computed["resampler.pos_embed_k"] = computed("a placeholder", path, np.zeros(width))
    projector.ignored.append(r"\.pos_embed$")


def _describe_processor(projector: Projector, patch: int) -> None:
    config, saved = projector.config, saved_processor(projector.source)
    usual = {
        "scale_resolution": config.get("image_size", 448),
        "max_slice_nums": config.section("slice_config").get("max_slice_nums", 9),
    }
    usual |= {name: config.get(name, True) for name in ("slice_mode", "use_image_id")}
    names = {"image_mean": "norm_mean", "image_std": "norm_std"}
    fields = saved.fields | {name: saved.get(own) for name, own in names.items()} | {"resample": BICUBIC}
    settings = with_defaults(Config(saved.path, fields, names), HALF_COLOURS | usual)
    describe_colours(projector, settings)
    if not settings.flag("slice_mode", True):
        raise settings.refusal("slice_mode", "Set it to true, and max_slice_nums to 1 for no slices.")
    projector.set("clip.vision", {"image_size": settings.count("scale_resolution", MAX_SIDE, lowest=patch)})
    projector.set(
        "clip.ggsmith",
        {
            "most_slices": settings.count("max_slice_nums", MOST_SLICES),
            "numbers_images": settings.flag("use_image_id", True),
        },
    )


def _describe(projector: Projector) -> None:
    config = projector.config
    tower = read_tower(
        config.section("vision_config"), SIGLIP_DEFAULTS | ({} if config.get("vision_config") else _USUAL_TOWER)
    )
    if tower.side // tower.patch != TABLE_SIDE:
        raise tower.config.refusal(
            "image_size", f"GGUF cannot express that. Use a tower of {TABLE_SIDE} patches a side."
        )
    if tower.config.get("layer_norm_eps") != EPSILON:
        raise tower.config.refusal("layer_norm_eps", f"GGUF cannot express that. Use a tower where it is {EPSILON}.")
    layers = tower.layers - 1 if config.flag("drop_vision_last_layer", False) else tower.layers
    queries = config.count("query_num", MOST_QUERIES, USUAL_QUERIES)
    describe_tower(projector, "resampler", tower, layers)
    projector.set(
        "clip",
        {"has_minicpmv_projector": True, "minicpmv_version": Int32(VERSION_IN_GGUF), "minicpmv_query_num": queries},
    )
    add_encoder(projector, tower, layers)
    projector.weights += module("tower.post_layernorm", "v.post_ln", (tower.width,), bias=True)
    _add_resampler(projector, tower.width, queries)
    _describe_processor(projector, tower.patch)


MINICPM_V = VisionFamily(
    model_types=("minicpmv",),
    text_config=_text_config,
    describe=_describe,
    last_weight="resampler.proj",
    meaning=lambda keys: {"clip.minicpmv_query_num": USUAL_QUERIES} | keys,
)
