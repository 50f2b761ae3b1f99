"""Ministral 3: a Mistral whose queries grow with each length of its original context."""

import math
from dataclasses import replace
from typing import Any

from ..checkpoint.config import Config
from .common.family import Description
from .common.rope import rope_settings, yarn_magnitude
from .common.sizes import MAX_CONTEXT, Sizes
from .llama import LLAMA
from .mistral import MISTRAL

_USUAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_USUAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MAGNITUDE_KEY, _WEIGHT_KEY = "rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"


def _prepared(config: Config) -> Config:
    return replace(config, fields=config.fields | {"rope_parameters": config.get("rope_parameters", _USUAL_ROPE)})


def _describe(sizes: Sizes) -> Description:
    settings = rope_settings(sizes.config)
    keys, tensors = LLAMA.describe(sizes)
    factor, magnitude = keys.get("rope.scaling.factor"), keys.get(_MAGNITUDE_KEY)
    if isinstance(factor, float) and isinstance(magnitude, float) and settings.get("mscale_all_dim"):
        weight = settings.real("mscale_all_dim")
        if math.isclose(magnitude * yarn_magnitude(factor, weight), 1):  # as published, and as other readers expect it
            del keys[_MAGNITUDE_KEY]
            keys[_WEIGHT_KEY] = weight
    if settings.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = settings.real("llama_4_scaling_beta")
        keys["rope.scaling.original_context_length"] = settings.count("original_max_position_embeddings", MAX_CONTEXT)
    return keys, tensors


def _settle(keys: dict[str, Any], sizes: Sizes) -> None:
    keys.setdefault("attention.temperature_scale", None)
    values = [keys.pop(_WEIGHT_KEY, 0), keys["rope.scaling.factor"], keys[_MAGNITUDE_KEY]]
    if keys["rope.scaling.type"] == "yarn" and all(isinstance(value, int | float) for value in values):
        weight, factor, magnitude = values
        keys[_MAGNITUDE_KEY] = magnitude / yarn_magnitude(factor, abs(weight))


MINISTRAL3 = replace(
    MISTRAL,
    architecture="mistral3",
    model_type="ministral3",
    prepared=_prepared,
    describe=_describe,
    settle=_settle,
    defaults={
        **LLAMA.defaults,
        "vocab_size": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
)
