"""DeepSeek's multi-head latent attention. A head's `sizes.head` last values are rotated."""

import math
from dataclasses import dataclass
from typing import Self

from ...checkpoint.config import Config
from ...checkpoint.rearrange import Order, join_rows, reshaped, row_range, split_rows, stacked, take_rows, transposed
from ...checkpoint.tensor import Tensor
from ...gguf.writer import Metadata
from .family import Description
from .parts import in_adjacent_pairs
from .rope import describe_rope, rope_settings, yarn_magnitude
from .sizes import MAX_HEAD_SIZE, MAX_WIDTH, Sizes
from .weight import Change, Weight, module, unchanged, within

WEIGHT_KEY, _MAGNITUDE_KEY = "rope.scaling.yarn_log_multiplier", "rope.scaling.attn_factor"


@dataclass(frozen=True)
class _Shape:
    q_rank: int  # 0 if Q comes from one matrix
    latent: int
    plain: int  # the values of a key that are not rotated
    value: int

    @classmethod
    def of(cls, config: Config) -> Self:
        q_rank = config.size("q_lora_rank", MAX_WIDTH) if config.get("q_lora_rank") is not None else 0
        return cls(
            q_rank, *(config.size(name, MAX_HEAD_SIZE) for name in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        )


def _with_adjacent_pairs(sizes: Sizes, plain: int) -> Change:
    def change(tensor: Tensor) -> Tensor:
        parts = []
        for head in split_rows(tensor, tensor.rows // (plain + sizes.head)):
            parts += [row_range(head, 0, plain), in_adjacent_pairs(sizes.head)(row_range(head, plain, sizes.head))]
        return join_rows(parts)

    return unchanged if sizes.config.flag("rope_interleave", False) else change


def latent_attention(sizes: Sizes) -> list[Weight]:
    """kv_b_proj has each head's keys and then its values. GGUF has a stack of each, and the keys' transposed."""
    shape, heads, width = _Shape.of(sizes.config), sizes.heads, sizes.width
    by_head = Order.grid(heads, shape.plain + shape.value)
    q_width, paired = heads * (shape.plain + sizes.head), _with_adjacent_pairs(sizes, shape.plain)

    def keys(tensor: Tensor) -> Tensor:
        return stacked([transposed(row_range(head, 0, shape.plain)) for head in split_rows(tensor, heads)])

    def values(tensor: Tensor) -> Tensor:
        return reshaped(
            take_rows(tensor, by_head.part(1, shape.plain, shape.value)), (heads, shape.value, shape.latent)
        )

    if shape.q_rank:
        queries = module("q_a_proj", "attn_q_a", (shape.q_rank, width))
        queries += module("q_a_layernorm", "attn_q_a_norm", (shape.q_rank,))
        queries += module("q_b_proj", "attn_q_b", (q_width, shape.q_rank), change=paired)
    else:
        queries = module("q_proj", "attn_q", (q_width, width), change=paired)
    paired_end = _with_adjacent_pairs(sizes, shape.latent)
    weights = [
        *queries,
        *module("kv_a_proj_with_mqa", "attn_kv_a_mqa", (shape.latent + sizes.head, width), change=paired_end),
        *module("kv_a_layernorm", "attn_kv_a_norm", (shape.latent,)),
        *module("kv_b_proj", "attn_k_b", (len(by_head), shape.latent), change=keys),
        *module("kv_b_proj", "attn_v_b", (len(by_head), shape.latent), change=values),
        *module("o_proj", "attn_output", (width, heads * shape.value)),
    ]
    return within("self_attn.", "", weights)


def _with_yarn_magnitudes(sizes: Sizes, keys: Metadata) -> Metadata:
    """transformers has a magnitude for the rotated pairs, and one for whole heads. With YaRN's m(weight), llama.cpp
    has attn_factor for the first and attn_factor * m(10 * yarn_log_multiplier) for the second, or without the
    multiplier attn_factor * m(1) for both."""
    settings, factor, stated = rope_settings(sizes.config), keys["rope.scaling.factor"], keys.get(_MAGNITUDE_KEY, 1.0)
    assert isinstance(factor, float) and isinstance(stated, float)
    of_pairs = stated * yarn_magnitude(factor)
    of_heads = yarn_magnitude(factor, settings.real("mscale_all_dim")) if settings.get("mscale_all_dim") else 1
    if math.isclose(of_pairs, of_heads):
        return keys
    if factor <= 1:
        raise settings.refusal("attention_factor", "GGUF cannot express that. Use a model whose factor is above 1.")
    keys = {key: value for key, value in keys.items() if key != _MAGNITUDE_KEY}
    keys[WEIGHT_KEY] = (of_heads / of_pairs - 1) / math.log(factor)
    return keys if math.isclose(of_pairs, 1) else keys | {_MAGNITUDE_KEY: of_pairs}


def describe_latent_attention(sizes: Sizes) -> Description:
    shape = _Shape.of(sizes.config)
    keys, tensors = describe_rope(sizes, ("default", "yarn"), has_beta_keys=True)
    if "rope.scaling.factor" in keys:
        keys = _with_yarn_magnitudes(sizes, keys)
    if fast := keys.get("rope.scaling.yarn_beta_fast"):
        flags = f"--yarn-beta-fast {fast} --yarn-beta-slow {keys['rope.scaling.yarn_beta_slow']}"
        sizes.warn(f"llama.cpp does not read beta_fast and beta_slow in this family. Give it {flags}.")
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": shape.latent + sizes.head,
        "attention.value_length": shape.latent,
        "attention.key_length_mla": shape.plain + sizes.head,
        "attention.value_length_mla": shape.value,
        "attention.q_lora_rank": shape.q_rank,
        "attention.kv_lora_rank": shape.latent,
    }, tensors
