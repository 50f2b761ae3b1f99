"""Gemma 4: a tower with RoPE over a picture of any shape, whose patches are averaged in squares and projected.

The unified model has no tower: it projects the pixels of each such square at once.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ..._binding.header import HEADER
from ..checkpoint.config import Config
from ..checkpoint.rearrange import Order, reshaped, take_columns, take_rows
from ..checkpoint.tensor import F32, Tensor
from ..families.common.parts import SWIGLU, TANH_GELUS
from ..families.common.sizes import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH
from ..families.common.weight import Change, Weight, module, parameter, within
from .common.family import VisionFamily, without
from .common.processor import check_shape, describe_colours, saved_processor, with_defaults
from .common.projector import Projector
from .common.tower import MAX_PATCH, MAX_POOLING, Tower, describe_tower, warn_of_long_span

MOST_TOKENS = HEADER.constant("GS_MAX_BUDGET")
USUAL_TOKENS, USUAL_POOLING, USUAL_ROPE_BASE = 280, 3, 100.0
CAUSAL_WIDTHS = (1536, 2560)  # of E2B and E4B, by which llama.cpp knows them
IMAGE_SIZE = 224  # llama.cpp needs the key, and makes no use of it

_PROJECTION = "embed_vision.embedding_projection.weight"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_SHARED_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": USUAL_POOLING, "rms_norm_eps": 1e-6}
_TOWER_DEFAULTS = _SHARED_DEFAULTS | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 10240,
}
_UNIFIED_DEFAULTS = _SHARED_DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840}


def _tower(config: Config, width: int, hidden: int, layers: int, heads: int) -> Tower:
    aliases = {"hidden_act": "hidden_activation", "layer_norm_eps": "rms_norm_eps"}
    fields = config.fields | {name: config.get(alias) for name, alias in aliases.items()}
    patch = config.count("patch_size", MAX_PATCH)
    return Tower(Config(config.path, fields, aliases), width, hidden, layers, heads, patch, IMAGE_SIZE)


def _channels_first(side: int) -> Order:
    """A patch's values are stored as [row, column, channel]."""
    return Order.grid(side * side, 3).swapped(0, 1)


def _as_kernel(side: int) -> Change:
    return lambda matrix: reshaped(take_columns(matrix, _channels_first(side)), (matrix.rows, 3, side, side))


def _as_finite_vector(bound: Tensor) -> Tensor:
    """An infinite bound means none, and so does the largest float."""
    largest = float(np.finfo(np.float32).max)
    return bound.derive(lambda first, count: bound.floats().clip(-largest, largest), F32, (1,))


def _linear(tower: Tower, source: str, target: str, shape: tuple[int, int]) -> list[Weight]:
    bounds = _BOUNDS if tower.config.flag("use_clipped_linears", False) else ()
    scalars = [parameter(f"{source}.{name}", f"{target}.{name}", (), _as_finite_vector) for name in bounds]
    return [*module(f"{source}.linear", target, shape), *scalars]


def _layer(tower: Tower, kv_heads: int, head: int) -> list[Weight]:
    width, hidden = tower.width, tower.hidden
    return [
        *module("input_layernorm", "ln1", (width,)),
        *_linear(tower, "self_attn.q_proj", "attn_q", (tower.heads * head, width)),
        *_linear(tower, "self_attn.k_proj", "attn_k", (kv_heads * head, width)),
        *_linear(tower, "self_attn.v_proj", "attn_v", (kv_heads * head, width)),
        *_linear(tower, "self_attn.o_proj", "attn_out", (width, tower.heads * head)),
        *module("self_attn.q_norm", "attn_q_norm", (head,)),
        *module("self_attn.k_norm", "attn_k_norm", (head,)),
        *module("post_attention_layernorm", "attn_post_norm", (width,)),
        *module("pre_feedforward_layernorm", "ln2", (width,)),
        *_linear(tower, "mlp.gate_proj", "ffn_gate", (hidden, width)),
        *_linear(tower, "mlp.up_proj", "ffn_up", (hidden, width)),
        *_linear(tower, "mlp.down_proj", "ffn_down", (width, hidden)),
        *module("post_feedforward_layernorm", "ffn_post_norm", (width,)),
    ]


def _describe_heads(projector: Projector, tower: Tower) -> tuple[int, int]:
    """Gives the number of KV heads, and the size of a head."""
    config = tower.config
    kv_heads, head = config.count("num_key_value_heads", tower.heads), config.count("head_dim", MAX_HEAD_SIZE)
    if tower.heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"Set it to a divisor of the {tower.heads} heads.")
    if head % 4:
        raise config.refusal("head_dim", "Use a tower whose head size is a multiple of 4.")
    if kv_heads != tower.heads:
        projector.set("clip.vision.attention", {"head_count_kv": kv_heads})
        projector.warn_of_llama_cpp(config, "num_key_value_heads", "may take every head for a KV head, and fail")
    if head * tower.heads != tower.width:
        projector.set("clip.vision.attention", {"key_length": head, "value_length": head})
        projector.warn_of_llama_cpp(config, "head_dim", "shares the width out among the heads, and fails")
    return kv_heads, head


def _describe_rope(projector: Projector, config: Config) -> None:
    """The published configs say `default` for the one kind that this tower has."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope = with_defaults(rope, {"rope_theta": config.get("rope_theta", USUAL_ROPE_BASE)})
    if rope.get("rope_type", rope.get("type")) not in (None, "default", "axial"):
        raise rope.refusal("rope_type", "Use a tower where it is axial.")
    projector.set("clip.ggsmith", {"rope_base": rope.real("rope_theta")})
    if rope.real("rope_theta") != USUAL_ROPE_BASE:
        projector.warn_of_llama_cpp(rope, "rope_theta", f"takes it for {USUAL_ROPE_BASE:g} in the tower")


def _describe_processor(projector: Projector, tower: Tower) -> int:
    """Gives the most tokens of a picture."""
    shape = {"patch_size": tower.patch, "pooling_kernel_size": tower.config.count("pooling_kernel_size", MAX_POOLING)}
    usual = {**shape, "do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    settings = with_defaults(saved_processor(projector.source), usual)
    describe_colours(projector, settings)
    check_shape(settings, shape)
    tokens = settings.count("max_soft_tokens", MOST_TOKENS, USUAL_TOKENS)
    projector.set(
        "clip", {"vision.projector.scale_factor": shape["pooling_kernel_size"], "ggsmith.most_tokens": tokens}
    )
    if tokens != USUAL_TOKENS:
        projector.warn_of_llama_cpp(settings, "max_soft_tokens", f"ignores it: give it --image-max-tokens {tokens}")
    return tokens


def _describe_tokens(projector: Projector, most_tokens: int, is_unified: bool) -> None:
    """How the text model treats a picture's tokens."""
    name, text = "use_bidirectional_attention", projector.config.section("text_config")
    text = Config(text.path, {name: "vision" if is_unified else None, "pad_token_id": 0} | text.fields)
    is_causal = text.get(name) != "vision"
    has_more_tables = not is_unified and text.get("hidden_size_per_layer_input") != 0
    token_id = text.count("pad_token_id", MAX_VOCAB - 1, 0, lowest=0) if has_more_tables else 0
    projector.set("clip.ggsmith", {"causal": is_causal, "token_id": token_id})
    if token_id:
        projector.warn_of_llama_cpp(text, "pad_token_id", "gives a picture the per-layer embeddings of token 0")
    if is_causal and projector.text_width not in CAUSAL_WIDTHS:
        projector.warn_of_llama_cpp(text, name, "lets a picture's tokens see each other all the same")
    elif not is_unified:  # which that build does not load
        projector.warn_of_llama_cpp(text, name, "up to at least build 9222 lets every layer see a whole picture")
    if not is_causal:
        warn_of_long_span(projector, projector.processor, "max_soft_tokens", most_tokens)


def _describe(projector: Projector) -> None:
    config = with_defaults(projector.config.section("vision_config"), _TOWER_DEFAULTS)
    width, hidden = (config.count(name, MAX_WIDTH) for name in ("hidden_size", "intermediate_size"))
    layers, heads = config.count("num_hidden_layers", MAX_LAYERS), config.count("num_attention_heads", MAX_HEADS)
    tower = _tower(config, width, hidden, layers, heads)
    if config.get("hidden_activation") not in TANH_GELUS:
        if config.get("hidden_activation") not in ("gelu", *SWIGLU["hidden_act"]):
            raise config.refusal("hidden_activation", "Use a tower with gelu_pytorch_tanh, gelu or silu.")
        projector.warn_of_llama_cpp(
            config, "hidden_activation", "uses gelu_pytorch_tanh in its place, after build 9222"
        )
    describe_tower(projector, "gemma4v", tower, layers)
    _describe_rope(projector, config)
    kv_heads, head = _describe_heads(projector, tower)
    positions, patch = config.count("position_embedding_size", MAX_WIDTH), tower.patch
    weights = [
        *module("patch_embedder.input_proj", "patch_embd", (width, 3 * patch**2), change=_as_kernel(patch)),
        parameter("patch_embedder.position_embedding_table", "position_embd.weight", (2, positions, width)),
    ]
    for index in range(layers):
        weights += within(f"encoder.layers.{index}.", f"blk.{index}.", _layer(tower, kv_heads, head))
    if config.flag("standardize", False):
        weights += [parameter(name, name, (width,)) for name in ("std_bias", "std_scale")]
    projector.weights += within("tower.", "v.", weights)
    projector.weights.append(parameter(_PROJECTION, "mm.input_projection.weight", (projector.text_width, width)))
    _describe_tokens(projector, _describe_processor(projector, tower), is_unified=False)
    projector.warnings.append(
        f"{config.path}: build 9222 of llama.cpp norms a picture's tokens after embed_vision's projection, and not "
        "before it, which changes their size. Use a later build."
    )


def _as_two_tables(table: Tensor) -> Tensor:
    positions, _, width = table.shape
    return reshaped(take_rows(table, Order.grid(positions, 2).swapped(0, 1)), (2, positions, width))


def _describe_unified(projector: Projector) -> None:
    config = with_defaults(projector.config.section("vision_config"), _UNIFIED_DEFAULTS)
    width, positions = (config.count(name, MAX_WIDTH) for name in ("mm_embed_dim", "mm_posemb_size"))
    if config.get("output_proj_dims") != width:
        raise config.refusal("output_proj_dims", f"Set it to mm_embed_dim, {width}.")
    tower = _tower(with_defaults(config, {"hidden_activation": "gelu_pytorch_tanh"}), width, 0, 0, 0)
    describe_tower(projector, "gemma4uv", tower, 0)
    side = tower.patch * config.count("pooling_kernel_size", MAX_POOLING)
    order = _channels_first(side)
    weights = [
        *module("patch_ln1", "patch_norm.1", (len(order),), bias=True, change=lambda each: take_rows(each, order)),
        *module("patch_dense", "patch_embd", (width, len(order)), change=lambda each: take_columns(each, order)),
        parameter("patch_dense.bias", "patch_embd.bias", (width,)),
        *module("patch_ln2", "patch_norm.2", (width,), bias=True),
        parameter("pos_embedding", "position_embd.weight", (positions, 2, width), _as_two_tables),
        *module("pos_norm", "patch_norm.3", (width,), bias=True),
    ]
    projector.weights += within("embed_vision.", "v.", weights)
    projector.weights.append(parameter(_PROJECTION, "mm.input_projection.weight", (projector.text_width, width)))
    _describe_tokens(projector, _describe_processor(projector, tower), is_unified=True)


def _meaning(keys: dict[str, Any]) -> dict[str, Any]:
    """Other converters name the type as one of two, beside the audio tower's, and leave out what is usual."""
    usual = {
        "clip.projector_type": keys.get("clip.vision.projector_type"),
        "clip.vision.projector.scale_factor": USUAL_POOLING,
        "clip.ggsmith.rope_base": USUAL_ROPE_BASE,
        "clip.ggsmith.causal": keys.get("clip.vision.projection_dim") in CAUSAL_WIDTHS,
        "clip.ggsmith.token_id": 0,
        "clip.vision.attention.head_count_kv": keys.get("clip.vision.attention.head_count"),
    }
    return without(usual | keys, "clip.vision.image_size") | {"clip.use_gelu": not keys["clip.use_silu"]}


GEMMA4 = VisionFamily(
    model_types=("gemma4",),
    describe=_describe,
    last_weight=_PROJECTION,
    meaning=_meaning,
    tokens=("<|image>", "<image|>"),
    has_tower=lambda config: config.get("vision_config") is not None,
)
GEMMA4_UNIFIED = replace(GEMMA4, model_types=("gemma4_unified",), describe=_describe_unified)
