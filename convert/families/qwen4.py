"""Qwen4 with experts, first published as Qwen3.8-Flash-Next. It has Qwen3.5's layers, with hyper-connections in place
of their norms, an indexer in each attention layer, and n-gram embeddings in one layer."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..checkpoint.config import Config, Size
from ..checkpoint.rearrange import join_columns, row_range
from ..checkpoint.tensor import Weights
from ..gguf.writer import Metadata
from .common.delta_net import delta_net
from .common.family import Description
from .common.hybrid import RATIOS_KEY, recurrent_layers
from .common.mixture import qwen_shared_expert
from .common.ngrams import Ngrams, with_whole_tables
from .common.parts import SWIGLU, experts, zero_centred_norm
from .common.recurrent import MAX_TAPS
from .common.sizes import MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH, Sizes
from .common.weight import Source, Weight, module, within
from .qwen3_5 import QWEN3_5_MOE, describe_with_sections, gated_attention

MOST_STREAMS, MOST_BLOCKS = 64, 1 << 14  # as in the engine
_USUAL_IMAGE_TOKEN = 248056


def _prepared(config: Config) -> Config:
    """transformers saves the published full_attention as indexed_attention."""
    if not isinstance(kinds := config.get("layer_types"), list):
        return config
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    return replace(config, fields=config.fields | {"layer_types": kinds})


def _streams(sizes: Sizes) -> int:
    return sizes.config.count("hc_count", min(MOST_STREAMS, MAX_WIDTH // sizes.width), lowest=2)


def _all_streams(sizes: Sizes) -> Size:
    return Size(_streams(sizes) * sizes.width, f"hc_count {_streams(sizes)} x hidden_size {sizes.width}")


def _hyper_connection(sizes: Sizes, source: str, target: str, injects: bool = True) -> list[Weight]:
    width, rank = _all_streams(sizes), sizes.config.size("hc_lowrank", MAX_WIDTH)
    weights = [
        *zero_centred_norm("hc_norm", "norm", width),
        *module("input_mix_weight_down", "down", (rank, width)),
        *module("input_mix_weight_up", "up", (width, rank)),
        *(module("block_inject_weight", "inject", (_streams(sizes), width)) if injects else []),
    ]
    return within(f"{source}.", f"{target}_", weights)


def _indexer(sizes: Sizes) -> list[Weight]:
    head = sizes.config.size("indexer_head_dim", MAX_HEAD_SIZE)
    queries = sizes.config.count("indexer_n_heads", MAX_HEADS) * head
    shape = (queries + head, sizes.width)
    weights = [
        *module("index_qk_proj", "q_proj", shape, change=partial(row_range, start=0, rows=queries)),
        *module("index_qk_proj", "k_proj", shape, change=partial(row_range, start=queries, rows=head)),
        *zero_centred_norm("q_layernorm", "q_norm", head),
        *zero_centred_norm("k_layernorm", "k_norm", head),
    ]
    return within("self_attn.indexer.", "indexer.", weights)


def _layer_of_kind(sizes: Sizes, is_recurrent: bool) -> list[Weight]:
    return [
        *_hyper_connection(sizes, "attn_hyper_connection", "hc_attn"),
        *(delta_net(sizes, tiled=True) if is_recurrent else gated_attention(sizes) + _indexer(sizes)),
        *_hyper_connection(sizes, "mlp_hyper_connection", "hc_ffn"),
        *experts(sizes),
        *qwen_shared_expert(sizes),
    ]


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    ngrams, weights = Ngrams.of(sizes), _layer_of_kind(sizes, recurrent_layers(sizes)[index])
    return ngrams.in_layer(_all_streams(sizes)) + weights if ngrams and ngrams.layer == index else weights


def _mtp_layer(sizes: Sizes, index: int) -> list[Weight]:
    halves = tuple(Source(f"fc_{name}.weight", (sizes.width, sizes.width)) for name in ("embedding", "hidden"))
    return [
        *within(f"layers.{index}.", "", _layer_of_kind(sizes, is_recurrent=False)),
        Weight("nextn.eh_proj.weight", halves, join_columns),
        *zero_centred_norm("pre_fc_norm_embedding", "nextn.enorm", sizes.width),
        *zero_centred_norm("pre_fc_norm_hidden", "nextn.hnorm", _all_streams(sizes)),
        *_hyper_connection(sizes, "hyper_connection_mixer", "nextn.hc_head", injects=False),
    ]


def _describe_indexer(sizes: Sizes, rotated: int) -> Metadata:
    config = sizes.config
    ratio = config.count("indexer_compress_ratio", MAX_TAPS, lowest=2)
    if (budget := config.count("indexer_budget", MOST_BLOCKS * ratio)) % ratio:
        raise config.refusal("indexer_budget", f"Set it to a multiple of indexer_compress_ratio, {ratio}.")
    return {
        "attention.indexer.head_count": config.count("indexer_n_heads", MAX_HEADS),
        "attention.indexer.key_length": config.count("indexer_head_dim", MAX_HEAD_SIZE, lowest=rotated),
        "attention.indexer.top_k": budget,
        RATIOS_KEY: [0 if is_recurrent else ratio for is_recurrent in recurrent_layers(sizes)],
    }


def _describe(sizes: Sizes) -> Description:
    config = sizes.config
    if config.get("output_gate_type") != "sigmoid":  # without it, the gate is hidden_act
        raise config.refusal(
            "output_gate_type", "GGUF's qwen4exp cannot express that. Use a model where it is sigmoid."
        )
    keys, tensors = describe_with_sections(sizes)
    rotated = keys["rope.dimension_count"]
    assert isinstance(rotated, int)
    keys |= _describe_indexer(sizes, rotated)
    keys["hyper_connection.count"] = _streams(sizes)
    keys["hyper_connection.low_rank"] = config.count("hc_lowrank", MAX_WIDTH)
    if ngrams := Ngrams.of(sizes):
        if not recurrent_layers(sizes)[ngrams.layer]:
            raise config.refusal("ple_layer_ids", "Set it to a layer with linear_attention.")
        keys |= ngrams.keys()
    sizes.warn("llama.cpp's build 9222 does not know the architecture qwen4exp. ggsmith and later builds do.")
    return keys, tensors


def _table(sizes: Sizes) -> list[Weight]:
    return ngrams.table() if (ngrams := Ngrams.of(sizes)) else []


def _take_keys(sizes: Sizes, weights: Weights) -> Metadata:
    return ngrams.take_hash_keys(weights) if (ngrams := Ngrams.of(sizes)) else {}


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    QWEN3_5_MOE.settle(keys, sizes)
    if isinstance(keys.get(RATIOS_KEY), list):
        keys[RATIOS_KEY] = keys[RATIOS_KEY][: sizes.layers]


QWEN4_EXP = replace(
    QWEN3_5_MOE,
    architecture="qwen4exp",
    model_type="qwen4_exp_text",
    wrapper_type="qwen4_exp",
    wrapper_defaults={"image_token_id": _USUAL_IMAGE_TOKEN},
    inner_fields=("eos_token_id",),
    before_layers=_table,
    layer=_layer,
    after_layers=lambda sizes: _hyper_connection(sizes, "model.hyper_connection_mixer", "output_hc", injects=False),
    mtp_layer=_mtp_layer,
    joined=with_whole_tables,
    prepared=_prepared,
    describe=_describe,
    take_keys=_take_keys,
    settle=_settle,
    defaults={
        **QWEN3_5_MOE.defaults,
        "partial_rotary_factor": 1.0,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
    },
    fixed={**SWIGLU, "norm_topk_prob": (True,), "indexer_kv_heads": (1,)},
)

QWEN4_MOE = replace(
    QWEN4_EXP,
    model_type="qwen4_moe_text",
    wrapper_type="qwen4_moe",
    defaults={
        **QWEN4_EXP.defaults,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
)
