"""The CUDA and SYCL libraries, as they are built and as they are released."""

import json
import shutil

import pytest

import ggsmith
from tests.support.commands import GGSMITH, assert_refused, built, output_of, run, scons
from tests.support.gpus import ggsmith_in, gpu_options

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "GGSMITH_VARIANT": ""}


@pytest.fixture
def asking(tiny_as):
    return ["-m", tiny_as("f16"), "-p", "storms", "-n", 4, "--temp", 0]


def cuda_alone(tree, folder):
    for name in ("bin", "lib"):
        shutil.copytree(tree / name, folder / name, ignore=shutil.ignore_patterns("*sycl*"))
    return folder


def cause_of_no_cuda():
    return "no NVIDIA GPU" if shutil.which("nvidia-smi") else "no NVIDIA driver is installed"


def test_cuda_opens_without_a_driver_and_says_so(builds, build, asking, tmp_path):
    tree = cuda_alone(builds.folder("gpu"), tmp_path)
    assert_refused(run(tree / "bin/ggsmith-run", *asking, "-ngl", 99, env=NO_GPU), cause_of_no_cuda())
    result = run(tree / "bin/ggsmith-run", *asking, env=NO_GPU)
    assert result.stdout == output_of(build / "bin/ggsmith-run", *asking) and cause_of_no_cuda() in result.stderr
    system = json.loads(output_of(*ggsmith_in(tree), "info", "--json", env=NO_GPU))
    assert system["devices"] == [] and cause_of_no_cuda() in system["backends"][0]["fault"]


def test_sycl_without_a_device_says_so(builds, asking):
    command = [builds.folder("gpu") / "bin/ggsmith-run", *asking, "-ngl", 1]
    assert_refused(run(*command, env=NO_GPU | {"ONEAPI_DEVICE_SELECTOR": "hip:*"}), "SYCL: no device was found")


def test_the_audit_names_the_architectures(builds):
    cuda, sycl = (builds.folder("gpu") / f"lib/libggsmith-{name}.so" for name in ("cuda", "sycl"))
    assert "sm_75 sm_120 compute_120" in output_of(*GGSMITH, "audit", cuda, "--variant", "x64")
    assert ggsmith.audit(sycl, "x64")["gpu_code"] == ["spir64"]
    assert ggsmith.audit(cuda.with_name("libggsmith.so"), "x64")["gpu_code"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "machine_code"),
    [("", [75, 80, 86, 89, 90, 100, 110, 120]), ("cuda_arch=sm_90;8.6, 86", [86, 90])],
)
def test_cuda_arch_is_a_list_whose_last_also_gets_ptx(option, machine_code, tmp_path):
    planned = scons("-n", f"build_dir={tmp_path}", *gpu_options("CUDA0"), *filter(None, [option])).stdout
    codes = [word.partition("code=")[2].partition("code=")[2] for word in planned.split() if "-gencode" in word]
    assert codes == [*(f"sm_{arch}" for arch in machine_code), f"compute_{machine_code[-1]}"]


@pytest.mark.slow
def test_an_unknown_cuda_arch_stops_the_build(tmp_path):
    assert_refused(scons(f"build_dir={tmp_path}", *gpu_options("CUDA0"), "cuda_arch=86,52"), "'52'", "75,80")


def test_a_release_holds_both_and_runs_without_their_runtimes(builds, asking, tmp_path):
    builds.folder("gpu"), builds.folder("linux-x86_64")  # they fill the cache
    options = [f"build_dir={tmp_path}/out", f"dist_dir={tmp_path}/dist", "variants=haswell"]
    assert "GPU code: sm_75 sm_120 compute_120" in built("release", *options, *gpu_options())
    (archive,), (wheel,) = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*-linux_x86_64.whl")
    assert b"libggsmith-cuda.so" in wheel.read_bytes() and b"libggsmith-sycl.so" in wheel.read_bytes()
    shutil.unpack_archive(archive, tmp_path / "moved")
    (tree,) = (tmp_path / "moved").iterdir()
    manifest = json.loads((tree / "manifest.json").read_text())
    for name, backend in manifest["backends"].items():
        assert ggsmith.audit(tree / f"lib/libggsmith-{name}.so", "x64")["gpu_code"] == backend["gpu_code"]
    assert (
        ggsmith.audit(tree / "lib/libggsmith-cuda.so", "x64", glibc="2.17", libraries=["lib[cdmpr]*", "ld-*"])["faults"]
        == []
    )

    command = [tree / "bin/ggsmith-run", *asking]
    result = run(*command, env=NO_GPU | {"LD_LIBRARY_PATH": ""})
    assert result.stdout.strip() and all(word in result.stderr for word in (cause_of_no_cuda(), "libsycl.so", "oneAPI"))
    (runtime,) = ggsmith.audit(builds.folder("gpu") / "lib/libggsmith-sycl.so", "x64")["run_paths"]
    assert output_of(*command, "--device", "SYCL0", env=NO_GPU | {"LD_LIBRARY_PATH": runtime}) == result.stdout

    built("release", *options)
    assert [path.name for path in tmp_path.glob("out/lib/libggsmith-*")] == ["libggsmith-haswell.so"]
