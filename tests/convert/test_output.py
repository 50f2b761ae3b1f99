"""An output appears whole or not at all, and nothing else changes."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

import ggsmith
from tests.support.commands import GGSMITH, assert_refused, output_of, restore_ctrl_c, run
from tests.support.files import metadata_of, types_of


def test_existing_output_is_kept_unless_forced(tiny, tiny_as, tmp_path):
    (output := tmp_path / "out.gguf").write_text("mine")
    assert_refused(run(*GGSMITH, "convert", tiny, "-o", output), output, "--force")
    assert output.read_text() == "mine"
    output_of(*GGSMITH, "convert", tiny, "-o", output, "--force")
    assert output.read_bytes() == tiny_as("q4_k_m").read_bytes()


def test_output_that_appears_meanwhile_is_kept(tiny, tmp_path):
    output = tmp_path / "out.gguf"
    with pytest.raises(ggsmith.Error, match="exists"):
        ggsmith.convert(tiny, output, progress=lambda done, total: output.write_text("mine"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_an_input_is_never_the_output(checkpoint, name):
    before = (checkpoint / name).read_bytes()
    with pytest.raises(ggsmith.Error, match="one of the inputs"):
        ggsmith.convert(checkpoint, checkpoint / ".." / checkpoint.name / name, force=True)
    assert (checkpoint / name).read_bytes() == before


def test_lack_of_space_is_found_before_the_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ggsmith.Error, match="Free some space"):
        ggsmith.convert(tiny, tmp_path, progress=lambda done, total: pytest.fail("the work started"))
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_output(tiny, tmp_path):
    (output := tmp_path / "out.gguf").write_text("mine")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert_refused(run(*GGSMITH, "convert", tiny, "-o", output, "--force", preexec_fn=limit_file_size), output)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_output(smol, tmp_path, number):
    command = [*GGSMITH, "convert", smol, "-o", tmp_path / "out.gguf", "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore_ctrl_c) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.iterdir()):
            time.sleep(0.005)
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"] * (number == signal.SIGKILL)


def test_dry_run_gives_the_exact_size_and_writes_nothing(tiny, tiny_as, tmp_path):
    assert f"{tiny_as('q4_k_m').stat().st_size:,} bytes" in output_of(
        *GGSMITH, "convert", tiny, "--dry-run", cwd=tmp_path
    )
    assert not list(tmp_path.iterdir())


def test_flags_of_convert_hf_to_gguf(tiny, tiny_as, tmp_path):
    result = run(*GGSMITH, "convert", tiny, "--outfile", tmp_path / "new" / "x-{FTYPE}.gguf", "--outtype", "auto")
    assert (tmp_path / "new" / "x-BF16.gguf").read_bytes() == tiny_as("bf16").read_bytes()
    assert (result.stdout, result.stderr.splitlines()[0]) == ("", "converting: 100%")


def test_a_script_for_convert_hf_to_gguf_gets_16_bits_and_its_name(tiny, tmp_path):
    flags = ["--outfile", tmp_path / "x.gguf", "--model-name", "Mine", "--use-temp-file", "--no-lazy", "--verbose"]
    output_of(*GGSMITH, "convert", *flags, tiny)
    assert types_of(tmp_path / "x.gguf")["output.weight"] == "BF16"
    assert metadata_of(tmp_path / "x.gguf")["general.name"] == "Mine"
    assert "qwen3_moe" in output_of(*GGSMITH, "convert", "--print-supported-models").split()


@pytest.mark.parametrize("flags", [["--vocab-only"], ["--bigendian"], ["--target-model-dir=m"]], ids=str)
def test_its_other_flags_are_refused_by_name(tiny, tmp_path, flags):
    assert_refused(run(*GGSMITH, "convert", *flags, tiny, cwd=tmp_path), flags[0].partition("=")[0], "not supported")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_quantize_edit_and_imatrix_name_their_outputs_as_convert_does(tiny_as, texts, tmp_path):
    (source := tmp_path / "Mine-F16.gguf").symlink_to(tiny_as("f16"))
    (out := tmp_path / "out").mkdir()
    assert ggsmith.quantize(source, out / "x-{FTYPE}.gguf", "q8_0") == out / "x-Q8_0.gguf"
    assert ggsmith.quantize(source, out / "copy-{ftype}.gguf", "copy") == out / "copy-f16.gguf"
    assert ggsmith.quantize(source, out, "q4_0") == out / "Mine-q4_0.gguf"
    assert ggsmith.imatrix(source, texts[0], out, chunks=1) == out / "imatrix.gguf"
    output_of(*GGSMITH, "quantize", source, f"{tmp_path}/new/", "q5_0")
    output_of(*GGSMITH, "edit", source, "-o", tmp_path / "new", "--set", "general.name=x")
    assert names_in(tmp_path / "new") == ["Mine-F16.gguf", "Mine-q5_0.gguf"]


def test_force_replaces_all_parts_of_an_older_model_but_no_input_and_no_other_model(tiny, tiny_as, tmp_path):
    others = ["m-2-00001-of-00002.gguf", "m.gguf.txt", "mm.gguf"]
    for name in others:
        (tmp_path / name).write_text("mine")
    output, counts = tmp_path / "m.gguf", set()
    for size in ("40KB", "100KB", None, "70KB"):
        first = ggsmith.convert(tiny, output, type="q8_0", split_max_size=size, force=True)
        counts.add(count := metadata_of(first).get("split.count", 1))
        assert len(names_in(tmp_path)) == len(others) + count
    assert len(counts) == 4
    parts = names_in(tmp_path)
    ggsmith.quantize(first, output, "copy", force=True)
    assert names_in(tmp_path) == sorted([*parts, "m.gguf"])


def test_more_parts_than_a_process_may_open(tiny_as, tmp_path):
    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))

    flags = ["--split-max-tensors", 1]
    output_of(*GGSMITH, "quantize", *flags, tiny_as("f16"), tmp_path / "m.gguf", "q8_0", preexec_fn=limit_open_files)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 12
    split, whole = (
        output_of(*GGSMITH, "run", "-m", file, "-p", "a", "-n", 4, "--seed", 1, preexec_fn=limit_open_files)
        for file in (parts[0], ggsmith.quantize(tiny_as("f16"), tmp_path / "whole.gguf", "q8_0"))
    )
    assert split == whole


def test_a_full_disk_names_what_a_killed_conversion_left(tiny, tmp_path, monkeypatch):
    (left := tmp_path / ".ggsmith-01234567-0.partial").write_bytes(bytes(range(256)) * 12_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ggsmith.Error, match=f"hold 3 MB in {left}"):
        ggsmith.convert(tiny, tmp_path)


@pytest.mark.parametrize(
    ("number", "remedy"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EROFS, "a disk that can be written"),
        (errno.EMFILE, "ulimit -n"),
        (errno.EACCES, "permissions"),
    ],
)
def test_a_failed_write_has_the_remedy_for_its_cause(tiny, tmp_path, monkeypatch, number, remedy):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ggsmith.Error, match=f"{os.strerror(number)}.*{remedy}") as raised:
        ggsmith.convert(tiny, tmp_path)
    assert ("Free some space" in str(raised.value)) == (number == errno.ENOSPC)
    assert not names_in(tmp_path)


def test_a_failure_that_only_an_early_sync_hears_of_leaves_no_file(tiny, tmp_path, monkeypatch):
    failures = [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]

    def fail_once_beside_the_writer(descriptor):
        if failures and threading.current_thread() is not threading.main_thread():
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once_beside_the_writer)
    monkeypatch.setattr("ggsmith._convert.quantize.encoding.UNSYNCED_BYTES", 10_000)
    with pytest.raises(ggsmith.Error, match="Free some space"):
        ggsmith.convert(tiny, tmp_path)
    assert not names_in(tmp_path)
