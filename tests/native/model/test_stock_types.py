"""llama-quantize's files of the codebook and the ternary types, and of NVFP4."""

import pytest

import ggsmith
from tests.support.commands import output_of
from tests.support.files import types_of
from tests.support.judges import assert_runs_as_its_decoded_values, stock_tool

TYPES = {
    "0.attn_q": "IQ1_S",
    "0.attn_k": "IQ1_M",
    "0.attn_v": "IQ2_XXS",
    "0.attn_output": "IQ2_XS",
    "0.ffn_gate": "IQ2_S",
    "1.ffn_up": "IQ3_XXS",
    "1.ffn_down": "IQ3_S",
    "1.attn_q": "TQ1_0",
    "2.ffn_down": "TQ2_0",
    "2.ffn_up": "NVFP4",
}


@pytest.mark.slow
def test_they_run_and_verify(wide, wide_as, texts, tmp_path):
    imatrix, file = ggsmith.imatrix(wide_as("f16"), texts[0], tmp_path / "imatrix.gguf", chunks=2), tmp_path / "m.gguf"
    flags = [word for name, type_ in TYPES.items() for word in ("--tensor-type", f"blk.{name}.weight={type_}")]
    output_of(stock_tool("llama-quantize"), "--imatrix", imatrix, *flags, wide_as("f16"), file, "Q8_0")
    assert {name: types_of(file)[f"blk.{name}.weight"] for name in TYPES} == TYPES
    assert_runs_as_its_decoded_values(file, tmp_path)
    assert ggsmith.verify(wide, file)["faults"] == []
