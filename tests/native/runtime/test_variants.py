"""The loader, on this CPU and on others under qemu."""

import json
import shutil
from pathlib import Path

import pytest

import ggsmith
from ggsmith._toolchain import cpus
from tests.support.commands import GGSMITH, assert_refused, emulator, output_of, run
from tests.support.variants import ON_HARDWARE, X86


def bench(tree, file, *prefix, forced=""):
    flags = ["-m", file, "-p", 9, "-n", 2, "-r", 1, "-o", "json"]
    return run(*prefix, tree / "bin/ggsmith-bench", *flags, env={"GGSMITH_VARIANT": forced})


def chosen(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)[0]["variant"]


@pytest.mark.parametrize("forced", ["", "native"])
def test_info_agrees_with_the_kernel(forced):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    info = json.loads(output_of(*GGSMITH, "info", "--json", env={"GGSMITH_VARIANT": forced}))
    assert info["features"] == [feature.name for feature in cpus.FEATURES[cpus.X86] if feature.kernel_name in flags]
    assert info["variants"] == [{"name": variant.name, "supported": variant in ON_HARDWARE} for variant in X86]
    assert info["variant"] == ON_HARDWARE[-1].name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("Opteron_G1", "x64"),
        ("Penryn", "x64"),
        ("Nehalem", "sse42"),
        ("SandyBridge", "sandybridge"),
        ("IvyBridge", "sandybridge"),
        ("Opteron_G5", "sandybridge"),
        ("Haswell", "haswell"),
        ("Haswell,-fma", "sandybridge"),
        ("Haswell,-bmi2", "sandybridge"),
        ("Haswell,-xsave", "sse42"),  # the CPU has AVX, and the OS cannot have turned it on
    ],
)
def test_each_cpu_gets_the_best_variant_that_it_runs(build, wide_as, cpu, expected):
    assert chosen(bench(build, wide_as("q4_k_m"), *emulator(cpu))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "forced", "feature"),
    [("Nehalem", "haswell", "avx"), ("Haswell", "alderlake", "avxvnni"), ("Haswell", "zen4", "avx512f")],
)
def test_forcing_a_variant_that_the_cpu_lacks_is_a_message(build, tiny_as, cpu, forced, feature):
    result = bench(build, tiny_as("f16"), *emulator(cpu), forced=forced)
    assert result.returncode == 1
    assert f"error: GGSMITH_VARIANT={forced} needs {feature}," in result.stderr


def test_forcing_on_arm(release, tiny_as):
    tree, a53 = release("linux-aarch64"), emulator("cortex-a53", "aarch64")
    assert_refused(bench(tree, tiny_as("f16"), *a53, forced="i8mm"), "i8mm needs")
    assert_refused(bench(tree, tiny_as("f16"), *a53, forced="haswell"), "neon, dotprod, i8mm")


def test_a_name_with_no_code_of_its_own_gets_the_library_that_serves_it(build, tiny_as):
    assert chosen(bench(build, tiny_as("f16"), forced="piledriver")) == "sandybridge"


def test_forcing_an_unknown_variant_lists_the_known():
    assert_refused(run(*GGSMITH, "info", env={"GGSMITH_VARIANT": "pentium"}), "pentium", "x64, sse42", "zen4")


@pytest.fixture
def baseline_tree(build, tmp_path):
    for name in ("bin/ggsmith-bench", "lib/libggsmith.so.1", "lib/libggsmith-x64.so"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(build / name, tmp_path / name)
    return tmp_path


def test_a_moved_tree_uses_the_variants_that_it_has(baseline_tree, tiny_as):
    assert chosen(bench(baseline_tree, tiny_as("f16"))) == "x64"
    assert_refused(bench(baseline_tree, tiny_as("f16"), forced="sse42"), "sse42 is not in", baseline_tree / "lib")
    (baseline_tree / "lib/libggsmith-x64.so").unlink()
    assert_refused(bench(baseline_tree, tiny_as("f16")), baseline_tree / "lib", "no variant")


def test_a_library_under_another_variants_name_is_refused(build, baseline_tree, tiny_as):
    shutil.copy(build / "lib/libggsmith-cascadelake.so", baseline_tree / "lib/libggsmith-x64.so")
    assert_refused(bench(baseline_tree, tiny_as("f16")), "libggsmith-x64.so", "install ggsmith again")


def test_a_library_of_another_release_is_refused(baseline_tree, tiny_as):
    library, version = baseline_tree / "lib/libggsmith-x64.so", ggsmith.info()["version"].encode()
    library.write_bytes(library.read_bytes().replace(version + b"\0", b"9" + version[1:] + b"\0"))
    assert_refused(bench(baseline_tree, tiny_as("f16")), library, "is from ggsmith 9")
