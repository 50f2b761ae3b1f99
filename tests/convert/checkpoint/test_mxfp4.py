"""Checkpoints and files whose experts are in MXFP4."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._convert.quantize.encoding import quantized
from tests.support.checkpoints import PROSE, edit_json, edit_weights
from tests.support.commands import output_of
from tests.support.files import types_of, weights_of
from tests.support.gpt_oss import FEW_HEADS, PUBLISHED, dequantized, save_gpt_oss
from tests.support.judges import logit_error, stock_last_logits, stock_quantized, stock_tool

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Every expert is used, or rounding would change a token's choice. llama.cpp can follow its ramp."""
    fields = {"rope_scaling": PUBLISHED["rope_scaling"] | {"truncate": True}, "max_position_embeddings": 1024}
    return save_gpt_oss(tmp_path_factory.mktemp("mxfp4"), True, initializer_range=0.05, **FEW_HEADS | fields)


@pytest.fixture(scope="module")
def model(source):
    return dequantized(source).requires_grad_(False)


@pytest.fixture(scope="module")
def in_f32(source, tmp_path_factory):
    return ggsmith.convert(source, tmp_path_factory.mktemp("f32"), type="f32")


def assert_has_the_experts(file, model, type_name="MXFP4"):
    weights, types = weights_of(file), types_of(file)
    for index, layer in enumerate(model.model.layers):
        both, down = layer.mlp.experts.gate_up_proj.mT, layer.mlp.experts.down_proj.mT
        for part, want in {"gate": both[:, ::2], "up": both[:, 1::2], "down": down}.items():
            name = f"blk.{index}.ffn_{part}_exps.weight"
            assert types[name] == type_name and np.array_equal(weights[name], want.numpy())


@pytest.mark.parametrize("type_name", ["auto", "f32", "q8_0", "q4_k_m", "q2_k", "mxfp4_moe"])
def test_the_experts_keep_the_values_that_transformers_decodes_in_every_file_type(source, model, tmp_path, type_name):
    assert_has_the_experts(ggsmith.convert(source, tmp_path, type=type_name), model)


def test_another_type_for_the_experts_is_given_on_request(source, model, in_f32, tmp_path):
    assert_has_the_experts(ggsmith.convert(source, tmp_path, type="f16", tensor_types="_exps=f16"), model, "F16")
    with pytest.raises(ggsmith.Error, match=r"is MXFP4.*--allow-requantize"):
        ggsmith.quantize(in_f32, tmp_path / "m.gguf", "q8_0", tensor_types="_exps=f16")


def test_quantize_keeps_them_and_gives_the_other_matrices_llama_quantizes_types(model, in_f32, tmp_path):
    ours = ggsmith.quantize(in_f32, tmp_path / "ours.gguf", "q4_k_m")
    assert_has_the_experts(ours, model)
    flags = ["--tensor-type", "_exps=mxfp4", in_f32, tmp_path / "stock.gguf", "q4_k_m"]
    output_of(stock_tool("llama-quantize"), *flags)
    assert types_of(ours) == types_of(tmp_path / "stock.gguf")


def test_both_engines_run_them_as_near_to_transformers_as_8_bit_activations_allow(model, in_f32):
    ids, in_stock = stock_last_logits(in_f32, PROSE)
    want, ours = model(torch.tensor([ids])).logits[0].numpy(), ggsmith.Model(in_f32)
    logits = np.vstack([ours.eval(ids[:-8]), *(ours.eval([id_]) for id_ in ids[-8:])])
    assert logit_error(logits, want) < 0.02 and logit_error(in_stock, want[-1]) < 0.02


@pytest.mark.slow
def test_calibration_a_size_and_an_imatrix_leave_them_alone(source, model, in_f32, texts, tmp_path):
    imatrix = ggsmith.imatrix(in_f32, texts[0], tmp_path / "imatrix.gguf", chunks=8, context=128)
    assert weights_of(imatrix)["blk.1.ffn_down_exps.weight.in_sum2"].shape == (4, 64)
    plain = ggsmith.convert(source, tmp_path, type="q4_0", imatrix=imatrix)
    size = plain.stat().st_size + 5000
    calibrated = ggsmith.quantize(in_f32, tmp_path / "calibrated.gguf", calibrate=texts[0], size=size)
    for file in (plain, calibrated):
        assert_has_the_experts(file, model)
    assert calibrated.stat().st_size <= size and not ggsmith.verify(source, calibrated)["faults"]


def test_experts_that_were_saved_as_floats_go_back_to_mxfp4_without_loss(source, model, tmp_path):
    folder = shutil.copytree(source, tmp_path / "floats")
    edit_weights(folder, lambda weights: (weights.clear(), weights.update(model.state_dict())))
    edit_json(folder / "config.json", quantization_config=None)
    assert_has_the_experts(ggsmith.convert(folder, tmp_path, type="mxfp4_moe"), model)


def test_every_scale_of_normal_floats_comes_back_from_the_quantizer():
    blocks = np.random.default_rng(0).integers(0, 256, (2480, 17), np.uint8)
    blocks[:, 0] = np.arange(5, 253).repeat(10)
    blocks[::2, 1:] &= 0xBB  # so that the largest levels are unused
    values = gguf.dequantize(blocks, Type.MXFP4)
    assert np.array_equal(gguf.dequantize(quantized(values, Type.MXFP4, None, "it"), Type.MXFP4), values.ravel())


@pytest.mark.slow
def test_calibration_to_mxfp4_beats_llama_quantize(family, texts, tmp_path):
    floats = ggsmith.convert(family("gpt_oss"), tmp_path, type="f32")
    ours = ggsmith.quantize(floats, tmp_path / "ours.gguf", "mxfp4_moe", calibrate=texts[0])
    files = [stock_quantized(floats, "mxfp4_moe", tmp_path), ours]
    theirs, own = ggsmith.compare(floats, files, texts[1], chunks=4, context=128)["files"]
    assert own["kl_divergence"] < 0.9 * theirs["kl_divergence"] and types_of(ours) == types_of(files[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop(f"{DOWN}_scales"), f"{DOWN}_scales is missing"),
        (lambda weights: weights.update({f"{DOWN}_scales": weights[f"{DOWN}_scales"][1:]}), "does not fit its scales"),
        (lambda weights: weights.update({f"{DOWN}_blocks": weights[f"{DOWN}_blocks"].float()}), "does not fit"),
        (lambda weights: weights[f"{DOWN}_scales"][2, 5].fill_(255), f"{DOWN}_scales has a scale that is NaN"),
    ],
)
def test_damaged_blocks_are_refused(source, tmp_path, change, cause):
    edit_weights(folder := shutil.copytree(source, tmp_path / "model"), change)
    with pytest.raises(ggsmith.Error, match=rf"model\.safetensors: .*{cause}"):
        ggsmith.convert(folder, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_blocks_without_a_quantization_config_are_refused(source, tmp_path):
    edit_json((folder := shutil.copytree(source, tmp_path / "model")) / "config.json", quantization_config=None)
    with pytest.raises(ggsmith.Error, match=r"_blocks is quantized.*Add its quantization_config"):
        ggsmith.convert(folder, tmp_path)
