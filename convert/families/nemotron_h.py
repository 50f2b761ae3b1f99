"""Nemotron-H and Nemotron 3. A layer is only one of Mamba-2, attention, a feed-forward part, and experts."""

from dataclasses import replace
from typing import Any

from ..checkpoint.config import Config
from .common.family import Description, Family
from .common.hybrid import kv_heads_by_layer
from .common.mamba import Mamba
from .common.mixture import SIGMOID, assumed_routing, choice_biases, describe_router, of_one_expert, settle_routing
from .common.parts import attention, expert_stack, rms_epsilon
from .common.recurrent import MAX_TAPS
from .common.sizes import MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH, Sizes
from .common.weight import Weight, module, within

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_RMS_KEY, _OTHER_RMS_KEY = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def _kinds(config: Config) -> list[str]:
    """From a list, or from the published pattern of one letter for each layer."""
    names = ("layers_block_type", "layer_types", "hybrid_override_pattern")
    name = next((name for name in names if config.get(name) is not None), names[-1])
    given = config.get(name)
    kinds = [(_KINDS | _OLDER_KINDS).get(str(each), each) for each in given] if isinstance(given, list | str) else []
    if not kinds or not all(kind in _KINDS.values() for kind in kinds):
        raise config.refusal(name, "Give Mamba (M), attention (*), mlp (-) or moe (E) for each layer.")
    return kinds


def _prepared(config: Config) -> Config:
    return replace(config, fields=config.fields | {"num_hidden_layers": len(_kinds(config))})


def _mamba(config: Config) -> Mamba:
    mamba = Mamba(
        heads=config.count("mamba_num_heads", MAX_HEADS),
        head=config.count("mamba_head_dim", MAX_HEAD_SIZE),
        groups=config.count("n_groups", MAX_HEADS),
        state=config.count("ssm_state_size", MAX_HEAD_SIZE),
        taps=config.count("conv_kernel", MAX_TAPS),
        has_convolution_bias=config.flag("use_conv_bias", False),
    )
    mamba.check(config, "n_groups")
    return mamba


def _ungated(sizes: Sizes, owner: str, ending: str, hidden: int) -> list[Weight]:
    has_bias = sizes.config.flag("mlp_bias", False)
    return [
        *module(f"{owner}.up_proj", f"ffn_up{ending}", (hidden, sizes.width), has_bias),
        *module(f"{owner}.down_proj", f"ffn_down{ending}", (sizes.width, hidden), has_bias),
    ]


def _latent_width(sizes: Sizes) -> int:
    return sizes.config.size("moe_latent_size", MAX_WIDTH) if sizes.config.get("moe_latent_size") is not None else 0


def _shared_width(sizes: Sizes) -> int:
    return sizes.config.size("moe_shared_expert_intermediate_size", MAX_WIDTH)


def _experts(sizes: Sizes) -> list[Weight]:
    latent = _latent_width(sizes)
    one = replace(of_one_expert(sizes), width=latent or sizes.width)
    weights = module("mixer.gate", "ffn_gate_inp", (sizes.experts, sizes.width))
    weights += [choice_biases(sizes, "mixer.gate.e_score_correction_bias")]
    weights += [expert_stack(one, part, "mixer") for part in ("up", "down")]
    if latent:
        weights += module("mixer.fc1_latent_proj", "ffn_latent_down", (latent, sizes.width))
        weights += module("mixer.fc2_latent_proj", "ffn_latent_up", (sizes.width, latent))
    return weights + _ungated(sizes, "mixer.shared_experts", "_shexp", _shared_width(sizes))


def _mixer(sizes: Sizes, kind: str) -> list[Weight]:
    if kind == "linear_attention":
        return within("mixer.", "", _mamba(sizes.config).weights(sizes))
    if kind == "full_attention":  # there is no RoPE, but other converters permute too
        return attention(sizes, permute=sizes.head % 2 == 0)
    return _experts(sizes) if kind == "moe" else _ungated(sizes, "mixer", "", sizes.hidden)


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    return [*module("norm", "attn_norm", (sizes.width,)), *_mixer(sizes, _kinds(sizes.config)[index])]


def _describe(sizes: Sizes) -> Description:
    kinds, widths = _kinds(sizes.config), {"mlp": sizes.hidden}
    keys = rms_epsilon(sizes) | _mamba(sizes.config).keys() | {"rope.scaling.finetuned": False}
    keys |= kv_heads_by_layer(sizes, [kind == "full_attention" for kind in kinds])
    keys[_OTHER_RMS_KEY] = keys[_RMS_KEY]  # which later builds of llama.cpp require
    if sizes.experts:
        widths["moe"] = of_one_expert(sizes).hidden
        keys |= describe_router(sizes) | {"expert_shared_feed_forward_length": _shared_width(sizes)}
        keys |= {"moe_latent_size": latent} if (latent := _latent_width(sizes)) else {}
    if {"mlp", "moe"} <= set(kinds):
        sizes.warn("llama.cpp cannot load a file with both mlp and moe layers. ggsmith can.")
    return keys | {"feed_forward_length": [widths.get(kind, 0) for kind in kinds]}, {}


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    """Other converters describe a RoPE that the model does not have."""
    settle_routing(keys, sizes)
    keys.setdefault(_RMS_KEY, keys.pop(_OTHER_RMS_KEY, None))
    for key in [key for key in keys if key.startswith("rope.")]:
        del keys[key]


def _with_experts(config: Config) -> Family | None:
    if "moe" not in _kinds(config):
        return None
    fixed = {**NEMOTRON_H.fixed, "mlp_bias": (False,)}
    return replace(NEMOTRON_H, architecture="nemotron_h_moe", has_experts=True, fixed=fixed)


NEMOTRON_H: Family = Family(
    architecture="nemotron_h",
    model_type="nemotron_h",
    for_config=_with_experts,
    prepared=_prepared,
    embedding="model.embeddings",
    layer=_layer,
    after_layers=lambda sizes: module("model.norm_f", "output_norm", (sizes.width,)),
    describe=_describe,
    assumed=lambda sizes: assumed_routing(SIGMOID, is_normalized=False),
    settle=_settle,
    defaults={
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
    },
    fixed={
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "use_bias": (False,),
    },
    aliases={
        "rms_norm_eps": "layer_norm_epsilon",
        "num_local_experts": "n_routed_experts",
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
        "time_step_limit": "mamba_dt_limit",
    },
    renames={r"^backbone\.": "model.", r"\.mixer\.([qkvo]_proj)\b": r".self_attn.\1"},
    ignored=r"^mtp\.",
)
