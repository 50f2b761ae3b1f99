"""MiniMax-M2: Mixtral's layout, with a sigmoid router, and norms over all heads of Q and of K."""

from dataclasses import replace

from ..checkpoint.config import Config
from .common.family import Description, Family
from .common.mixture import SIGMOID, assumed_routing, choice_biases, settle_routing
from .common.parts import SWIGLU, attention, experts, norms, rms_epsilon, wide_norms
from .common.rope import PLAIN_ROPE_TYPES, describe_rope
from .common.sizes import MAX_HEAD_SIZE, Sizes
from .common.weight import Weight
from .mixtral import MIXTRAL


def _prepared(config: Config) -> Config:
    """The published config counts the rotated values, where transformers has their share."""
    if config.get("rotary_dim") is None:
        return config
    head = config.count("head_dim", MAX_HEAD_SIZE)
    return replace(config, fields={"partial_rotary_factor": config.count("rotary_dim", head) / head} | config.fields)


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    biases = choice_biases(sizes, "mlp.e_score_correction_bias")
    return [*norms(sizes), *attention(sizes), *wide_norms(sizes), *experts(sizes), biases]


def _describe(sizes: Sizes) -> Description:
    keys, tensors = describe_rope(sizes, PLAIN_ROPE_TYPES, may_be_partial=True)
    keys |= {"expert_gating_func": SIGMOID, "expert_feed_forward_length": sizes.hidden}
    return rms_epsilon(sizes) | keys, tensors


MINIMAX_M2 = Family(
    architecture="minimax-m2",
    model_type="minimax_m2",
    has_experts=True,
    prepared=_prepared,
    layer=_layer,
    describe=_describe,
    assumed=lambda sizes: assumed_routing(0, is_normalized=True),
    settle=settle_routing,
    llama_cpp_has_tie=False,
    defaults={
        "vocab_size": 200064,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    fixed=SWIGLU,
    aliases=MIXTRAL.aliases,
    renames=MIXTRAL.renames,
)
