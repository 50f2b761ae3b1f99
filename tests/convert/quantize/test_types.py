"""File types: their mixes, their error, and their bytes."""

import re

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import ggsmith
from ggsmith._convert import requantizing
from ggsmith._convert.options import Options
from ggsmith._convert.quantize.encoding import quantized
from ggsmith._convert.quantize.mixes import MIXES, QUANTIZED, WITH_CODEBOOK
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import GGSMITH, output_of, run
from tests.support.files import metadata_of, types_of, weights_of
from tests.support.judges import stock_quantized, stock_tool
from tests.support.low_bits import LOW_BIT_MIXES, save_even_imatrix
from tests.support.marks import slow

# test_codebooks.py has the others.
QUANTIZING = [name for name, mix in MIXES.items() if mix.usual in QUANTIZED and name not in (*LOW_BIT_MIXES, "nvfp4")]


def assert_no_worse_than_llama_quantize(f16, ours, type_name, tmp_path):
    stock = stock_quantized(f16, type_name, tmp_path)
    assert types_of(ours) == types_of(stock)
    assert ours.stat().st_size == stock.stat().st_size
    assert metadata_of(ours)["general.file_type"] == metadata_of(stock)["general.file_type"]
    source, own, theirs = weights_of(f16), weights_of(ours), weights_of(stock)
    for name, want in source.items():
        assert np.linalg.norm(own[name] - want) <= np.linalg.norm(theirs[name] - want), name


@pytest.mark.parametrize(
    ("model", "type_name"), [slow("smol_as", "q4_k_m"), *(("wide_as", name) for name in QUANTIZING)]
)
def test_weights_have_no_more_error_than_llama_quantize_gives(request, model, type_name, tmp_path):
    converted = request.getfixturevalue(model)
    assert_no_worse_than_llama_quantize(converted("f16"), converted(type_name), type_name, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 11},
        slow({"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 80, "tie_word_embeddings": True}),
        slow({"hidden_size": 96, "intermediate_size": 40, "num_hidden_layers": 80}),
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
        slow({"hidden_size": 2880, "head_dim": 64, "num_local_experts": 4, "model_type": "gpt_oss"}),
    ],
    ids=["K-quants", "70B's depth", "fallbacks", "eight experts", "nine experts", "fused", "positions", "gpt-oss"],
)
def test_every_mix_is_llama_quantizes_and_q4_k_m_has_no_more_error(tmp_path, config):
    folder = save_checkpoint(tmp_path / "model", dtype=torch.float16, **config)
    f16, ours = (ggsmith.convert(folder, tmp_path, type=name) for name in ("f16", "q4_k_m"))
    assert_no_worse_than_llama_quantize(f16, ours, "q4_k_m", tmp_path)
    imatrix = save_even_imatrix(f16, tmp_path / "imatrix.dat")
    for name in (*QUANTIZING, *LOW_BIT_MIXES):
        if config.get("intermediate_size") == 40 and gguf.GGML_QUANT_SIZES[MIXES[name].usual][0] == 32:
            continue  # llama-quantize has no fallback from these types, and stops
        options = Options(imatrix=imatrix if name in LOW_BIT_MIXES else None)
        flags = ["--imatrix", imatrix] if options.imatrix else []
        printed = run(stock_tool("llama-quantize"), "--dry-run", *flags, f16, name).stderr
        stock = {tensor: type_.upper() for tensor, type_ in re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", printed)}
        planned = requantizing.plan(f16, tmp_path / "unwritten.gguf", name, options).text.types
        assert {tensor: type_.name for tensor, type_ in planned.items()} == types_of(f16) | stock, name


@pytest.mark.parametrize(
    ("type_name", "dtype"), [("f32", torch.float32), ("f16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_float_types_round_as_torch_does(tmp_path, type_name, dtype, variant):
    folder = save_checkpoint(tmp_path / "model", dtype=torch.float32)
    output_of(*GGSMITH, "convert", folder, "-o", tmp_path / "out.gguf", "--type", type_name, env=variant)
    want = safetensors.torch.load_file(folder / "model.safetensors")["lm_head.weight"].to(dtype).float()
    assert np.array_equal(weights_of(tmp_path / "out.gguf")["output.weight"], want.numpy())
    assert types_of(tmp_path / "out.gguf")["output_norm.weight"] == "F32"


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["q4_k_m", "q4_0", "q8_0"])
def test_every_variant_writes_the_same_bytes(wide, wide_as, tmp_path, type_name, variant):
    output_of(*GGSMITH, "convert", wide, "-o", tmp_path / "out.gguf", "--type", type_name, env=variant)
    assert (tmp_path / "out.gguf").read_bytes() == wide_as(type_name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 7])
def test_every_thread_count_writes_the_same_bytes(smol, smol_as, tmp_path, threads):
    assert ggsmith.convert(smol, tmp_path, threads=threads).read_bytes() == smol_as("q4_k_m").read_bytes()


@pytest.mark.parametrize(("type_name", "scale_bytes"), [("MXFP4", 1), ("NVFP4", 4)])
def test_fp4_takes_the_nearest_level_under_its_scale(type_name, scale_bytes):
    """Eighths hold every tie between two levels."""
    type_, random = gguf.GGMLQuantizationType[type_name], np.random.default_rng(0)
    values = np.concatenate([random.standard_normal(4096), random.integers(-128, 128, 4096) / 8]).astype(np.float32)
    blocks = quantized(values, type_, None, "it").reshape(-1, gguf.GGML_QUANT_SIZES[type_][1])

    def errors():
        return np.abs(gguf.dequantize(blocks, type_).ravel() - values)

    own = errors()
    for code in range(16):
        blocks[:, scale_bytes:] = code << 4 | code
        assert (own <= errors()).all(), code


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
@pytest.mark.parametrize("type_", QUANTIZED, ids=lambda type_: type_.name)
def test_degenerate_blocks_come_back_finite_and_close(type_, block):
    """Within one step of four bits, or of the type's own if it has fewer. FP4 has nothing between 8 and 12. A
    codebook lacks most mixes of its levels, so there only the whole block's error has a bound. At two bits no entry
    comes nearer to a lone outlier than 0.44 of it."""
    coarser = {"Q2_K": 2, "Q3_K": 4, "MXFP4": 5, "NVFP4": 5}
    values, steps = BLOCKS[block].astype(np.float32), coarser.get(type_.name, 8)
    if (type_.name, block) == ("NVFP4", "large"):  # its scales end at 448
        with pytest.raises(ggsmith.Error, match="too large for this type"):
            quantized(values, type_, None, "it")
        return
    plain, weighted = (
        gguf.dequantize(quantized(values, type_, w, "it"), type_) for w in (None, np.zeros(256, np.float32))
    )
    if type_ in WITH_CODEBOOK:
        assert np.linalg.norm(plain - values) <= 0.75 * np.linalg.norm(values)
    assert np.abs(plain - values).max() <= max(np.abs(values).max() / (1 if type_ in WITH_CODEBOOK else steps), 1e-29)
    assert np.isfinite(weighted).all()
