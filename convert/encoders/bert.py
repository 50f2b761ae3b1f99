"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in their positions and their classifier."""

from dataclasses import replace

from ..checkpoint.config import Size
from ..checkpoint.rearrange import row_range
from ..families.common.family import Description
from ..families.common.parts import TANH_GELUS, require_even_split
from ..families.common.sizes import Sizes
from ..families.common.weight import Weight, module
from .common.family import EncoderFamily, activation_keys

ACTIVATIONS = ("gelu", "gelu_python", *TANH_GELUS, "silu", "swish")
MOST_TOKEN_TYPES = 256


def typed_embeddings(sizes: Sizes) -> list[Weight]:
    types = sizes.config.size("type_vocab_size", MOST_TOKEN_TYPES)
    return [
        *module("model.embeddings.token_type_embeddings", "token_types", (types, sizes.width)),
        *module("model.embeddings.LayerNorm", "token_embd_norm", (sizes.width,), bias=True),
    ]


def classifier(sizes: Sizes, dense: str = "model.pooler.dense", output: str = "model.classifier") -> list[Weight]:
    return [
        *module(dense, "cls", (sizes.width, sizes.width), bias=True),
        *module(output, "cls.output", (Size(1, "a reranker's 1 label"), sizes.width), bias=True),
    ]


def _skipped_positions(sizes: Sizes) -> int:
    """RoBERTa numbers a text's tokens from the one after the padding's id."""
    if sizes.config.get("model_type") == "bert":
        return 0
    return sizes.config.count("pad_token_id", sizes.context - 2, lowest=0) + 1


def _embeddings(sizes: Sizes) -> list[Weight]:
    skipped = _skipped_positions(sizes)
    positions = module(
        "model.embeddings.position_embeddings",
        "position_embd",
        (sizes.context, sizes.width),
        change=lambda table: row_range(table, skipped, table.rows - skipped),
    )
    return positions + typed_embeddings(sizes)


def _layer(sizes: Sizes, index: int) -> list[Weight]:
    square = (sizes.width, sizes.width)
    return [
        *module("attention.self.query", "attn_q", square, bias=True),
        *module("attention.self.key", "attn_k", square, bias=True),
        *module("attention.self.value", "attn_v", square, bias=True),
        *module("attention.output.dense", "attn_output", square, bias=True),
        *module("attention.output.LayerNorm", "attn_output_norm", (sizes.width,), bias=True),
        *module("intermediate.dense", "ffn_up", (sizes.hidden, sizes.width), bias=True),
        *module("output.dense", "ffn_down", (sizes.width, sizes.hidden), bias=True),
        *module("output.LayerNorm", "layer_output_norm", (sizes.width,), bias=True),
    ]


def _describe(sizes: Sizes) -> Description:
    require_even_split(sizes)
    return {
        "context_length": sizes.context - _skipped_positions(sizes),
        "attention.layer_norm_epsilon": sizes.config.real("layer_norm_eps", highest=1),
        "attention.causal": False,
        **activation_keys(sizes.config, "hidden_act"),
    }, {}


BERT = EncoderFamily(
    architecture="bert",
    model_type="bert",
    embedding="model.embeddings.word_embeddings",
    before_layers=_embeddings,
    layer_prefix="model.encoder.layer",
    layer=_layer,
    after_layers=lambda sizes: [],
    classifier=classifier,
    heads=("model.pooler", "model.classifier", "model.cls", "model.qa_outputs", "lm_head"),
    describe=_describe,
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    },
    fixed={
        "hidden_act": ACTIVATIONS,
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    unread=("head_dim", "num_key_value_heads"),
    renames={r"^(bert|roberta)\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    ignored=r"embeddings\.(position|token_type)_ids$",
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    classifier=lambda sizes: classifier(sizes, "model.classifier.dense", "model.classifier.out_proj"),
    defaults={**BERT.defaults, "vocab_size": 50265, "pad_token_id": 1},
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", defaults={**BERT.defaults, "pad_token_id": 1})
