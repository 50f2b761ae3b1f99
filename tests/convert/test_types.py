"""File types: their mixes, their error, and their bytes."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import ggsmith
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import GGSMITH, output_of
from tests.support.files import metadata_of, types_of, weights_of
from tests.support.judges import stock_quantized


def assert_no_worse_than_llama_quantize(f16, ours, type_name, tmp_path):
    stock = stock_quantized(f16, type_name, tmp_path)
    assert types_of(ours) == types_of(stock)
    assert ours.stat().st_size == stock.stat().st_size
    assert metadata_of(ours)["general.file_type"] == metadata_of(stock)["general.file_type"]
    source, own, theirs = weights_of(f16), weights_of(ours), weights_of(stock)
    for name, want in source.items():
        assert np.linalg.norm(own[name] - want) <= np.linalg.norm(theirs[name] - want), name


@pytest.mark.parametrize(("model", "type_name"), [("smol_as", "q4_k_m"), ("wide_as", "q4_0"), ("wide_as", "q8_0")])
def test_weights_have_no_more_error_than_llama_quantize_gives(request, model, type_name, tmp_path):
    converted = request.getfixturevalue(model)
    assert_no_worse_than_llama_quantize(converted("f16"), converted(type_name), type_name, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 11},
        {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 80, "tie_word_embeddings": True},
        {"hidden_size": 96, "intermediate_size": 40, "num_hidden_layers": 80},
        {"hidden_size": 256, "intermediate_size": 256, "model_type": "mixtral"},
        {
            "hidden_size": 256,
            "model_type": "qwen3_moe",
            "num_experts": 9,
            "moe_intermediate_size": 256,
            "norm_topk_prob": True,
        },
        {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 5, "model_type": "phi3"},
        {"hidden_size": 256, "model_type": "gpt2"},
    ],
    ids=["K-quants", "70B's depth", "fallbacks", "eight experts", "nine experts", "fused", "positions"],
)
def test_q4_k_m_has_llama_quantizes_mix_and_no_more_error(tmp_path, config):
    folder = save_checkpoint(tmp_path / "model", dtype=torch.float16, **config)
    f16, ours = (ggsmith.convert(folder, tmp_path, type=name) for name in ("f16", "q4_k_m"))
    assert_no_worse_than_llama_quantize(f16, ours, "q4_k_m", tmp_path)


@pytest.mark.parametrize(
    ("type_name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_float_types_round_as_torch_does(tmp_path, type_name, dtype, variant):
    folder = save_checkpoint(tmp_path / "model", dtype=torch.float32)
    output_of(*GGSMITH, "convert", folder, "-o", tmp_path / "out.gguf", "--type", type_name, env=variant)
    want = safetensors.torch.load_file(folder / "model.safetensors")["lm_head.weight"].to(dtype).float()
    assert np.array_equal(weights_of(tmp_path / "out.gguf")["output.weight"], want.numpy())
    assert types_of(tmp_path / "out.gguf")["output_norm.weight"] == "F32"


@pytest.mark.parametrize("type_name", ["q4_k_m", "q4_0", "q8_0"])
def test_every_variant_writes_the_same_bytes(wide, wide_as, tmp_path, type_name, variant):
    output_of(*GGSMITH, "convert", wide, "-o", tmp_path / "out.gguf", "--type", type_name, env=variant)
    assert (tmp_path / "out.gguf").read_bytes() == wide_as(type_name).read_bytes()


@pytest.mark.parametrize("threads", [1, 7])
def test_every_thread_count_writes_the_same_bytes(smol, smol_as, tmp_path, threads):
    assert ggsmith.convert(smol, tmp_path, threads=threads).read_bytes() == smol_as("q4_k_m").read_bytes()


BLOCKS = {
    "zeros": np.zeros(256),
    "1e-30": np.linspace(-1e-30, 1e-30, 256),
    "subnormal": np.linspace(-1e-41, 1e-41, 256),
    "constant": np.full(256, 0.37),
    "negative constant": np.full(256, -0.37),
    "one outlier": np.eye(256)[77] * -900,
    "large": np.linspace(-6e4, 6e4, 256),
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_degenerate_blocks_come_back_finite_and_close(type_name, block):
    values, type_ = BLOCKS[block].astype(np.float32), gguf.GGMLQuantizationType[type_name]
    encoded = np.empty(gguf.quant_shape_to_byte_shape([256], type_), np.uint8)
    assert ggsmith._native.library().gs_quantize(0, values.ctypes, 256, type_, encoded.ctypes)
    one_step_at_4_bits = np.abs(values).max() / 8
    assert np.abs(gguf.dequantize(encoded, type_) - values).max() <= max(one_step_at_4_bits, 1e-29)
