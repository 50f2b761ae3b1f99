"""The benchmark's bookkeeping. No test judges a speed."""

import sys

import pytest

import ggsmith
from tests.support.commands import CHECKOUT, output_of
from tests.support.judges import stock_tool
from tests.support.variants import ON_HARDWARE
from tools.bench import images
from tools.bench.benchmark import Work, weight_error, work_per_token


def test_work_counts_what_a_token_really_needs(tiny_as):
    qkv, rest, output = 64 * (64 + 32 + 32), 64 * 64 + 3 * 64 * 96, 64 * 448
    assert work_per_token(ggsmith.inspect(tiny_as("f16"))) == Work(2 * qkv + rest, 2 * (2 * (qkv + rest) + output))


def test_weight_error_is_what_rounding_to_eight_bits_predicts(wide_as):
    """A step is 1/127 of the largest of 32 normal values, whose RMS is 2.39, and rounding errs by step / sqrt(12)."""
    assert weight_error(wide_as("f16"), wide_as("q8_0")) == pytest.approx(2.39 / 127 / 12**0.5, rel=0.03)


def test_one_round_reports_ratios_of_its_own_figures(wide):
    peers = ["--llama-quantize", stock_tool("llama-quantize"), "--peer-bench", stock_tool("llama-bench")]
    report = output_of(
        sys.executable, "-m", "tools.bench.benchmark", *peers, "--model", wide, "--rounds", 1, cwd=CHECKOUT
    )
    figures = {cells[1].strip(): float(cells[2]) for cells in (row.split("|") for row in report.splitlines()[4:-2])}
    ratio = figures["Checkpoint to Q4_K_M, s"] / figures["llama-quantize from F16, s"]
    assert figures["Conversion time / llama-quantize's"] == pytest.approx(ratio, rel=0.02)
    assert len(figures) == 12 and min(figures.values()) > 0


def test_each_variant_that_runs_here_is_compared_with_the_baseline(tiny_as):
    table = output_of(sys.executable, "-m", "tools.bench.variants", tiny_as("q8_0"), "--rounds", 1, cwd=CHECKOUT)
    labels = [row.split("|")[1].strip() for row in table.splitlines()[2:]]
    assert labels[1 : len(ON_HARDWARE)] == [f"Prompt, {variant.name} / x64" for variant in ON_HARDWARE[1:]]
    assert len(labels) == 2 * len(ON_HARDWARE)


def test_the_large_checkpoint_has_ten_times_the_weights():
    flags = ["--width", 64, "--layers", 2, "--rounds", 1]
    report = output_of(sys.executable, "-m", "tools.bench.scaling", *flags, cwd=CHECKOUT)
    small, _, large = report.replace(",", "").split()[:3]
    assert int(large) / int(small) == pytest.approx(10, rel=0.01)
    assert "| Large, peak RSS, MB |" in report


def test_image_encoding_is_timed_on_the_same_tokens(seeing, capsys):
    images.main(["--model", str(seeing("smolvlm").folder), "--rounds", "1", "--threads", "1"])
    rows = (row.split("|") for row in capsys.readouterr().out.splitlines()[2:])
    figures = {cells[1].strip(): float(cells[2]) for cells in rows}
    ratio = min(figures[f"transformers {dtype}, s"] for dtype in ("float32", "bfloat16")) / figures["ggsmith f16, s"]
    assert figures["Speed of ggsmith f16 / transformers' best"] == pytest.approx(ratio, rel=0.02)
    assert figures["Error of ggsmith f16, %"] < 0.1 < figures["Error of ggsmith q8_0, %"]
