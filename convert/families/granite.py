"""Granite 3: a Llama with four multipliers."""

from dataclasses import replace

from ..gguf.writer import Metadata
from .common.family import Description
from .common.sizes import Sizes
from .llama import LLAMA


def _describe(sizes: Sizes) -> Description:
    keys, tensors = LLAMA.describe(sizes)
    keys["embedding_scale"] = sizes.config.real("embedding_multiplier", 1)
    keys["residual_scale"] = sizes.config.real("residual_multiplier", 1)
    keys["attention.scale"] = sizes.config.real("attention_multiplier", 1)  # in place of 1 / sqrt(head)
    keys["logit_scale"] = sizes.config.real("logits_scaling", 1)  # a divisor
    return keys, tensors


def _assumed(sizes: Sizes) -> Metadata:
    scales: Metadata = {"embedding_scale": 1, "residual_scale": 1, "attention.scale": sizes.head**-0.5}
    return scales | {"rope.scaling.finetuned": True}  # in this family, false turns RoPE off


GRANITE = replace(LLAMA, architecture="granite", model_type="granite", describe=_describe, assumed=_assumed)
