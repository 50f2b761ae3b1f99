"""Checkpoints in compressed-tensors. The library writes each one, and its own decompression is the judge."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters import ModelOptConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import ggsmith
from ggsmith._convert.checkpoint import tensor
from tests.support.checkpoints import edit_json, edit_weights, save_checkpoint
from tests.support.families import save_family
from tests.support.files import weights_of
from tests.support.judges import F16_BOUND

ATTENTION, FEED_FORWARD = r"re:.*\.[qkvo]_proj$", r"re:.*\.(gate|up|down)_proj$"


def integers(bits, strategy="group", targets="Linear", **others):
    size = {"group_size": 32} if strategy == "group" else {}
    return {"targets": [targets], "weights": {"num_bits": bits, "type": "int", "strategy": strategy} | size | others}


def preset(name, targets="Linear"):
    return preset_name_to_scheme(name, [targets])


SCHEMES = {
    "4 bits": [integers(4)],
    "4 bits with zero points": [integers(4, symmetric=False)],
    "8 bits by row with zero points": [integers(8, "channel", symmetric=False)],
    "4 bits by matrix with a zero point": [integers(4, "tensor", symmetric=False)],
    "3 and 8 bits": [integers(3, targets=ATTENTION, symmetric=False), integers(8, targets=FEED_FORWARD)],
    "unpacked 8 bits and FP8": [preset("W8A8", ATTENTION), preset("FP8_DYNAMIC", FEED_FORWARD)],
    "NVFP4": [preset("NVFP4")],
    "MXFP4 and MXFP8": [preset("MXFP4A16", ATTENTION), preset("MXFP8A16", FEED_FORWARD)],
}


def calibrate(module):
    """As llm-compressor's plainest observer does, from the least and the greatest value of each group."""
    scheme, scales = module.quantization_scheme.weights, module.weight_scale
    groups = module.weight.reshape(*scales.shape, -1)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(groups.min(), groups.max()))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme, overall)
    scales.copy_(scale)
    module.weight_zero_point.copy_(zero_point)


@torch.no_grad()
def compressed_and_plain(tmp_path, schemes, **config):
    """A compressed checkpoint, and one of the values that the library gets back from it."""
    compressed, plain = (save_checkpoint(tmp_path / name, dtype=torch.float32, **config) for name in ("in", "plain"))
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    safetensors.torch.save_file(model.state_dict(), compressed / "model.safetensors", {"format": "pt"})
    compressor.update_config(compressed)
    compressor.decompress_model(model)
    values = {f"{name}.weight": module.weight.float().contiguous() for name, module in layers.items()}
    edit_weights(plain, lambda weights: weights.update(values))
    return compressed, plain


def assert_same_weights(folders, tmp_path, rounded=False):
    """The library rounds what it decodes from NVFP4 to BF16, and we do not."""
    ours, theirs = (weights_of(ggsmith.convert(folder, tmp_path, type="f32", force=True)) for folder in folders)
    assert ours.keys() == theirs.keys()
    for name, want in theirs.items():
        np.testing.assert_allclose(ours[name], want, rtol=2**-8 if rounded else 0, err_msg=name)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_the_values_that_the_library_decompresses(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(tensor, "SLAB_VALUES", 7 * 64)  # slabs then end inside the words of the zero points
    assert_same_weights(compressed_and_plain(tmp_path, SCHEMES[scheme]), tmp_path, rounded=scheme == "NVFP4")


def test_rows_and_columns_that_do_not_fill_their_last_word(tmp_path):
    folders = compressed_and_plain(tmp_path, [integers(5, "channel", symmetric=False)], intermediate_size=75)
    assert_same_weights(folders, tmp_path)


def test_columns_in_the_order_of_their_activations_follow_g_idx(tmp_path):
    """The library no longer writes g_idx. So the columns that it wrote are shuffled, each with its group's number."""
    compressed, plain = compressed_and_plain(tmp_path, SCHEMES["4 bits with zero points"])
    layer, order = "model.layers.1.mlp.down_proj.weight", torch.randperm(96)

    def shuffle(weights):
        codes = unpack_from_int32(weights[f"{layer}_packed"], 4, weights[f"{layer}_shape"])
        weights |= {f"{layer}_packed": pack_to_int32(codes[:, order], 4), f"{layer}_g_idx": (order // 32).int()}
        weights["model.layers.0.mlp.down_proj.weight_g_idx"] = torch.full((96,), -1, dtype=torch.int32)

    edit_weights(compressed, shuffle)
    edit_weights(plain, lambda weights: weights.update({layer: weights[layer][:, order].contiguous()}))
    assert_same_weights((compressed, plain), tmp_path)


@pytest.mark.slow
def test_experts_alone_in_4_bits_as_kimi_k2_has_them_convert_and_verify(tmp_path):
    compressed, plain = (save_family(tmp_path / name, "deepseek_v3", dtype=torch.float32) for name in ("in", "plain"))
    scheme = QuantizationConfig(config_groups={"group_0": integers(4)}, format="pack-quantized")
    compressor, values = BaseCompressor.get_value_from_registry("pack-quantized"), {}

    def compress(weights):
        for name in [name for name in weights if ".experts." in name]:
            weight = weights.pop(name)
            scales = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 7).bfloat16()
            parts = compressor.compress({"weight": weight, "weight_scale": scales}, scheme.config_groups["group_0"])
            exact = parts | {"weight_scale": scales.float()}
            values[name] = compressor.decompress(exact, scheme.config_groups["group_0"])["weight"]
            parts["weight_shape"] = parts["weight_shape"].int()
            weights |= {name.removesuffix("weight") + part: value for part, value in parts.items()}

    edit_weights(compressed, compress)
    edit_json(compressed / "config.json", model_type="kimi_k2", quantization_config=scheme.model_dump(mode="json"))
    edit_weights(plain, lambda weights: weights.update(values))
    assert values
    assert_same_weights((compressed, plain), tmp_path)
    report = ggsmith.verify(compressed, ggsmith.convert(compressed, tmp_path, type="f32", force=True))
    assert report["faults"] == [] and report["logits"]["largest_relative_error"] < F16_BOUND  # of the cache


@pytest.mark.parametrize("has_own_file", [False, True])
def test_modelopts_nvfp4_is_the_same_under_other_names(tmp_path, has_own_file):
    compressed, plain = compressed_and_plain(tmp_path, [preset("NVFP4A16")])

    def as_modelopt(weights):
        before = dict(weights)
        for layer in [name.removesuffix("_packed") for name in weights if name.endswith("_packed")]:
            weights[layer] = weights.pop(f"{layer}_packed")
            weights[f"{layer}_scale_2"] = 1 / weights.pop(f"{layer}_global_scale")[0]
        back = ModelOptConverter(quant_algo="W4A16_NVFP4", targets=["re:.*_proj$"]).process(dict(weights))
        torch.testing.assert_close(
            *({name: t.float().flatten() for name, t in each.items()} for each in (back, before))
        )

    edit_weights(compressed, as_modelopt)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    inline = None if has_own_file else settings | {"quant_method": "modelopt"}
    edit_json(compressed / "config.json", quantization_config=inline)
    (compressed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_weights((compressed, plain), tmp_path, rounded=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "lost"),
    [
        ("4 bits", "weight_scale"),
        ("4 bits", "weight_shape"),
        ("4 bits with zero points", "weight_zero_point"),
        ("NVFP4", "weight_global_scale"),
    ],
)
def test_a_lost_part_is_refused(tmp_path, scheme, lost):
    folder = compressed_and_plain(tmp_path, SCHEMES[scheme])[0]
    edit_weights(folder, lambda weights: weights.pop(f"model.layers.0.mlp.up_proj.{lost}"))
    with pytest.raises(ggsmith.Error, match=rf"up_proj.* is quantized, but .*{lost} is missing"):
        ggsmith.convert(folder, tmp_path)


def test_words_that_do_not_fit_the_stated_bits_are_refused(tmp_path):
    folder = compressed_and_plain(tmp_path, SCHEMES["4 bits"])[0]
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": integers(8)}}
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ggsmith.Error, match="weight_packed does not fit its scales or quantization_config"):
        ggsmith.convert(folder, tmp_path)
