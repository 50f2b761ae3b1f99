"""Quantized checkpoints. bitsandbytes and transformers judge their own layouts. GPTQ's and AWQ's libraries need a
GPU, so those are packed here, one value at a time, as the libraries' sources describe."""

import bitsandbytes.functional
import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import ggsmith
from ggsmith._convert.checkpoint import tensor
from tests.support.checkpoints import edit_json, edit_weights, save_checkpoint
from tests.support.files import weights_of

FP8 = torch.float8_e4m3fn


def four_bits(weight, kind, is_nested):
    packed, state = bitsandbytes.functional.quantize_4bit(weight, quant_type=kind, compress_statistics=is_nested)
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    state.shape = (weight.numel(),)  # its AVX-512 code, unlike its quantizer, starts a block at each row
    values = bitsandbytes.functional.dequantize_4bit(packed, state).reshape(weight.shape)
    assert (values - weight).norm() < 0.15 * weight.norm()
    return {"weight": packed} | parts, values


def fp8_in_blocks(weight):
    scales = torch.rand(len(weight) // 16, weight.shape[1] // 32) / 100 + 0.01
    values = (weight * 100).to(FP8)
    return {"weight": values, "weight_scale_inv": scales}, Fp8Dequantize(None)._dequantize_one(values, scales)


def fp8_scaled(weight, scales):
    values = (weight / scales).to(FP8)
    return {"weight": values, "weight_scale": scales, "input_scale": torch.ones(1)}, values.float() * scales


def packed_rows(values, bits):
    """Each row becomes one little-endian number, cut into 32-bit words."""
    numbers = (sum(int(value) << bits * i for i, value in enumerate(row)) for row in values)
    return torch.tensor(
        np.array([np.frombuffer(n.to_bytes(values.shape[1] * bits // 8, "little"), np.int32) for n in numbers])
    )


def integers(weight, bits, is_shuffled=False):
    """Codes as [inputs, outputs], zeros and scales as [groups, outputs], and each input's group."""
    outputs, inputs = weight.shape
    codes, zeros = torch.randint(1 << bits, (inputs, outputs)), torch.randint(1, 1 << bits, (inputs // 32, outputs))
    scales = ((torch.rand(zeros.shape) + 1) / (4 << bits)).half()
    groups = (torch.randperm(inputs) if is_shuffled else torch.arange(inputs)) // 32
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales[groups].float()).T


def gptq(weight, bits, zero_offset=1):
    codes, zeros, scales, groups, values = integers(weight, bits, is_shuffled=True)
    parts = {"qweight": packed_rows(codes.T, bits).T, "qzeros": packed_rows(zeros - zero_offset, bits)}
    return parts | {"scales": scales, "g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, values


def awq(weight):
    codes, zeros, scales, _, values = integers(weight, 4)
    order = [first + i for first in range(0, len(weight), 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {
        "qweight": packed_rows(codes[:, order], 4),
        "qzeros": packed_rows(zeros[:, order], 4),
        "scales": scales,
    }, values


BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
LAYOUTS = {
    "nf4": (BITSANDBYTES, lambda w: four_bits(w, "nf4", False)),
    "nf4 nested": (BITSANDBYTES, lambda w: four_bits(w, "nf4", True)),
    "fp4": (BITSANDBYTES, lambda w: four_bits(w, "fp4", False)),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, fp8_in_blocks),
    "fp8 matrix": ({"quant_method": "fp8"}, lambda w: fp8_scaled(w, w.abs().max() / 448)),
    "fp8 rows": (
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
        lambda w: fp8_scaled(w, w.abs().amax(1, True) / 448),
    ),
    **{
        f"gptq {n}": ({"quant_method": "gptq", "bits": n, "group_size": 32}, lambda w, n=n: gptq(w, n))
        for n in (2, 3, 4, 8)
    },
    "gptq v2": ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}, lambda w: gptq(w, 4, 0)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
}


def quantized_and_plain(tmp_path, layout):
    """A quantized checkpoint, and one that holds the values which it stands for."""
    (settings, quantize), plain = LAYOUTS[layout], {}

    def change(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            parts, plain[name] = quantize(weights.pop(name))
            weights |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}

    folders = [save_checkpoint(tmp_path / name, dtype=torch.float32) for name in ("quantized", "plain")]
    edit_weights(folders[0], change)
    edit_json(folders[0] / "config.json", quantization_config=settings)
    edit_weights(
        folders[1], lambda weights: weights.update({name: value.float().contiguous() for name, value in plain.items()})
    )
    return folders


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_values_that_it_stands_for(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(tensor, "SLAB_VALUES", 7 * 64)  # slabs then end inside words, groups and blocks
    ours, theirs = (
        weights_of(ggsmith.convert(folder, tmp_path, type="f32")) for folder in quantized_and_plain(tmp_path, layout)
    )
    assert ours.keys() == theirs.keys()
    for name, want in theirs.items():
        np.testing.assert_allclose(ours[name], want, rtol=1e-6, err_msg=name)


FP8_ROWS = LAYOUTS["fp8 rows"][0]
MIXED = {"format": "mixed-precision", "config_groups": {"group_0": {"format": "float-quantized", "weights": {}}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"quantization_config": FP8_ROWS | {"sparsity_config": {"format": "dense", "global_sparsity": 0.02}}},
        {"quantization_config": FP8_ROWS | {"sparsity_config": {}, "transform_config": {"config_groups": {}}}},
        {"quantization_config": FP8_ROWS | MIXED},
        {"quantization_config": None, "compression_config": FP8_ROWS},
    ],
    ids=["sparsity", "no transforms", "formats by group", "older name"],
)
def test_settings_that_leave_the_stored_values_alone_change_nothing(tmp_path, fields):
    folder, plain = quantized_and_plain(tmp_path, "fp8 rows")
    edit_json(folder / "config.json", **fields)
    ours, theirs = (ggsmith.convert(each, tmp_path, type="f32").read_bytes() for each in (folder, plain))
    assert ours == theirs


def test_a_pruned_checkpoint_that_is_stored_densely_is_plain(checkpoint, tiny_as, tmp_path):
    settings = {"quant_method": "compressed-tensors", "format": "dense", "sparsity_config": {"format": "dense"}}
    edit_json(checkpoint / "config.json", quantization_config=settings)
    assert ggsmith.convert(checkpoint, tmp_path, type="f16", verify=True).read_bytes() == tiny_as("f16").read_bytes()


def test_a_quantized_source_is_verified(tmp_path):
    folder = quantized_and_plain(tmp_path, "awq")[0]
    report = ggsmith.verify(folder, ggsmith.convert(folder, tmp_path, type="f16"))
    assert report["faults"] == [] and report["logits"]["largest_relative_error"] < 0.01


@pytest.mark.parametrize(
    ("layout", "lost"),
    [("fp8 matrix", "weight_scale"), ("gptq 4", "qzeros"), ("awq", "scales"), ("nf4", "weight.quant_map")],
)
def test_a_lost_part_is_refused_and_never_cast(tmp_path, layout, lost):
    folder = quantized_and_plain(tmp_path, layout)[0]
    edit_weights(folder, lambda weights: weights.pop(f"model.layers.0.mlp.up_proj.{lost}"))
    with pytest.raises(ggsmith.Error, match=r"up_proj.* is quantized, but .* is missing"):
        ggsmith.convert(folder, tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method"),
        ({"quant_method": "awq", "version": "gemv"}, "version"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format"),
        (BITSANDBYTES | {"load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format"),
        ({"quant_method": "compressed-tensors", "format": "lut-b"}, "format"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "quant_algo"),
        (FP8_ROWS | MIXED | {"config_groups": {"group_0": {"format": "mxfp6-pack-quantized"}}}, "format"),
        (FP8_ROWS | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (FP8_ROWS | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "transform_config"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(checkpoint, tmp_path, settings, named):
    edit_json(checkpoint / "config.json", quantization_config=settings)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: {named} is"):
        ggsmith.convert(checkpoint, tmp_path)
