"""What each flag of `quantize`, `imatrix` and `compare` does, and those that `convert` shares with the first."""

import json

import distributed
import numpy as np
import pytest
import torch

import ggsmith
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE
from tests.support.commands import output_of
from tests.support.files import metadata_of, types_of, weights_of
from tests.support.in_process import in_process
from tests.support.judges import source_ids, stock_tool


@pytest.fixture(params=["convert", "quantize"])
def write(request, tiny, tiny_as, tmp_path):
    """Makes a Q4_0 file with either command."""

    def written(name, *flags):
        if request.param == "convert":
            in_process("convert", tiny, "-o", tmp_path / name, "--type", "q4_0", *flags)
        else:
            in_process("quantize", *flags, tiny_as("bf16"), tmp_path / name, "q4_0")
        return tmp_path / name

    return written


@pytest.fixture(scope="module")
def imatrix(tiny_as, texts, tmp_path_factory):
    file = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
    in_process("imatrix", "-m", tiny_as("f16"), "-f", texts[0], "-o", file, "-c", 128, "--chunks", 9, "-t", 1)
    return file


def changed(first, second):
    old, new = weights_of(first), weights_of(second)
    return {name for name in old if not np.array_equal(old[name], new[name])}


def test_imatrix_measures_the_chunks_that_it_is_asked_for(imatrix):
    keys = metadata_of(imatrix)
    assert (keys["imatrix.chunk_count"], keys["imatrix.chunk_size"], keys["imatrix.datasets"]) == (9, 128, ["0.txt"])
    assert weights_of(imatrix)["blk.0.ffn_up.weight.counts"].item() == 9 * 128


def test_imatrix_replaces_its_default_output_only_by_force(tiny_as, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "imatrix.gguf").write_text("old")
    with pytest.raises(ggsmith.Error, match="--force"):
        in_process("imatrix", "-m", tiny_as("f16"), "-f", texts[0])
    in_process("imatrix", "-m", tiny_as("f16"), "-f", texts[0], "--force")
    assert metadata_of(file)["imatrix.chunk_size"] == 512


def test_an_imatrix_changes_the_rounding_of_the_matrices_that_it_covers(write, imatrix):
    moved = changed(write("plain.gguf"), write("weighted.gguf", "--imatrix", imatrix))
    assert "blk.0.ffn_up.weight" in moved and "token_embd.weight" not in moved


def test_an_imatrix_may_be_kept_to_some_matrices(tiny_as, imatrix, tmp_path):
    def quantized(name, *flags):
        in_process("quantize", *flags, tiny_as("bf16"), tmp_path / name, "q4_0")
        return tmp_path / name

    plain = quantized("plain.gguf")
    every = changed(plain, quantized("every.gguf", "--imatrix", imatrix))
    only = changed(plain, quantized("only.gguf", "--imatrix", imatrix, "--include-weights", "ffn_up"))
    rest = changed(plain, quantized("rest.gguf", "--imatrix", imatrix, "--exclude-weights", "ffn_up"))
    assert only == {"blk.0.ffn_up.weight", "blk.1.ffn_up.weight"} and rest == every - only


def test_the_first_tensor_type_that_matches_decides(write):
    types = types_of(write("m.gguf", "--tensor-type", r"0\.ffn_up=q8_0", "--tensor-type", "ffn=q5_1"))
    assert [types[f"blk.{name}.weight"] for name in ("0.ffn_up", "1.ffn_up", "0.attn_q")] == ["Q8_0", "Q5_1", "Q4_0"]


def test_calibration_reads_as_many_chunks_as_it_may(write, texts):
    two, three = (write(f"{count}.gguf", "--calibrate", texts[0], "--chunks", count) for count in (2, 3))
    assert "quantize.ggsmith.calibrated" in metadata_of(two) and "blk.1.ffn_up.weight" in changed(two, three)


def test_a_size_is_filled_but_not_passed(write, texts):
    assert 95_000 < write("m.gguf", "--size", "100kB", "--calibrate", texts[0]).stat().st_size <= 100_000


def test_a_split_follows_its_limit(write, tmp_path):
    names = list(types_of(write("whole.gguf")))
    write("sized/m.gguf", "--split-max-size", "40kB")
    parts = sorted(tmp_path.glob("sized/*"))
    assert len(parts) > 1 and all(part.stat().st_size <= 40_000 for part in parts)
    assert [name for part in parts for name in types_of(part)] == names
    write("counted/m.gguf", "--split-max-tensors", 8, "--no-tensor-first-split")
    assert [len(types_of(part)) for part in sorted(tmp_path.glob("counted/*"))] == [0, 8, 8, 5]


def test_a_dry_run_writes_nothing_and_only_force_replaces_a_file(write, tmp_path):
    assert not write("m.gguf", "--dry-run").exists()
    (tmp_path / "m.gguf").write_text("old")
    with pytest.raises(ggsmith.Error, match="--force"):
        write("m.gguf")
    assert "Q4_0" in types_of(write("m.gguf", "--force")).values()


def test_threads_change_no_byte_and_have_a_range(write):
    assert write("one.gguf", "-t", 1).read_bytes() == write("three.gguf", "-t", 3).read_bytes()
    with pytest.raises(ggsmith.Error, match="threads is -2"):
        write("none.gguf", "-t", -2)


def test_the_commands_that_run_a_model_take_its_threads(tiny, tiny_as, texts, tmp_path, monkeypatch):
    counts, torch_counts, set_threads, open_model = [], [], torch.set_num_threads, LoadedModel.__init__

    def noting_threads(model, *arguments, **options):
        counts.append(options.get("threads"))
        open_model(model, *arguments, **options)

    monkeypatch.setattr(LoadedModel, "__init__", noting_threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: (torch_counts.append(count), set_threads(1)))
    in_process("imatrix", "-m", tiny_as("f16"), "-f", texts[0], "-o", tmp_path / "imatrix.gguf", "-t", 3)
    in_process("compare", tiny, tiny_as("f16"), "-t", 4)
    in_process("verify", tiny, tiny_as("f16"), "-t", 5)
    assert {4, 5} <= set(counts) and {3, 4, 5} <= set(torch_counts)


@pytest.mark.slow
def test_a_scheduler_does_the_work(write, tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path), "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
        remote = write("remote.gguf", "--scheduler", cluster.scheduler_address)
        assert cluster.workers[0].state.executed_count > 0
    assert remote.read_bytes() == write("local.gguf").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [["--output-tensor-type", "q5_1"], ["--token-embedding-type", "q8_0"], ["--leave-output-tensor"], ["--pure"]],
    ids=str,
)
def test_types_are_those_of_llama_quantize_with_the_same_flag(tiny_as, tmp_path, flags):
    in_process("quantize", *flags, tiny_as("f16"), tmp_path / "ours.gguf", "q4_0")
    output_of(stock_tool("llama-quantize"), *flags, tiny_as("f16"), tmp_path / "stock.gguf", "q4_0")
    assert types_of(tmp_path / "ours.gguf") == types_of(tmp_path / "stock.gguf") != types_of(tiny_as("q4_0"))


def test_a_quantized_file_is_taken_only_on_request(tiny_as, tmp_path):
    with pytest.raises(ggsmith.Error, match="--allow-requantize"):
        in_process("quantize", tiny_as("q8_0"), tmp_path / "m.gguf", "q4_0")
    in_process("quantize", "--allow-requantize", tiny_as("q8_0"), tmp_path / "m.gguf", "q4_0")
    assert types_of(tmp_path / "m.gguf") == types_of(tiny_as("q4_0"))


def test_keep_split_keeps_the_count_of_parts(tiny, tmp_path):
    in_process("convert", tiny, "-o", tmp_path / "in/m.gguf", "--type", "f16", "--split-max-tensors", 7)
    first = tmp_path / "in/m-00001-of-00003.gguf"
    in_process("quantize", "--keep-split", first, tmp_path / "kept/m.gguf", "q8_0")
    in_process("quantize", first, tmp_path / "joined/m.gguf", "q8_0")
    assert [len(list(tmp_path.glob(f"{name}/*"))) for name in ("in", "kept", "joined")] == [3, 3, 1]


def test_pruning_is_refused(tiny_as, tmp_path):
    with pytest.raises(ggsmith.Error, match="--prune-layers is not supported"):
        in_process("quantize", "--prune-layers", "0", tiny_as("f16"), tmp_path / "m.gguf", "q8_0")


def test_compare_scores_the_second_halves_of_its_chunks(tiny, tiny_as, tmp_path):
    (text := tmp_path / "text").write_text(PROSE * 9)
    assert len(source_ids(tiny, PROSE * 9)) > 4 * 64
    flags = ["-f", text, "-c", 64, "--chunks", 3, "--json"]
    assert json.loads(in_process("compare", tiny_as("f16"), tiny_as("q4_0"), *flags))["tokens"] == 3 * (32 - 1)


def test_compare_replaces_a_plot_only_by_force(tiny_as, tmp_path):
    (plot := tmp_path / "plot.svg").write_text("old")
    with pytest.raises(ggsmith.Error, match="--force"):
        in_process("compare", tiny_as("f16"), tiny_as("q4_0"), "--plot", plot)
    in_process("compare", tiny_as("f16"), tiny_as("q4_0"), "--plot", plot, "--force")
    assert "<svg" in plot.read_text()
