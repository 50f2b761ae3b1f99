"""Which tensors are quantized in an architecture that we do not list, and what a user is told of fallbacks."""

import numpy as np
import pytest

import ggsmith
from tests.support.commands import GGSMITH, output_of
from tests.support.files import rewrite, types_of
from tests.support.judges import stock_tool

EVERY_LAYER = ["attn_gate", "ffn_down", "ffn_gate_inp", "ffn_up_chexps", "nextn.eh_proj", "attn_q_a", "ssm_norm"]
RECURRENT = ["attn_qkv", "ssm_out", "ssm_in", "ssm_conv1d", "shortconv.conv", "time_mix_w1", "time_mix_key", "laurel_l"]
OUTSIDE_THE_LAYERS = ["per_layer_token_embd", "per_layer_model_proj", "position_embd", "token_types", "altup_proj"]


@pytest.fixture(scope="module")
def hybrid(wide_as, tmp_path_factory):
    """Has other architectures' tensors. llama-quantize goes by their names, and does not run the model."""
    names = [*OUTSIDE_THE_LAYERS]
    for layer in range(3, 16):
        own = [["attn_v", "attn_output"], RECURRENT, ["attn_kv_b"], []][layer % 4]
        names += [f"blk.{layer}.{name}" for name in EVERY_LAYER[: 1 if layer == 5 else None] + own]
    values = np.random.default_rng(0).normal(size=(2, 256)).astype(np.float16)
    tensors = {f"{name}.weight": (values, None) for name in names}
    tensors |= {"blk.3.ssm_a": (values, None), "blk.3.one_row.weight": (values[:1], None)}
    return rewrite(wide_as("f16"), tmp_path_factory.mktemp("hybrid") / "m.gguf", {"llama.block_count": 16}, tensors)


@pytest.mark.parametrize("type_name", ["q8_0", "q4_k_m", "q4_k_s", "q3_k_m", "q2_k", "iq4_xs", "bf16"])
def test_every_matrix_gets_llama_quantizes_type(hybrid, tmp_path, type_name):
    output_of(stock_tool("llama-quantize"), hybrid, tmp_path / "stock.gguf", type_name)
    types = types_of(ggsmith.quantize(hybrid, tmp_path / "own.gguf", type_name))
    assert types == types_of(tmp_path / "stock.gguf")
    assert types["blk.5.ssm_out.weight"] != "F16" == types["blk.5.ssm_conv1d.weight"]


def test_fallbacks_are_counted_in_a_warning(tiny_as, wide_as, tmp_path, caplog):
    narrow, wide = tiny_as("f16"), wide_as("f16")
    caplog.clear()
    ggsmith.quantize(wide, tmp_path / "wide.gguf", "q2_k")
    assert not caplog.messages
    types = list(types_of(ggsmith.quantize(narrow, tmp_path / "narrow.gguf", "q2_k")).values())
    matrices = len(types) - types.count("F32")
    (warning,) = caplog.messages
    assert f"{matrices} of {matrices} matrices fall back" in warning and "1 from Q6_K to Q8_0" in warning


def test_a_file_of_tensor_types_alone_and_after_the_flags(wide_as, tmp_path):
    (rules := tmp_path / "types.txt").write_text("attn_q=q8_0\nffn_up=q5_0\n")
    for flags, up in (([], "Q5_0"), (["--tensor-type", "ffn_up=q4_1"], "Q4_1")):
        output = tmp_path / f"{up}.gguf"
        output_of(*GGSMITH, "quantize", *flags, "--tensor-type-file", rules, wide_as("f16"), output, "q4_0")
        assert [types_of(output)[f"blk.1.{name}.weight"] for name in ("attn_q", "attn_k", "ffn_up")] == [
            "Q8_0",
            "Q4_0",
            up,
        ]
