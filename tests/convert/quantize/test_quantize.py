"""`quantize`, importance matrices and `compare`."""

import re
import struct

import gguf
import numpy as np
import pytest
import torch

import ggsmith
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import metadata_of, rewrite, types_of, weights_of
from tests.support.judges import (
    assert_runs_as_its_decoded_values,
    source_ids,
    source_logits,
    stock_perplexity,
    stock_tool,
)


def test_it_takes_llama_quantizes_arguments_and_gives_converts_bytes(wide_as, tmp_path):
    (source := tmp_path / "in.gguf").symlink_to(wide_as("bf16"))
    for words, output in ((["Q4_K"], "ggml-model-Q4_K_M.gguf"), (["a.gguf", "15", "1"], "a.gguf")):
        output_of(*GGSMITH, "quantize", source, *words, cwd=tmp_path)
        assert (tmp_path / output).read_bytes() == wide_as("q4_k_m").read_bytes()
    flags = [
        "--pure",
        "--tensor-type",
        r"blk\.[01]\.ffn=iq4_xs",
        "--tensor-type",
        "ffn_up=q8_0",
        "--leave-output-tensor",
    ]
    flags += ["--token-embedding-type", "q5_1", "--override-kv", "general.name=str:Own"]
    output_of(stock_tool("llama-quantize"), *flags[1:], source, tmp_path / "stock.gguf", "Q3_K_S")
    output_of(*GGSMITH, "quantize", *flags, source, tmp_path / "own.gguf", "Q3_K_S")
    assert types_of(tmp_path / "own.gguf") == types_of(tmp_path / "stock.gguf")
    assert metadata_of(tmp_path / "own.gguf")["general.name"] == "Own"


@pytest.mark.parametrize("type_name", ["f16", "bf16"])
def test_narrow_floats_give_the_bytes_of_the_same_values_in_f32(wide_as, tmp_path, type_name):
    narrow = wide_as(type_name)
    widened = ggsmith.quantize(narrow, tmp_path / "f32.gguf", "f32")
    np.testing.assert_equal(weights_of(widened), weights_of(narrow))
    first, second = (ggsmith.quantize(path, tmp_path / f"of-{path.name}", "q4_0") for path in (narrow, widened))
    assert first.read_bytes() == second.read_bytes()


def test_what_quantize_refuses(wide_as, tmp_path):
    source, output = wide_as("f16"), tmp_path / "out.gguf"
    for arguments, options, cause in (
        ((wide_as("q8_0"), output, "q4_0"), {}, "quantized already.*--allow-requantize"),
        ((source, output, "tq2_0"), {}, "'tq2_0' is not a file type"),
        ((source, source), {"force": True}, "one of the inputs"),
        ((source, output), {"tensor_types": ["ffn_up=tq1_0"]}, "'tq1_0' is not a tensor type"),
        ((source, output), {"tensor_types": ["nothing=q8_0"]}, "matches no matrix"),
        ((source, output), {"tensor_types": ["(=q8_0"]}, "regular expression"),
        ((source, output, "f16"), {"calibrate": source}, "no quantized tensor to calibrate"),
        ((source, output), {"size": "much"}, "not a size"),
        ((source, output), {"size": "100kB"}, r"100,000 bytes. The smallest file is [\d,]+ bytes"),
    ):
        with pytest.raises(ggsmith.Error, match=cause):
            ggsmith.quantize(*arguments, **options)
    assert_refused(run(*GGSMITH, "quantize", source, output), "no type is given")
    assert not list(tmp_path.iterdir())
    assert "Q4_0" in types_of(ggsmith.quantize(wide_as("q8_0"), output, "q4_0", allow_requantize=True)).values()


@pytest.mark.parametrize("type_name", ["q2_k", "q3_k_m", "iq4_nl", "iq4_xs"])
def test_both_engines_run_a_type_as_its_decoded_values(wide_as, tmp_path, type_name):
    assert_runs_as_its_decoded_values(wide_as(type_name), tmp_path)


@pytest.fixture(scope="module")
def own_imatrix(wide_as, texts, tmp_path_factory):
    return ggsmith.imatrix(wide_as("f16"), texts[0], tmp_path_factory.mktemp("imatrix") / "own.gguf", chunks=2)


def stock_imatrix(file, text, output, *flags):
    output_of(
        stock_tool("llama-imatrix"), "-m", file, "-f", text, "-o", output, "--chunks", 2, "--no-ppl", "-t", 1, *flags
    )
    return output


def test_an_imatrix_travels_both_ways(wide_as, texts, own_imatrix, tmp_path):
    source = wide_as("f16")
    stocks = stock_imatrix(source, texts[0], tmp_path / "stock.gguf", "--process-output")
    own, theirs = weights_of(own_imatrix), weights_of(stocks)
    assert own.keys() == theirs.keys()
    for name, want in theirs.items():
        np.testing.assert_allclose(own[name].ravel(), want.ravel(), rtol=0.02, err_msg=name)
    output_of(stock_tool("llama-quantize"), "--imatrix", own_imatrix, source, tmp_path / "peer.gguf", "IQ4_XS")
    ours = ggsmith.quantize(source, tmp_path / "ours.gguf", "iq4_xs", imatrix=stocks)
    assert types_of(ours) == types_of(tmp_path / "peer.gguf")
    older = stock_imatrix(source, texts[0], tmp_path / "stock.dat", "--output-format", "dat")
    with_older = weights_of(ggsmith.quantize(source, tmp_path / "older.gguf", "iq4_xs", imatrix=older))
    assert np.mean(with_older["blk.1.ffn_down.weight"] == weights_of(ours)["blk.1.ffn_down.weight"]) > 0.99


def test_each_expert_has_its_own_importance(family, texts, tmp_path):
    source = ggsmith.convert(family("mixtral"), tmp_path, type="f32")
    stocks = weights_of(stock_imatrix(source, texts[0], tmp_path / "stock.gguf", "-c", 128))
    own = ggsmith.imatrix(source, texts[0], tmp_path / "own.gguf", chunks=2, context=128)
    name = "blk.0.ffn_up_exps.weight"
    for suffix in (".in_sum2", ".counts"):
        np.testing.assert_allclose(weights_of(own)[name + suffix].ravel(), stocks[name + suffix].ravel(), rtol=0.1)
    squares = np.zeros_like(weights_of(own)[f"{name}.in_sum2"])
    squares[0, ::8] = squares[1, 1::8] = 1  # the other experts were never used
    counts = 100 * weights_of(own)[f"{name}.counts"]  # enough tokens to go by
    pointed = rewrite_imatrix(own, tmp_path / "pointed.gguf", {f"{name}.in_sum2": squares, f"{name}.counts": counts})
    got = weights_of(ggsmith.quantize(source, tmp_path / "q.gguf", "q4_0", imatrix=pointed))[name]
    errors = np.square(got - weights_of(source)[name])
    for expert in (0, 1):
        assert errors[expert, :, expert::8].mean() < 0.5 * errors[expert, :, 1 - expert :: 8].mean()
    assert np.isfinite(got).all()


@pytest.mark.parametrize("type_name", ["iq4_nl", "q4_0", "q8_0"])
def test_without_an_imatrix_small_columns_are_rounded_with_more_care(wide_as, tmp_path, type_name):
    weights = weights_of(wide_as("f32"))[name := "blk.0.attn_q.weight"].copy()
    weights[:, ::16] *= 0.4
    weights[:, 1] = 0
    source = rewrite(wide_as("f32"), tmp_path / "source.gguf", tensors={name: (weights, None)})
    ours, stock = ggsmith.quantize(source, tmp_path / "ours.gguf", type_name), tmp_path / "stock.gguf"
    output_of(stock_tool("llama-quantize"), source, stock, type_name)
    own, theirs = (np.square(weights_of(file)[name] - weights) for file in (ours, stock))
    assert own[:, ::16].mean() < 0.8 * theirs[:, ::16].mean() and own.mean() < 1.25 * theirs.mean()


def rewrite_imatrix(source, target, changes):
    writer = gguf.GGUFWriter(target, "none")
    for name, values in (weights_of(source) | changes).items():
        if values is not None:
            writer.add_tensor(name, np.array(values))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return target


def test_an_imatrix_that_lacks_a_tensor_warns_and_another_models_is_refused(
    wide, wide_as, own_imatrix, checkpoint, tmp_path
):
    name, output = "blk.1.attn_v.weight", tmp_path / "out.gguf"
    lacking = rewrite_imatrix(own_imatrix, tmp_path / "lacking.gguf", {f"{name}.in_sum2": None})
    result = run(*GGSMITH, "convert", wide, "-o", tmp_path / "warned.gguf", "--imatrix", lacking)
    assert result.returncode == 0 and re.search(f"warning: .*nothing for {name},", result.stderr)
    nan = rewrite_imatrix(own_imatrix, tmp_path / "nan.gguf", {f"{name}.in_sum2": np.full(256, np.nan, np.float32)})
    (short := tmp_path / "short.dat").write_bytes(struct.pack("<II", 9, 2**31))
    norm = weights_of(wide_as("f16"))["output_norm.weight"] * 2
    twin = rewrite(wide_as("f16"), tmp_path / "twin.gguf", tensors={"output_norm.weight": (norm, None)})
    for file, imatrix, cause in (
        (twin, own_imatrix, "another model, whose norms differ"),
        (ggsmith.convert(checkpoint, tmp_path, type="f16"), lacking, "another model's: it has 256 values for"),
        (wide_as("f16"), nan, "not finite"),
        (wide_as("f16"), short, "cut short"),
        (wide_as("f16"), twin, "not an importance matrix"),
    ):
        with pytest.raises(ggsmith.Error, match=cause):
            ggsmith.quantize(file, output, imatrix=imatrix)
    assert not output.exists()


def test_compare_gives_torchs_figures_and_llama_perplexitys(wide, wide_as, texts, tmp_path):
    files = [wide_as("q2_k"), wide_as("q8_0")]
    report = ggsmith.compare(wide, files, texts[1], chunks=1, context=128)
    ids = source_ids(wide, texts[1].read_text())[:128]
    want = torch.tensor(source_logits(wide, ids))[64:-1].log_softmax(-1)
    got = torch.tensor(ggsmith.Model(files[0]).eval(ids))[64:-1].log_softmax(-1)
    assert report["files"][0].pop("file") == str(files[0])
    assert report["files"][0] == pytest.approx(
        {
            "bytes": files[0].stat().st_size,
            "kl_divergence": torch.nn.functional.kl_div(got, want, log_target=True, reduction="batchmean").item(),
            "perplexity": torch.nn.functional.nll_loss(got, torch.tensor(ids[65:])).exp().item(),
            "top_token_agreement": (got.argmax(-1) == want.argmax(-1)).double().mean().item(),
        },
        rel=1e-4,
    )
    flags = ["-f", texts[1], "--chunks", 1, "-c", 128]
    assert report["perplexity"] == pytest.approx(stock_perplexity(wide_as("f16"), *flags), rel=0.01)
    printed = output_of(*GGSMITH, "compare", wide_as("f32"), *files, *flags, "--plot", tmp_path / "plot.svg")
    assert (
        f"{report['files'][0]['kl_divergence']:.3g} |a\n" in printed and ">q2_k<" in (tmp_path / "plot.svg").read_text()
    )


def test_compare_refuses_files_of_two_models(wide_as, smol_as):
    assert_refused(run(*GGSMITH, "compare", wide_as("f16"), smol_as("q8_0")), "other tokens")
