"""A tower's sizes, and the tensors of CLIP's and SigLIP's, which most families use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...._binding.header import HEADER
from ...checkpoint.config import Config
from ...checkpoint.rearrange import split_rows
from ...families.common.parts import SWIGLU, TANH_GELUS
from ...families.common.sizes import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from ...families.common.weight import Change, Weight, module, parameter, within
from ...gguf.writer import Metadata
from .processor import MAX_SIDE
from .projector import Projector

MAX_PATCH = HEADER.constant("GS_MAX_PATCH_SIDE")
MAX_POOLING = HEADER.constant("GS_MAX_POOLING")
LLAMA_CPP_BATCH = 512

SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
SIGLIP_DEFAULTS: dict[str, Any] = SIGLIP | {
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
CLIP_DEFAULTS = SIGLIP_DEFAULTS | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}

_ACTIVATIONS: dict[str, Metadata] = {
    "quick_gelu": {},
    "gelu": {"use_gelu": True, "ggsmith.exact_gelu": True},
    **{name: {"use_gelu": True} for name in TANH_GELUS},
    **{name: {"use_silu": True} for name in SWIGLU["hidden_act"]},
}


@dataclass(frozen=True)
class Tower:
    config: Config
    width: int
    hidden: int
    layers: int
    heads: int
    patch: int
    side: int

    @property
    def feed_forward_names(self) -> tuple[str, str]:
        """Up, then down. llama.cpp takes them for an old file's swapped ones when their shapes cannot tell."""
        return ("ffn_down", "ffn_up") if self.hidden == self.width else ("ffn_up", "ffn_down")


def read_tower(section: Config, defaults: Mapping[str, Any]) -> Tower:
    config = Config(section.path, {**defaults, **section.fields}, section.aliases)
    width, hidden = (config.count(name, MAX_WIDTH) for name in ("hidden_size", "intermediate_size"))
    heads, patch = config.count("num_attention_heads", MAX_HEADS), config.count("patch_size", MAX_PATCH)
    if width % heads or width // heads > MAX_HEAD_SIZE:
        raise config.refusal(
            "num_attention_heads", f"Set it to a divisor of {width} that gives heads of up to {MAX_HEAD_SIZE}."
        )
    config.count("num_channels", 3, 3, lowest=3)
    layers, side = config.count("num_hidden_layers", MAX_LAYERS), config.count("image_size", MAX_SIDE, lowest=patch)
    return Tower(config, width, hidden, layers, heads, patch, side)


def describe_tower(projector: Projector, kind: str, tower: Tower, layers: int) -> None:
    if (activation := _ACTIVATIONS.get(str(tower.config.get("hidden_act")))) is None:
        raise tower.config.refusal("hidden_act", f"Use a tower with one of: {', '.join(_ACTIVATIONS)}.")
    projector.set("clip", {"projector_type": kind} | activation)
    keys: Metadata = {"image_size": tower.side, "patch_size": tower.patch, "projection_dim": projector.text_width}
    keys |= {"embedding_length": tower.width, "feed_forward_length": tower.hidden, "block_count": layers}
    keys |= {
        "attention.head_count": tower.heads,
        "attention.layer_norm_epsilon": tower.config.real("layer_norm_eps", highest=1),
    }
    projector.set("clip.vision", keys)


def warn_of_long_span(projector: Projector, config: Config, name: str, tokens: int) -> None:
    """For tokens that see each other in the text model."""
    if tokens > LLAMA_CPP_BATCH:
        projector.warn_of_llama_cpp(config, name, f"needs a whole picture in one batch: give it -ub {tokens}")


def part_of_qkv(index: int) -> Change:
    """Q, K or V, out of the fused three."""
    return lambda tensor: split_rows(tensor, 3)[index]


def _encoder_layer(tower: Tower) -> list[Weight]:
    width = tower.width
    up, down = tower.feed_forward_names
    return [
        *module("layer_norm1", "ln1", (width,), bias=True),
        *module("layer_norm2", "ln2", (width,), bias=True),
        *module("self_attn.q_proj", "attn_q", (width, width), bias=True),
        *module("self_attn.k_proj", "attn_k", (width, width), bias=True),
        *module("self_attn.v_proj", "attn_v", (width, width), bias=True),
        *module("self_attn.out_proj", "attn_out", (width, width), bias=True),
        *module("mlp.fc1", up, (tower.hidden, width), bias=True),
        *module("mlp.fc2", down, (width, tower.hidden), bias=True),
    ]


def add_encoder(projector: Projector, tower: Tower, layers: int, is_clip: bool = False) -> None:
    """The first `layers`. CLIP has a class token and a first norm, where SigLIP has a bias."""
    width = tower.width
    patches = (tower.side // tower.patch) ** 2
    weights = [
        *module("embeddings.patch_embedding", "patch_embd", (width, 3, tower.patch, tower.patch), bias=not is_clip),
        *module("embeddings.position_embedding", "position_embd", (patches + 1 if is_clip else patches, width)),
    ]
    if is_clip:
        weights.append(parameter("embeddings.class_embedding", "class_embd", (width,)))
        weights += module("pre_layrnorm", "pre_ln", (width,), bias=True)
    for index in range(layers):
        weights += within(f"encoder.layers.{index}.", f"blk.{index}.", _encoder_layer(tower))
    projector.weights += within("tower.", "v.", weights)
    projector.ignored.append(r"\.tower\.head\.")
    projector.ignored += [rf"\.layers\.{index}\." for index in range(layers, tower.layers)]
