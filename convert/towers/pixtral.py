"""Pixtral's tower, with RoPE by row and column. Pixtral 12B is a LLaVA around it. Mistral Small 3 merges patches."""

from dataclasses import replace
from typing import Any

from ..checkpoint.config import Config
from ..families import FAMILIES
from ..families.common.parts import in_adjacent_pairs
from ..families.common.weight import Weight, module, within
from .common.family import VisionFamily
from .common.processor import CLIP_COLOURS, MAX_SIDE, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import MAX_POOLING, Tower, describe_tower, read_tower
from .llava import has_pixtral_tower, layers_used, llava_text_config

EPSILON, USUAL_ROPE_BASE = 1e-5, 1e4  # the tower's norms have no setting
_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_DEFAULTS: dict[str, Any] = _SIZES | {"image_size": 1024, "patch_size": 16, "hidden_act": "gelu"}
_MERGE_KEY = "clip.vision.spatial_merge_size"


def _mistral3_text_config(config: Config) -> Config:
    """Where the config does not say, transformers ties the output matrix unless the checkpoint has its own."""
    inner = {"model_type": "mistral"} | config.section("text_config").fields
    fields = {"tie_word_embeddings": True} | config.fields | {"text_config": inner}
    return llava_text_config(replace(config, fields=fields))


def _read_tower(config: Config) -> Tower:
    section = config.section("vision_config")
    if section.get("model_type", "pixtral") != "pixtral":
        raise section.refusal("model_type", "Use a model whose tower is pixtral.")
    tower = read_tower(replace(section, fields=section.fields | {"layer_norm_eps": EPSILON}), _DEFAULTS)
    if tower.width // tower.heads % 4:
        raise tower.config.refusal("num_attention_heads", "Set it so that the size of a head is a multiple of 4.")
    return tower


def _describe_rope(projector: Projector, tower: Tower) -> None:
    rope = tower.config.section("rope_parameters")
    if rope.get("rope_type", "axial") not in ("axial", "default"):
        raise rope.refusal("rope_type", "Use a tower whose RoPE is not scaled.")
    holder = rope if rope.get("rope_theta") else tower.config
    base = holder.real("rope_theta", USUAL_ROPE_BASE)
    projector.set("clip.ggsmith", {"rope_base": base})
    if base != USUAL_ROPE_BASE:
        projector.warn_of_llama_cpp(holder, "rope_theta", f"always takes {USUAL_ROPE_BASE:g} in this tower")


def _layer(tower: Tower) -> list[Weight]:
    width, permuted = tower.width, in_adjacent_pairs(tower.width // tower.heads)
    return [
        *module("attention_norm", "ln1", (width,)),
        *module("ffn_norm", "ln2", (width,)),
        *module("attention.q_proj", "attn_q", (width, width), change=permuted),
        *module("attention.k_proj", "attn_k", (width, width), change=permuted),
        *module("attention.v_proj", "attn_v", (width, width)),
        *module("attention.o_proj", "attn_out", (width, width)),
        *module("feed_forward.gate_proj", "ffn_gate", (tower.hidden, width)),
        *module("feed_forward.up_proj", "ffn_up", (tower.hidden, width)),
        *module("feed_forward.down_proj", "ffn_down", (width, tower.hidden)),
    ]


def _describe_processor(projector: Projector, tower: Tower) -> None:
    """Its patch_size plays no part: the processor around it gives it that of a token."""
    settings = with_defaults(saved_processor(projector.source), CLIP_COLOURS | {"size": {"longest_edge": tower.side}})
    describe_colours(projector, settings)
    if settings.flag("do_center_crop", False):
        raise settings.refusal("do_center_crop", "GGUF cannot express that. Use a processor that does not crop.")
    size = settings.get("size")
    if isinstance(size, dict):
        size = size.get("longest_edge") or (size.get("height") == size.get("width") and size.get("height"))
    if type(size) is not int or not 0 < size <= MAX_SIDE:
        raise settings.refusal("size", f"Set its longest_edge to a whole number from 1 to {MAX_SIDE}.")
    projector.set("clip.ggsmith", {"longest_edge": size})


def _describe_shared(projector: Projector, tower: Tower, layers: int, has_bias: bool) -> None:
    describe_tower(projector, "pixtral", tower, layers)
    _describe_rope(projector, tower)
    _describe_processor(projector, tower)
    weights = module("patch_conv", "patch_embd", (tower.width, 3, tower.patch, tower.patch))
    weights += module("ln_pre", "pre_ln", (tower.width,))
    for index in range(layers):
        weights += within(f"transformer.layers.{index}.", f"blk.{index}.", _layer(tower))
    projector.weights += within("tower.", "v.", weights)
    projector.ignored += [rf"\.layers\.{index}\." for index in range(layers, tower.layers)]
    for number, columns in ((1, tower.width), (2, projector.text_width)):
        shape = (projector.text_width, columns)
        projector.weights += module(f"multi_modal_projector.linear_{number}", f"mm.{number}", shape, has_bias)
    projector.token_embeddings["v.token_embd.img_break"] = "[IMG_BREAK]"


def _describe_pixtral(projector: Projector) -> None:
    config = projector.config
    tower = _read_tower(config)
    layers = layers_used(config, tower, usual=-2, strategy="full")
    _describe_shared(projector, tower, layers, config.flag("multimodal_projector_bias", True))


def _describe_merger(projector: Projector, tower: Tower) -> None:
    """Its norm has the text model's epsilon."""
    merge, text = projector.config.count("spatial_merge_size", MAX_POOLING, 2), _mistral3_text_config(projector.config)
    family = next((family for family in FAMILIES if family.model_type == text.get("model_type")), None)
    epsilon = text.real("rms_norm_eps", family.defaults.get("rms_norm_eps") if family else None, highest=1)
    projector.metadata[_MERGE_KEY] = merge
    projector.set("clip.ggsmith", {"merger_epsilon": epsilon})
    if epsilon > EPSILON:  # a smaller one is lost beside the features either way
        projector.warn_of_llama_cpp(text, "rms_norm_eps", f"takes {EPSILON:g} for the norm before the patch merger")
    weights = module("norm", "input_norm", (tower.width,))
    weights += module("patch_merger.merging_layer", "patch_merger", (tower.width, tower.width * merge**2))
    projector.weights += within("multi_modal_projector.", "mm.", weights)


def _describe_mistral3(projector: Projector) -> None:
    config = projector.config
    tower = _read_tower(config)
    layers = layers_used(config, tower, usual=-1)
    _describe_shared(projector, tower, layers, config.flag("multimodal_projector_bias", False))
    _describe_merger(projector, tower)


PIXTRAL = VisionFamily(
    model_types=("llava",),
    text_config=llava_text_config,
    describe=_describe_pixtral,
    last_weight="multi_modal_projector.linear_2.weight",
    meaning=lambda keys: {_MERGE_KEY: 1, **keys},
    tokens=("[IMG_BREAK]", "[IMG_END]"),
    has_tower=has_pixtral_tower,
)
MISTRAL3 = replace(
    PIXTRAL,
    model_types=("mistral3",),
    text_config=_mistral3_text_config,
    describe=_describe_mistral3,
    has_tower=lambda config: True,
)
