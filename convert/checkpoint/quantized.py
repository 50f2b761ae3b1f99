"""Turns a quantized checkpoint's packed weights and their scales back into tensors of floats."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._errors import Error
from .config import Config
from .dtypes import FP8, IN_SAFETENSORS
from .mxfp4 import BLOCK_BYTES, Mxfp4
from .rearrange import split_rows, stacked
from .source import expecting_layout, whole_numbers
from .tensor import F32, Array, Stored, Tensor, Weights, groups_in, in_groups

_REMEDY = "Use the original checkpoint, or one in FP8, MXFP4, GPTQ, AWQ (GEMM) or bitsandbytes' 4 bits."
_ACTIVATION_SCALES = re.compile(r"\.((input|output|activation|[qkv]|kv)_(scale|zero_point)|input_scale_ub)$")
_METHODS = ("gptq", "awq", "bitsandbytes", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4")
_FORMATS = ("gptq", "gptq_v2", "gemm", "float-quantized", "naive-quantized", "dense")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring rows, in their 32-bit word


class _Module:
    """Takes one linear layer's tensors out of the checkpoint's."""

    def __init__(self, weights: Weights, packed: Tensor) -> None:
        self._weights, self._packed, self.name = weights, packed, packed.name.rpartition(".")[0]

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._weights

    def take(self, part: str) -> Stored:
        if not isinstance(tensor := self._weights.pop(f"{self.name}.{part}", None), Stored):
            raise Error(f"{self._packed.origin} is quantized, but {self.name}.{part} is missing. {_REMEDY}")
        return tensor

    def require(self, fits: object) -> None:
        if not fits:
            raise Error(f"{self._packed.origin} does not fit its scales or quantization_config. {_REMEDY}")


def _unpack(words: Array, bits: int) -> Array:
    """Each row is a stream of values, lowest bit first. Eight of them fill `bits` bytes."""
    octets = np.zeros((len(words), words.shape[1] * 4 // bits, 8), np.uint8)
    octets[..., :bits] = np.ascontiguousarray(words).view(np.uint8).reshape(len(words), -1, bits)
    values = (octets.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
    return np.asarray(values & ((1 << bits) - 1)).reshape(len(words), -1)


def _unpack_down(words: Stored, bits: int, first: int, count: int) -> Array:
    """Some rows of a matrix that is stored transposed, and packed across its rows."""
    return _unpack(words.transposed().read(first * bits // 32, count * bits // 32).T, bits).T


def _grouping(module: _Module, settings: Config, columns: int, groups: int) -> Callable[[], Array]:
    """Gives a reader of each column's group."""
    if not module.has("g_idx"):
        size = settings.get("group_size", 128)
        if type(size) is not int or size <= 0 or groups_in(columns, size) != groups:
            size = columns // groups
        module.require(size and groups_in(columns, size) == groups)
        return lambda: np.arange(columns) // size
    stored = module.take("g_idx")
    module.require(stored.shape == (columns,) and stored.dtype.kind == "i")

    def read() -> Array:
        indices = stored.read(0, columns).ravel()
        module.require(indices.min() >= 0 and indices.max() < groups)
        return indices

    return read


def _integers(module: _Module, settings: Config) -> Tensor:
    """GPTQ and AWQ: (value - zero) * scale, with a zero and a scale for each row in each group of columns.

    All three are stored transposed. GPTQ packs values along a row and AWQ across rows, as both pack the zeros."""
    packed, zeros, scales = map(module.take, ("qweight", "qzeros", "scales"))
    module.require(all(len(each.shape) == 2 and each.size for each in (packed, zeros, scales)))
    is_awq = settings.get("quant_method").lower() == "awq"
    groups, rows = scales.shape
    bits = zeros.row_size * 32 // rows  # it may differ from layer to layer
    module.require(bits in ((4,) if is_awq else (2, 3, 4, 8)) and zeros.size * 32 == groups * rows * bits)
    columns = packed.rows if is_awq else packed.rows * 32 // bits
    module.require(packed.size * 32 == rows * columns * bits and packed.dtype == zeros.dtype == np.int32)
    module.require(zeros.rows == groups and packed.row_size == (zeros.row_size if is_awq else rows))
    grouping = _grouping(module, settings, columns, groups)
    zero_offset = 1 if not is_awq and settings.get("checkpoint_format", settings.get("format")) != "gptq_v2" else 0

    def read(first: int, count: int) -> Array:
        zero = (_unpack_down(zeros, bits, first, count) + np.uint8(zero_offset)) & ((1 << bits) - 1)
        if is_awq:
            order = np.arange(count).reshape(-1, 8)[:, _AWQ_PLACES].ravel()
            values, zero = _unpack_down(packed, bits, first, count)[order], zero[order]
        else:
            values = _unpack(packed.transposed().read(first, count), bits)
        group = grouping()
        return np.asarray((values.astype(F32) - zero[:, group]) * scales.transposed().floats(first, count)[:, group])

    return packed.derive(in_groups(32, rows, read), F32, (rows, columns))


def _spread(tensor: Tensor, block: int, first: int, count: int) -> Array:
    """Some items of a vector in which each stored value stands `block` times."""
    start, end = first // block, (first + count - 1) // block + 1
    return tensor.read(start, end - start).ravel()[np.arange(first, first + count) // block - start]


def _block_maxima(module: _Module, state: Config, blocks: int) -> Tensor:
    """With double quantization, the maxima are themselves 8-bit codes in blocks."""
    maxima = module.take("weight.absmax")
    module.require(maxima.shape == (blocks,))
    if not module.has("weight.nested_absmax"):
        return maxima
    outer, levels = module.take("weight.nested_absmax"), module.take("weight.nested_quant_map")
    block, offset = state.count("nested_blocksize", 1 << 20), np.float32(state.fields["nested_offset"])
    module.require(maxima.dtype == np.uint8 and levels.size == 256 and outer.shape == (groups_in(blocks, block),))

    def read(first: int, count: int) -> Array:
        codes = maxima.read(first, count).ravel()
        return np.asarray(levels.floats().ravel()[codes] * _spread(outer, block, first, count) + offset)

    return maxima.derive(read, F32)


def _four_bit_codes(module: _Module, settings: Config) -> Tensor:
    """bitsandbytes: level[code] * the block's maximum, over the flattened matrix, with the high nibble first."""
    packed, levels = module.take("weight"), module.take("weight.quant_map")
    kind = "fp4" if module.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    stored_state = module.take(f"weight.quant_state.bitsandbytes__{kind}")
    with expecting_layout(stored_state.origin):
        state = Config(packed.path, json.loads(stored_state.read(0, stored_state.rows).tobytes()))
        rows, columns = whole_numbers(state.get("shape"))
        block = state.count("blocksize", 1 << 20)
        maxima = _block_maxima(module, state, groups_in(rows * columns, block))
    octets = replace(packed, dtype=np.dtype(np.uint8), shape=(packed.size * packed.dtype.itemsize,), strides=None)
    module.require(levels.size == 16 and octets.size == (rows * columns + 1) // 2)

    def read(first: int, count: int) -> Array:
        pairs = octets.read(first * columns // 2, (count * columns + 1) // 2)
        codes = np.hstack([pairs >> 4, pairs & 15]).ravel()[: count * columns]
        return np.asarray(levels.floats().ravel()[codes] * _spread(maxima, block, first * columns, count * columns))

    return packed.derive(in_groups(2, rows, read), F32, (rows, columns))


def _scaled_floats(module: _Module, settings: Config) -> Tensor:
    """FP8: one scale for the matrix, for each row, or for each block. Despite its name, `_inv` multiplies too."""
    values = module.take("weight")
    scales = module.take("weight_scale" if module.has("weight_scale") else "weight_scale_inv")
    module.require(len(values.shape) == 2 and len(scales.shape) <= 2 and scales.size and scales.dtype.kind not in "iub")
    if module.has("weight_zero_point"):  # llm-compressor may save these though the scheme is symmetric
        module.require(not module.take("weight_zero_point").floats().any())
    grid = (scales.rows, scales.row_size)
    evenly = [groups_in(length, count) for length, count in zip(values.shape, grid, strict=True)]

    def gives_the_grid(block: tuple[int, ...]) -> bool:
        sides = zip(values.shape, block, strict=True)
        return all(block) and tuple(groups_in(length, side) for length, side in sides) == grid

    with expecting_layout(settings.path):
        stated = [group["weights"].get("block_structure") for group in settings.get("config_groups", {}).values()]
        choices = [whole_numbers(block) for block in (settings.get("weight_block_size"), *stated, evenly) if block]
        fitting = [block for block in choices if gives_the_grid(block)]
    module.require(fitting)
    height, width = fitting[0]

    def read(first: int, count: int) -> Array:
        by_row = scales.floats()[np.arange(first, first + count) // height]
        return np.asarray(values.floats(first, count) * by_row.repeat(width, 1)[:, : values.row_size])

    return values.derive(read, F32)


def _take_mxfp4(weights: Weights, name: str) -> Tensor:
    """NAME_blocks and NAME_scales. Their rows are outputs, though gpt-oss's unquantized experts are transposed."""
    blocks, scales = weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales", None)
    if not scales:
        raise Error(f"{blocks.origin} is quantized, but {name}_scales is missing. {_REMEDY}")
    are_bytes = blocks.dtype == np.uint8 and scales.dtype in (blocks.dtype, IN_SAFETENSORS["F8_E8M0"])
    if not (are_bytes and len(scales.shape) > 1 and scales.size and blocks.shape == (*scales.shape, BLOCK_BYTES)):
        raise Error(f"{blocks.origin} does not fit its scales or quantization_config. {_REMEDY}")
    return Mxfp4.of(blocks, scales)


def _scaled_stack(values: Tensor, scales: Tensor, settings: Config) -> Tensor:
    """FP8 experts in one tensor, as Qwen3-VL's are. Each has the scales of a linear layer."""
    _Module({}, values).require(values.size and scales.size and scales.shape[:1] == values.shape[:1])
    owner, experts = values.name.rpartition(".")[0], values.shape[0]
    modules = (
        _Module({f"{owner}.weight": matrix, f"{owner}.weight_scale": own_scales}, values)
        for matrix, own_scales in zip(split_rows(values, experts), split_rows(scales, experts), strict=True)
    )
    return stacked([_scaled_floats(module, settings) for module in modules])


def _insist(settings: Config, name: str, *allowed: object) -> None:
    value = settings.get(name)
    if value and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise settings.refusal(name, _REMEDY)


def quantization_of(config: Config) -> Config:
    """Empty for plain weights. compression_config is llm-compressor's older name."""
    inner = config.get("text_config")
    holders = [config, *([config.section("text_config")] if isinstance(inner, dict) else [])]
    sections = (holder.section(name) for holder in holders for name in ("quantization_config", "compression_config"))
    return next((section for section in sections if section.fields), Config(config.path, {}))


def check_method(config: Config) -> None:
    """Refuses the layouts that are not known, which must never be mistaken for those that are."""
    settings = quantization_of(config)
    _insist(settings, "quant_method", *_METHODS)
    for name in ("load_in_8bit", "is_marlin_format", "rotation", "adapter"):
        _insist(settings, name)
    if settings.section("transform_config").fields not in ({}, {"config_groups": {}}):
        raise settings.refusal("transform_config", _REMEDY)
    if settings.section("sparsity_config").get("format", "dense") != "dense":  # which only counts the zeros
        raise settings.refusal("sparsity_config", "Use a checkpoint where its format is dense.")
    _insist(settings, "checkpoint_format", *_FORMATS)
    _insist(settings, "format", *_FORMATS, "mixed-precision")  # in which each group has its own
    groups = settings.section("config_groups")
    for name in (name for name, group in groups.fields.items() if isinstance(group, dict)):
        _insist(groups.section(name), "format", *_FORMATS)
    if str(settings.get("quant_method")).lower() == "awq":
        _insist(settings, "version", "gemm")


def dequantize(weights: Weights, config: Config) -> Weights:
    """Each quantized layer's tensors become one `weight`."""
    settings = quantization_of(config)
    if not settings.fields:
        return weights
    method = str(settings.get("quant_method")).lower()
    weights = {name: tensor for name, tensor in weights.items() if not _ACTIVATION_SCALES.search(name)}
    if method == "mxfp4":
        for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
            weights[name.removesuffix("_blocks")] = _take_mxfp4(weights, name)  # some tools add the ending twice
    for name, tensor in list(weights.items()):
        if len(tensor.shape) == 3 and tensor.dtype in FP8 and f"{name}_scale_inv" in weights:
            weights[name] = _scaled_stack(tensor, weights.pop(f"{name}_scale_inv"), settings)
            continue
        if name.endswith(".qweight") and method in ("gptq", "awq"):
            decode = _integers
        elif name.endswith(".weight") and f"{name}.absmax" in weights:
            decode = _four_bit_codes
        elif name.endswith(".weight") and tensor.dtype in FP8:
            decode = _scaled_floats
        else:
            continue
        module = _Module(weights, tensor)
        weights[f"{module.name}.weight"] = decode(module, settings)
    return weights
