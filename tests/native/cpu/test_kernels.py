"""Every variant against the plain reference: on this CPU, under qemu, or through SIMDe."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggsmith
from tests.support.commands import built, emulator, find_folder, output_of
from tests.support.variants import ARM, KERNEL_CHECKS, SANITIZED, THROUGH_SIMDE


@functools.cache
def verdict_of(tree, name):
    return output_of(tree / "lib/check-steps", env={"GGSMITH_VARIANT": name})


@pytest.fixture(scope="session")
def passing(build):
    """What check-steps prints after the variant's name. Its digest says that the quantizers write x64's bytes."""
    verdict = verdict_of(build, "x64").removeprefix("x64")
    assert verdict.startswith(f": {KERNEL_CHECKS} checks, 0 failed, quantizers ")
    return verdict


def assert_passes(tree, name, passing):
    assert verdict_of(tree, name) == name + passing


def test_on_hardware(build, variant, passing):
    assert_passes(build, variant["GGSMITH_VARIANT"], passing)


def test_as_released(builds, variant, passing):
    assert_passes(builds.folder("linux-x86_64"), variant["GGSMITH_VARIANT"], passing)


@pytest.mark.parametrize("name", SANITIZED)
def test_no_step_leaves_its_memory(sanitized_build, name, passing):
    assert_passes(sanitized_build, name, passing)


def test_arm_under_qemu(builds, passing):
    program = builds.folder("linux-aarch64") / "lib/check-steps"
    commands = [[*emulator(variant.emulated_as, variant.arch), program] for variant in ARM]
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda command: output_of(*command, env={"GGSMITH_VARIANT": ""}), commands)
    assert list(outputs) == [variant.name + passing for variant in ARM]


@pytest.mark.parametrize("name", THROUGH_SIMDE)
def test_through_simde(builds, name, passing, smol_as):
    find_folder("/usr/include/simde", "libsimde-dev")
    simde_build = builds.folder("simde")
    assert ggsmith.audit(simde_build / f"lib/libggsmith-{name}.so", "haswell")["faults"] == []
    assert_passes(simde_build, name, passing)
    flags = ["-m", smol_as("q4_k_m"), "-p", "The capital of France is", "-n", 1, "--temp", 0]
    assert output_of(simde_build / "bin/ggsmith-run", *flags, env={"GGSMITH_VARIANT": name}) == " Paris\n"


@pytest.mark.slow
def test_fast_math_keeps_the_quantizers_bytes_and_the_hosts_subnormals(passing, tmp_path, monkeypatch):
    monkeypatch.setenv("CHECK_STEPS_FAST_MATH", "1")  # the compiler may reorder each kernel's sums in its own way
    built("kernel-test", "variants=haswell", f"build_dir={tmp_path}", "fast=1", "CFLAGS=-Ofast")
    assert_passes(tmp_path, "haswell", passing)
    libraries = [str(tmp_path / "lib" / name) for name in ("libggsmith.so", "libggsmith-haswell.so")]
    program = f"import ctypes; [ctypes.CDLL(path) for path in {libraries}]; print(float('1e-310') * 2)"
    assert output_of("python3", "-c", program) == "2e-310\n"
