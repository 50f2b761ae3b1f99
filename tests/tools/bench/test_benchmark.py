"""The benchmark's bookkeeping. No test judges a speed."""

import shlex
import sys

import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.commands import CHECKOUT, GGSMITH, output_of
from tests.support.judges import stock_quantized, stock_tool
from tests.support.variants import ON_HARDWARE
from tools.bench import divergence, images, quality
from tools.bench.conversion import weight_error
from tools.bench.engine import Work, work_per_token


def test_work_counts_what_a_token_really_needs(tiny_as):
    qkv, rest, output = 64 * (64 + 32 + 32), 64 * 64 + 3 * 64 * 96, 64 * 448
    assert work_per_token(ggsmith.inspect(tiny_as("f16"))) == Work(2 * qkv + rest, 2 * (2 * (qkv + rest) + output))


def test_weight_error_is_what_rounding_to_eight_bits_predicts(wide_as, tmp_path):
    """A step is 1/127 of the largest of 32 normal values, whose RMS is 2.39, and rounding errs by step / sqrt(12)."""
    rounded = stock_quantized(wide_as("f16"), "q8_0", tmp_path)
    assert weight_error(wide_as("f16"), rounded) == pytest.approx(2.39 / 127 / 12**0.5, rel=0.03)


def figures_of(module, *flags):
    report = output_of(sys.executable, "-m", f"tools.bench.{module}", *flags, "--rounds", 1, cwd=CHECKOUT)
    rows = [row.split("|") for row in report.splitlines() if row.startswith("| ")]
    return {cells[1].strip(): float(cells[2]) for cells in rows[1:]}


@pytest.mark.slow
def test_conversion_is_compared_with_both_of_the_peers_steps(wide):
    converter = shlex.join([*GGSMITH, "convert"])
    figures = figures_of(
        "conversion", "--llama-quantize", stock_tool("llama-quantize"), "--peer-converter", converter, "--model", wide
    )
    peer = figures["Peer's converter, s"] + figures["llama-quantize from F16, s"]
    assert figures["Speed / peer's"] == pytest.approx(peer / figures["Checkpoint to Q4_K_M, s"], rel=0.02)


def test_the_server_is_timed_with_one_client_and_with_four(tiny_as):
    figures = figures_of("serving", tiny_as("f16"), "--generate", 4, "--threads", 1)
    assert list(figures) == ["bench, tokens/s", "One client / bench", "4 clients' total / one's"]
    assert min(figures.values()) > 0


@pytest.mark.slow
def test_every_load_adds_to_the_idle_servers_memory(vision_model):
    idle, *loaded, short, long = figures_of(
        "load", vision_model("smolvlm").text, "--shrink", 8, "--threads", 1
    ).values()
    assert len(loaded) == 3 and 0 < idle < min(loaded) and long == pytest.approx(short, rel=0.1)


@pytest.mark.slow
def test_the_engines_shares_follow_from_its_rates_and_the_ceilings(build, tiny_as):
    flags = [tiny_as("f16"), "--peer-bench", stock_tool("llama-bench"), "--prompt", 16, "--generate", 2, "--threads", 1]
    figures = figures_of("engine", *flags, "--peer-run", build / "bin/ggsmith-run")
    read = figures["f16: generation, tokens/s"] * work_per_token(ggsmith.inspect(tiny_as("f16"))).generation_bytes
    share = read / figures["Memory ceiling, GB/s"] / 1e7
    assert figures["f16: generation, % of the ceiling"] == pytest.approx(share, rel=0.02)
    assert len(figures) == 12 and min(figures.values()) > 0
    assert "f16: prompt after 32 / peer's" in figures_of("engine", *flags, "--depth", 32)


def test_both_engines_diverge_alike_from_the_source(wide, wide_as, tmp_path, capsys):
    (text := tmp_path / "text").write_text(PROSE * 4)
    peer = f"{stock_tool('llama-perplexity')} -ub 16 -t 1"
    divergence.main(
        [str(wide), str(text), str(wide_as("q4_0")), "--peer-perplexity", peer, "--length", "64", "--chunks", "2"]
    )
    ours, _, ratio = map(float, capsys.readouterr().out.splitlines()[-1].split("|")[2:5])
    assert 1e-3 < ours < 0.1 and ratio == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_llama_perplexity_confirms_the_gain_of_calibration(wide, texts, tmp_path, capsys):
    flags = ["--peer", stock_tool("llama-quantize").parent, "--types=q4_0", "--calibrated-types=q4_0", "--chunks=2"]
    quality.main(list(map(str, [wide, *texts, tmp_path, *flags, "--imatrix-types=iq3_s", "--second-judge"])))
    lines = capsys.readouterr().out.splitlines()
    weighted, speeds = (row.split("|")[2:-1] for row in lines if row.startswith("| iq3_s"))
    assert float(weighted[-1]) < 1.05 and float(speeds[0]) > 0
    rows = (row.split("|")[3:-1] for row in lines if row.startswith("| q4_0"))
    (_, plain), own, peers = (list(map(float, row)) for row in rows)
    assert plain < 1 and max(own[2:]) < 0.75 and peers == pytest.approx(own, rel=0.1)


def test_each_variant_that_runs_here_is_compared_with_the_baseline(tiny_as):
    table = output_of(sys.executable, "-m", "tools.bench.variants", tiny_as("q8_0"), "--rounds", 1, cwd=CHECKOUT)
    labels = [row.split("|")[1].strip() for row in table.splitlines()[2:]]
    assert labels[1 : len(ON_HARDWARE)] == [f"Prompt, {variant.name} / x64" for variant in ON_HARDWARE[1:]]
    assert len(labels) == 2 * len(ON_HARDWARE)


@pytest.mark.slow
def test_the_large_checkpoint_has_ten_times_the_weights():
    flags = ["--width", 64, "--layers", 2, "--rounds", 1]
    report = output_of(sys.executable, "-m", "tools.bench.scaling", *flags, cwd=CHECKOUT)
    small, _, large = report.replace(",", "").split()[:3]
    assert int(large) / int(small) == pytest.approx(10, rel=0.01)
    assert "| Large, peak RSS, MB |" in report


def test_image_encoding_is_timed_on_the_same_tokens(vision_model, capsys):
    images.main(["--model", str(vision_model("smolvlm").folder), "--rounds", "1", "--threads", "1"])
    rows = (row.split("|") for row in capsys.readouterr().out.splitlines()[2:])
    figures = {cells[1].strip(): float(cells[2]) for cells in rows}
    ratio = min(figures[f"transformers {dtype}, s"] for dtype in ("float32", "bfloat16")) / figures["ggsmith f16, s"]
    assert figures["Speed of ggsmith f16 / transformers' best"] == pytest.approx(ratio, rel=0.02)
    assert figures["Error of ggsmith f16, %"] < 0.1 < figures["Error of ggsmith q8_0, %"]
