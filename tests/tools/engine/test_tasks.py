"""The build's smaller options and targets."""

import pytest

import ggsmith
from tests.support.commands import built, copy_checkout, scons
from tests.support.files import types_of
from tests.support.gpus import gpu_options
from tests.support.hub_caches import cache_repository, go_offline


def test_verbose_prints_the_command_that_builds_the_probe(tmp_path):
    printed = built("ceilings", "verbose=1", "cache_dir=", f"build_dir={tmp_path}")
    assert f" -o {tmp_path}/bench/ceilings " in printed and " -Wall " in printed
    assert (tmp_path / "bench/ceilings").is_file()


def test_the_test_target_runs_the_tests_and_fails_with_them(tmp_path):
    (copy_checkout(tmp_path) / "tests/run").write_text("#!/bin/sh\necho ran; exit $STATUS\n")
    results = [scons("test", cwd=tmp_path, env={"STATUS": status}) for status in (0, 1)]
    assert [("ran\n" in result.stdout, result.returncode == 0) for result in results] == [(True, True), (True, False)]


@pytest.mark.slow
def test_gguf_takes_a_revision(tiny, wide, tiny_as, tmp_path, monkeypatch):
    cache_repository(tmp_path / "hub", "owner/model", main=wide, v1=tiny)
    go_offline(monkeypatch, tmp_path / "hub")
    built("gguf", "model=owner/model", "revision=v1", "types=q8_0", f"build_dir={tmp_path}/out")
    want = ggsmith.convert("owner/model", tmp_path, type="q8_0", revision="v1")  # the hub id gives it more keys
    assert (tmp_path / "out/gguf/model-q8_0.gguf").read_bytes() == want.read_bytes()
    assert types_of(want) == types_of(tiny_as("q8_0"))


@pytest.mark.slow
def test_sycl_targets_reach_the_compiler_and_the_linker(tmp_path):
    planned = scons("-n", f"build_dir={tmp_path}", *gpu_options(), "sycl_target=spir64, spir64_x86_64").stdout
    lines = [line for line in planned.splitlines() if "-fsycl " in line]
    assert len(lines) == 2 and all("-fsycl-targets=spir64,spir64_x86_64" in line.split() for line in lines)
