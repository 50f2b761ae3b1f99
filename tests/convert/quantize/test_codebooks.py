"""Writing the codebook types and NVFP4."""

import numpy as np
import pytest

import ggsmith
from ggsmith._convert.quantize.mixes import WITH_CODEBOOK
from tests.support.commands import output_of
from tests.support.files import metadata_of, types_of, weights_of
from tests.support.judges import assert_runs_as_its_decoded_values, stock_tool

ONE_OF_EACH = dict(
    zip(
        ("0.attn_q", "0.attn_k", "0.attn_v", "0.attn_output", "1.attn_q", "1.attn_k", "1.attn_v", "1.attn_output"),
        (*(type_.name for type_ in WITH_CODEBOOK), "NVFP4"),
        strict=True,
    )
)
RULES = [f"blk.{name}.weight={type_}" for name, type_ in ONE_OF_EACH.items()]


@pytest.fixture(scope="module")
def imatrix(wide_as, texts, tmp_path_factory):
    return ggsmith.imatrix(wide_as("f16"), texts[0], tmp_path_factory.mktemp("imatrix") / "imatrix.gguf", chunks=2)


@pytest.fixture(scope="module")
def mixed(wide_as, imatrix):
    return ggsmith.quantize(wide_as("f16"), imatrix.with_name("m.gguf"), "q8_0", imatrix=imatrix, tensor_types=RULES)


def test_both_engines_run_them_and_they_verify(wide, mixed, tmp_path):
    assert {name: types_of(mixed)[f"blk.{name}.weight"] for name in ONE_OF_EACH} == ONE_OF_EACH
    assert_runs_as_its_decoded_values(mixed, tmp_path)
    assert ggsmith.verify(wide, mixed)["faults"] == []


@pytest.mark.slow
def test_each_has_less_weighted_error_than_llama_quantize_gives(wide_as, imatrix, mixed, tmp_path):
    flags, stock = [word for rule in RULES for word in ("--tensor-type", rule)], tmp_path / "stock.gguf"
    output_of(stock_tool("llama-quantize"), "--imatrix", imatrix, *flags, wide_as("f16"), stock, "Q8_0")
    source, own, theirs, squares = map(weights_of, (wide_as("f16"), mixed, stock, imatrix))
    for name in (f"blk.{name}.weight" for name in ONE_OF_EACH):
        errors = [(np.square(each[name] - source[name]) * squares[f"{name}.in_sum2"]).sum() for each in (own, theirs)]
        assert errors[0] < errors[1], name


@pytest.mark.parametrize("type_name", ["iq1_s", "iq2_m", "q2_k_s", "iq3_xxs", "iq3_xs"])
def test_a_type_that_needs_importances_is_refused_without_them(wide_as, tmp_path, type_name):
    with pytest.raises(ggsmith.Error, match=r"needs an importance matrix, and there is none\. Pass --calibrate"):
        ggsmith.quantize(wide_as("f16"), tmp_path / "m.gguf", type_name)
    assert not list(tmp_path.iterdir())


def test_an_imatrix_must_cover_each_such_matrix(wide_as, imatrix, tmp_path):
    with pytest.raises(ggsmith.Error, match=r"ffn_up\.weight would be IQ2_S.*imatrix\.gguf gives it none"):
        ggsmith.quantize(wide_as("f16"), tmp_path / "m.gguf", "iq2_m", imatrix=imatrix, exclude_weights="ffn_up")


@pytest.mark.parametrize(("type_name", "number"), [("iq3_s", 26), ("iq3_m", 27), ("nvfp4", 39)])
def test_the_others_need_none(wide_as, type_name, number):
    assert metadata_of(wide_as(type_name))["general.file_type"] == number
