"""Turns a quantized checkpoint's packed weights and their scales back into tensors of floats."""

import re

import numpy as np

from ...._errors import Error
from ..config import Config
from ..dtypes import FP8, IN_SAFETENSORS
from ..mxfp4 import BLOCK_BYTES, Mxfp4
from ..tensor import F32, Tensor, Weights
from . import bitsandbytes, gptq, scaled
from .module import Module
from .settings import REMEDY, check_method, quantization_of, with_modelopt_file

__all__ = ["check_method", "dequantize", "has_scaled_table", "quantization_of", "with_modelopt_file"]

_ACTIVATION_SCALES = re.compile(r"\.((input|output|activation|[qkv]|kv)_((global_)?scale|zero_point)|input_scale_ub)$")
_TABLE_SCALE = ".ngram_embedding.weight_scale"
_SCALED_TYPES = (*FP8, np.int8, np.uint8)


def _take_mxfp4(weights: Weights, name: str) -> Tensor:
    """NAME_blocks and NAME_scales. Their rows are outputs, though gpt-oss's unquantized experts are transposed."""
    blocks, scales = weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales", None)
    if not scales:
        raise Error(f"{blocks.origin} is quantized, but {name}_scales is missing. {REMEDY}")
    are_bytes = blocks.dtype == np.uint8 and scales.dtype in (blocks.dtype, IN_SAFETENSORS["F8_E8M0"])
    if not (are_bytes and len(scales.shape) > 1 and scales.size and blocks.shape == (*scales.shape, BLOCK_BYTES)):
        raise Error(f"{blocks.origin} does not fit its scales or quantization_config. {REMEDY}")
    return Mxfp4.of(blocks, scales)


def has_scaled_table(weights: Weights) -> bool:
    """Qwen4's n-gram table may be in FP8 with no quantization_config. One scale then serves all its shards."""
    return any(name.endswith(_TABLE_SCALE) for name in weights)


def _times(tensor: Tensor, scale: Tensor) -> Tensor:
    return tensor.derive(lambda first, count: tensor.floats(first, count) * scale.floats().item(), F32)


def _with_tables_scaled(weights: Weights) -> Weights:
    weights = dict(weights)
    for scale_name in [name for name in weights if name.endswith(_TABLE_SCALE)]:
        part = re.compile(rf"{re.escape(scale_name.removesuffix('weight_scale'))}shard_\d+\.weight")
        if not (shards := list(filter(part.fullmatch, weights))):
            continue
        if (scale := weights.pop(scale_name)).size != 1:
            raise Error(f"{scale.origin} has {scale.size} values, where a table's shards share one. {REMEDY}")
        weights |= {name: _times(weights[name], scale) for name in shards}
    return weights


def dequantize(weights: Weights, config: Config) -> Weights:
    """Each quantized layer's tensors become one `weight`."""
    settings, weights = quantization_of(config), _with_tables_scaled(weights)
    if not settings.fields:
        return weights
    method = str(settings.get("quant_method")).lower()
    weights = {name: tensor for name, tensor in weights.items() if not _ACTIVATION_SCALES.search(name)}
    if method == "mxfp4":
        for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
            weights[name.removesuffix("_blocks")] = _take_mxfp4(weights, name)  # some tools add the ending twice
    for name, tensor in list(weights.items()):
        if len(tensor.shape) == 3 and tensor.dtype in FP8 and f"{name}_scale_inv" in weights:
            weights[name] = scaled.decode_stack(tensor, weights.pop(f"{name}_scale_inv"), settings)
            continue
        if name.endswith(".qweight") and method in ("gptq", "awq"):
            decode = gptq.decode
        elif name.endswith(".weight") and f"{name}.absmax" in weights:
            decode = bitsandbytes.decode
        elif name.endswith(".weight_packed") or (name.endswith(".weight") and tensor.dtype in _SCALED_TYPES):
            decode = scaled.decode
        else:
            continue
        module = Module(weights, tensor)
        weights[f"{module.name}.weight"] = decode(module, settings)
    return weights
