"""Granite 4: Granite with Mamba-2 in most layers, and often with experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..checkpoint.config import Config
from ..checkpoint.rearrange import row_range
from .common.family import Description, Family
from .common.hybrid import kv_heads_by_layer
from .common.mamba import Mamba
from .common.parts import SWIGLU, attention, experts, norms
from .common.recurrent import MAX_TAPS
from .common.sizes import MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH, Sizes
from .common.weight import Weight, module, within
from .granite import GRANITE

_ATTENTION, _MAMBA = ("full_attention", "attention"), ("linear_attention", "mamba")  # transformers 5's name, and 4's
_ROPE_KEY, _SHARED_KEY = "rope.scaling.finetuned", "expert_shared_feed_forward_length"


def _attention_layers(sizes: Sizes) -> list[bool]:
    kinds = sizes.layer_kinds("layer_types", _ATTENTION + _MAMBA) or ["mamba"] * sizes.layers
    return [kind in _ATTENTION for kind in kinds]


def _mamba(sizes: Sizes) -> Mamba:
    config = sizes.config
    heads = config.count("mamba_n_heads", MAX_HEADS)
    head, rest = divmod(int(config.real("mamba_expand", highest=MAX_WIDTH) * sizes.width), heads)
    if rest or not 0 < head <= MAX_HEAD_SIZE:
        raise config.refusal(
            "mamba_n_heads", f"Set it to split mamba_expand x hidden_size into heads of up to {MAX_HEAD_SIZE}."
        )
    mamba = Mamba(
        heads,
        head,
        groups=config.count("mamba_n_groups", heads),
        state=config.count("mamba_d_state", MAX_HEAD_SIZE),
        taps=config.count("mamba_d_conv", MAX_TAPS),
        has_convolution_bias=config.flag("mamba_conv_bias", False),
    )
    mamba.check(config, "mamba_n_groups")
    return mamba


def _shared_width(sizes: Sizes) -> int:
    return sizes.config.size("shared_intermediate_size", MAX_WIDTH)


def _shared_part(sizes: Sizes) -> list[Weight]:
    """With no experts beside it, it is the layer's feed-forward part."""
    hidden, ending = _shared_width(sizes), "_shexp" if sizes.experts else ""
    both = partial(module, "shared_mlp.input_linear", shape=(2 * hidden, sizes.width))
    return [
        *both(f"ffn_gate{ending}", change=partial(row_range, start=0, rows=hidden)),
        *both(f"ffn_up{ending}", change=partial(row_range, start=hidden, rows=hidden)),
        *module("shared_mlp.output_linear", f"ffn_down{ending}", (sizes.width, hidden)),
    ]


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    has_bias = sizes.config.flag("attention_bias", False)
    if _attention_layers(sizes)[index]:
        mixer = attention(sizes, has_bias, has_bias, permute=True)
    else:
        mixer = within("mamba.", "", _mamba(sizes).weights(sizes))
    return [*norms(sizes), *mixer, *(experts(sizes) if sizes.experts else []), *_shared_part(sizes)]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = GRANITE.describe(sizes)
    keys[_SHARED_KEY if sizes.experts else "feed_forward_length"] = _shared_width(sizes)
    keys[_ROPE_KEY] = sizes.config.get("position_embedding_type") == "rope"
    if not all(layers := _attention_layers(sizes)):
        keys |= kv_heads_by_layer(sizes, layers) | _mamba(sizes).keys()
        if keys["ssm.inner_size"] != 2 * sizes.width:
            sizes.warn("mamba_expand is not 2, so llama.cpp cannot load the file. ggsmith can.")
    return keys, tensors if keys[_ROPE_KEY] else {}


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    """Other converters count heads by layer even where all have attention."""
    keys.pop(_SHARED_KEY, None)
    if isinstance(counts := keys["attention.head_count_kv"], list) and len(set(counts)) == 1:
        keys["attention.head_count_kv"] = counts[0]


def _prepared(config: Config) -> Config:
    return replace(config, fields=config.fields | {"has_experts": config.get("num_local_experts", 0) != 0})


def _without_mamba(config: Config) -> Family | None:
    """llama.cpp takes such a model only under Granite 3's architectures."""
    kinds = config.get("layer_types", config.get("layers_block_type"))
    if not isinstance(kinds, list) or not all(kind in _ATTENTION for kind in kinds):
        return None
    return replace(GRANITE_HYBRID, architecture="granite" if config.get("num_local_experts") == 0 else "granitemoe")


GRANITE_HYBRID: Family = replace(
    GRANITE,
    architecture="granitehybrid",
    model_type="granitemoehybrid",
    for_config=_without_mamba,
    prepared=_prepared,
    has_experts="has_experts",
    layer=_layer,
    describe=_describe,
    settle=_settle,
    defaults={
        **GRANITE.defaults,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    },
    fixed={**SWIGLU, "mamba_proj_bias": (False,)},
    aliases={"layer_types": "layers_block_type"},
    renames={
        r"\.block_sparse_moe\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.block_sparse_moe\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"\.block_sparse_moe\.router(\.layer)?\b": ".mlp.gate",
        r"\.block_sparse_moe\.": ".mlp.",
    },
)
