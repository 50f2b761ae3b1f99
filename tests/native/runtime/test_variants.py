"""The loader, on this CPU and on older ones under qemu."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import GGSMITH, assert_refused, find_tool, output_of, run
from tools.build.variants import FEATURES, HASWELL, VARIANTS


def bench(tree, file, cpu=None, **options):
    emulator = [find_tool("qemu-x86_64"), "-cpu", cpu] if cpu else []
    return run(*emulator, tree / "bin/ggsmith-bench", "-m", file, "-p", 9, "-n", 2, "-r", 1, "-o", "json", **options)


def test_info_agrees_with_the_kernel():
    flags = {flag.replace("_", ".").replace("pni", "sse3") for flag in Path("/proc/cpuinfo").read_text().split()}
    info = json.loads(output_of(*GGSMITH, "info", "--json", env={"GGSMITH_VARIANT": ""}))
    assert info["features"] == [feature.name for feature in FEATURES if feature.name in flags]
    assert info["variants"] == [{"name": v.name, "supported": flags >= set(v.features)} for v in VARIANTS]
    assert info["variant"] == ("haswell" if flags >= set(HASWELL.features) else "x64")


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        *((v.emulated_as, v.name) for v in VARIANTS),
        ("SandyBridge", "x64"),
        ("Haswell,-xsave", "x64"),
        ("Haswell,-fma", "x64"),
    ],
)
def test_each_cpu_gets_the_best_variant_that_it_runs(build, wide_as, cpu, expected):
    result = bench(build, wide_as("q4_k_m"), cpu, env={"GGSMITH_VARIANT": ""})
    assert result.returncode == 0, result.stderr
    assert [test["variant"] for test in json.loads(result.stdout)] == [expected] * 2


def test_forcing_a_variant_that_the_cpu_lacks_is_a_message(build, tiny_as):
    result = bench(build, tiny_as("f16"), "Nehalem", env={"GGSMITH_VARIANT": "haswell"})
    assert result.returncode == 1
    assert "error: GGSMITH_VARIANT=haswell needs avx" in result.stderr


def test_forcing_an_unknown_variant_lists_the_known():
    assert_refused(run(*GGSMITH, "info", env={"GGSMITH_VARIANT": "pentium"}), "pentium", "x64, haswell")


def test_a_moved_tree_uses_the_variants_that_it_has(build, tiny_as, tmp_path):
    for folder in ("bin", "lib"):
        shutil.copytree(build / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*haswell*"))
    assert json.loads(bench(tmp_path, tiny_as("f16")).stdout)[0]["variant"] == "x64"
    (tmp_path / "lib/libggsmith-x64.so").unlink()
    assert_refused(bench(tmp_path, tiny_as("f16")), tmp_path / "lib", "no variant")
