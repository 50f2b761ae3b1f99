"""MiniCPM-V 2.6: a SigLIP tower over slices of any shape, and a resampler that makes equally many tokens of each."""

import numpy as np

from ..checkpoint.config import Config
from ..checkpoint.tensor import Tensor, computed
from ..gguf.writer import Int32
from .family import VisionFamily
from .processor import BICUBIC, HALF_COLOURS, MAX_SIDE, describe_colours, saved_processor, with_defaults
from .projector import Projector, third
from .tower import SIGLIP_DEFAULTS, describe_tower, read_tower, want_encoder

TABLE_SIDE, HEAD_SIZE, EPSILON = 70, 128, 1e-6  # llama.cpp has no keys for these
VERSION_IN_GGUF, MOST_QUERIES, MOST_SLICES = 3, 512, 64
_USUAL_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_USUAL_TOWER |= {"image_size": 980, "patch_size": 14}


def _text_config(config: Config) -> Config:
    if str(config.get("version", 2.6)) != "2.6":
        raise config.refusal("version", "Use MiniCPM-V 2.6.")
    return Config(config.path, config.fields | {"model_type": "qwen2"})


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.derive(
        lambda first, count: (
            np.vstack([tensor.read(*slab)[:, first : first + count].copy() for slab in tensor.slabs()]).T
        )
    )


def _want_resampler(projector: Projector, tower_width: int, queries: int) -> None:
    width, path = projector.text_width, projector.config.path
    if width % HEAD_SIZE:
        raise projector.config.refusal("hidden_size", f"The resampler needs a multiple of {HEAD_SIZE}.")
    projector.want("resampler.query", "resampler.query", (queries, width))
    if tower_width == width:
        projector.computed["resampler.kv.weight"] = computed("the identity", path, np.eye(width))
    else:
        projector.want("resampler.kv_proj.weight", "resampler.kv.weight", (width, tower_width))
    for index, x in enumerate("qkv"):
        projector.want("resampler.attn.in_proj_weight", f"resampler.attn.{x}.weight", (3 * width, width), third(index))
        projector.want("resampler.attn.in_proj_bias", f"resampler.attn.{x}.bias", (3 * width,), third(index))
    projector.want_module("resampler.attn.out_proj", "resampler.attn.out", (width, width))
    for name in ("resampler.ln_q", "resampler.ln_kv", "resampler.ln_post"):
        projector.want_module(name, name, (width,))
    projector.want("resampler.proj", "resampler.proj.weight", (width, width), _transposed)
    # llama.cpp demands this tensor, and then computes the values itself.
    projector.computed["resampler.pos_embed_k"] = computed("a placeholder", path, np.zeros(width))
    projector.unused += r"|\.pos_embed$"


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
    layers, queries = (
        tower.layers - config.flag("drop_vision_last_layer", False),
        config.count("query_num", MOST_QUERIES, 64),
    )
    describe_tower(projector, "resampler", tower, layers)
    projector.set(
        "clip",
        {"has_minicpmv_projector": True, "minicpmv_version": Int32(VERSION_IN_GGUF), "minicpmv_query_num": queries},
    )
    want_encoder(projector, tower, layers)
    projector.want_module("tower.post_layernorm", "v.post_ln", (tower.width,))
    _want_resampler(projector, tower.width, queries)
    _describe_processor(projector, tower.patch)


MINICPM_V = VisionFamily(("minicpmv",), _text_config, _describe, "resampler.proj")
