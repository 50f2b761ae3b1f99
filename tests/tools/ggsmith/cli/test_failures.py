"""What the commands say when the machine fails them, or a package is missing."""

import importlib.metadata
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import ggsmith
from tests.support.commands import CHECKOUT, GGSMITH, assert_refused, run

PRINTERS = [(*GGSMITH, "info"), (sys.executable, CHECKOUT / "prepare.py", "--help")]


def run_without(descriptor, *command):
    return run(*command, preexec_fn=lambda: os.close(descriptor))


@pytest.mark.parametrize("command", PRINTERS, ids=["ggsmith", "prepare.py"])
def test_standard_output_that_is_closed_or_full(command):
    assert_refused(run_without(1, *command), "standard output is closed")
    full = run(*command, preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    assert_refused(full, "standard output", "No space left")


def test_a_reader_that_has_left_ends_a_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*GGSMITH, "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("descriptor", [0, 1, 2])
def test_converting_needs_no_stream(tiny, tiny_as, tmp_path, descriptor):
    assert run_without(descriptor, *GGSMITH, "convert", tiny, "-o", tmp_path / "m.gguf").returncode == 0
    assert (tmp_path / "m.gguf").read_bytes() == tiny_as("q4_k_m").read_bytes()


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def test_lack_of_memory(tiny_as, tmp_path):
    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(4 << 30)
    assert_refused(run(*GGSMITH, "inspect", large, preexec_fn=limit_memory), large, "memory limit")
    result = run(sys.executable, CHECKOUT / "prepare.py", "--manifest", "/dev/zero", preexec_fn=limit_memory)
    assert_refused(result, "not enough memory")
    with Path("/dev/zero").open() as endless:
        result = run(*GGSMITH, "run", "-m", tiny_as("f16"), stdin=endless, preexec_fn=limit_memory)
    assert_refused(result, "not enough memory")


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("starlette", ["serve", "-m", "FILE"]),
        ("torch", ["imatrix", "-m", "FILE", "-f", "FILE"]),
        ("matplotlib", ["compare", "FILE", "FILE", "--plot", "plot.svg"]),
        ("distributed", ["quantize", "--scheduler", "127.0.0.1:1", "FILE", "m.gguf", "q8_0"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_package_is_installed_by_the_extra_that_the_message_names(tiny_as, tmp_path, package, words):
    program = f"import sys; sys.modules[{package!r}] = None; from ggsmith._cli.main import main; main()"
    words = [tiny_as("f16") if word == "FILE" else word for word in words]
    assert_refused(result := run(sys.executable, "-c", program, *words, cwd=tmp_path), "not installed")
    extra = re.search(r"`pip install 'ggsmith\[(\w+)]'`", result.stderr)[1]
    assert any(each.startswith(package) and f'"{extra}"' in each for each in importlib.metadata.requires("ggsmith"))


def test_one_string_or_path_counts_as_a_list_of_one(wide, wide_as, tmp_path):
    source, file = wide_as("f16"), wide_as("q8_0")
    assert ggsmith.compare(source, file) == ggsmith.compare(source, str(file)) == ggsmith.compare(source, [file])
    for write, given in ((ggsmith.convert, wide), (ggsmith.quantize, source)):
        written = write(given, tmp_path / "m.gguf", tensor_types="ffn_up=q5_1", force=True)
        assert "Q5_1" in {tensor["type"] for tensor in ggsmith.inspect(written)["tensors"]}
    program = CHECKOUT / "build/bin/ggsmith-run"
    for rule in ("libraries", "exports"):
        assert ggsmith.audit(program, "native", **{rule: "no*"}) == ggsmith.audit(program, "native", **{rule: ["no*"]})
