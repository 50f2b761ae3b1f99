"""The packages, as someone who downloads them meets them."""

import hashlib
import json
import re
import shutil
import sys
import zipfile

import pytest

import ggsmith
from tests.support.commands import (
    CHECKOUT,
    SHARED_OPTIONS,
    built,
    copy_checkout,
    emulator,
    find_folder,
    find_tool,
    output_of,
    run,
    scons,
)
from tests.support.consumer import STRICT, write_example
from tests.support.repositories import Repository, snapshot
from tests.support.variants import ARM, X86, name_of
from tests.tools.engine.hardening import assert_hardened

UNFORCED = {"GGSMITH_VARIANT": ""}


@pytest.fixture
def dist(builds):
    for target in ("linux-x86_64", "linux-aarch64"):
        builds.folder(target)
    return builds.dist()


def manifest_of(tree):
    return json.loads((tree / "manifest.json").read_text())


def asking(file):
    return ["-m", file, "-p", "The capital of France is", "-n", 2, "--temp", 0]


@pytest.mark.parametrize("variant", [each for each in X86 + ARM if each.emulated_as], ids=name_of)
def test_the_moved_archive_generates_on_each_cpu(release, smol_as, tiny_as, variant):
    programs, qemu = release(f"linux-{variant.arch}") / "bin", emulator(variant.emulated_as, variant.arch)
    assert output_of(*qemu, programs / "ggsmith-run", *asking(smol_as("q4_k_m")), env=UNFORCED) == " Paris.\n"
    flags = ["-m", tiny_as("f16"), "-p", 1, "-n", 0, "-r", 1, "-o", "jsonl"]
    assert json.loads(output_of(*qemu, programs / "ggsmith-bench", *flags, env=UNFORCED))["variant"] == variant.name


def test_the_archive_generates_on_glibc_2_17(release, smol_as):
    old = find_folder(CHECKOUT / ".venv/glibc/x86_64-conda-linux-gnu/sysroot/lib64", "glibc 2.17")
    command = [old / "ld-2.17.so", "--library-path", old, release("linux-x86_64") / "bin/ggsmith-run"]
    assert output_of(*command, *asking(smol_as("q4_k_m"))) == " Paris.\n"


def test_arm_reads_any_text_as_x86_does(release, tiny_as):
    """Its `char` has no sign."""
    flags = ["-m", tiny_as("f32"), "-p", "Größe's 日本語 \u00a0🙂 12", "-n", 12, "--temp", 0]
    on_arm = output_of(*emulator("cortex-a53", "aarch64"), release("linux-aarch64") / "bin/ggsmith-run", *flags)
    assert on_arm.strip() and on_arm == output_of(release("linux-x86_64") / "bin/ggsmith-run", *flags)


def test_the_manifest_describes_exactly_the_archive(release):
    tree = release("linux-x86_64")
    manifest, files = manifest_of(tree), snapshot(tree)
    assert str(CHECKOUT).encode() not in b"".join(files.values())
    del files["manifest.json"]
    assert manifest["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert (manifest["glibc"], manifest["patches"], list(manifest["variants"])) == ("2.17", [], list(map(name_of, X86)))
    assert "zig" in manifest["compilers"]["c"] and "+avx2" in manifest["variants"]["haswell"]


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_program_builds_through_pkg_config(release, smol_as, tmp_path, static):
    lib = release("linux-x86_64") / "lib"
    query = [find_tool("pkg-config"), "--cflags", "--libs", *["--static"] * static, "ggsmith"]
    flags = output_of(*query, env={"PKG_CONFIG_PATH": lib / "pkgconfig"}).split()
    assert all(flag.startswith(("-I", "-L", "-l", "-pthread")) for flag in flags)
    result = run("cc", write_example(tmp_path), *STRICT, *flags, *["-static"] * static, "-o", tmp_path / "example")
    assert (result.returncode, result.stderr) == (0, "")
    assert output_of(tmp_path / "example", smol_as("f16"), env={} if static else {"LD_LIBRARY_PATH": lib}) == " Paris\n"


def test_a_program_builds_through_cmake(release, smol_as, tmp_path):
    write_example(tmp_path)
    lines = ["cmake_minimum_required(VERSION 3.13)", "project(user C)", "find_package(ggsmith 0.1 REQUIRED)"]
    for name in ("ggsmith", "static"):
        lines += [f"add_executable(with-{name} example.c)", f"target_link_libraries(with-{name} ggsmith::{name})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    output_of(find_tool("cmake"), ".", f"-DCMAKE_PREFIX_PATH={release('linux-x86_64')}", cwd=tmp_path)
    output_of("cmake", "--build", tmp_path)
    assert [output_of(tmp_path / f"with-{name}", smol_as("f16")) for name in ("ggsmith", "static")] == [" Paris\n"] * 2
    assert "libggsmith.so.1" not in ggsmith.audit(tmp_path / "with-static", "native")["needed"]


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_auditwheel_agrees_with_the_wheels_tag(dist, arch):
    (wheel,) = dist.glob(f"*-manylinux_2_17_{arch}.whl")
    verdict = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert f'is consistent with the following platform tag: "manylinux_2_17_{arch}"' in verdict


def test_the_checksums_cover_every_target(dist):
    verified = output_of("sha256sum", "--check", "SHA256SUMS", cwd=dist).splitlines()
    assert verified == [f"{path.name}: OK" for path in sorted(dist.glob("ggsmith-*"))] and len(verified) >= 4


@pytest.mark.slow
def test_windows_compiles_without_a_warning(tmp_path):
    objects = [
        "lib/libggsmith.a",
        *(f"common/common-{name}.o" for name in ("apps-run", "apps-bench", "apps-options", "base-windows-libraries")),
    ]
    built(
        "target=windows-x86_64",
        "variants=x64",
        "CFLAGS=-O1",
        f"build_dir={tmp_path}",
        *(tmp_path / name for name in objects),
    )
    assert b"CreateFileMapping" in (tmp_path / "lib/libggsmith.a").read_bytes()


@pytest.mark.wine
def test_windows_under_wine(release, smol_as, tmp_path):
    programs = release("windows-x86_64") / "bin"
    env = UNFORCED | {"WINEPREFIX": tmp_path / "wine", "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    (model := tmp_path / "模型 é.gguf").symlink_to(smol_as("q4_k_m"))

    def wine(*command):
        return run(find_tool("wine"), *command, env=env)

    try:
        assert wine(programs / "ggsmith-run.exe", *asking(model)).stdout == " Paris.\n"
        flags = ["-m", model, "-p", "日本語 日本語 日本語 日本語", "-n", 8, "--temp", 0]
        assert wine(programs / "ggsmith-run.exe", *flags).stdout == output_of(
            release("linux-x86_64") / "bin/ggsmith-run", *flags
        )
        assert ", 0 failed" in wine(CHECKOUT / "build/windows-x86_64/bin/check-steps.exe").stdout
        for path, cause in ((tmp_path / "nothing.gguf", "Check the path"), (tmp_path, "not a regular file")):
            result = wine(programs / "ggsmith-run.exe", *asking(path))
            assert result.returncode == 1 and cause in result.stderr
    finally:
        run(find_tool("wineserver"), "--wait", env=env)


def test_macos_is_labelled_as_compiled_only(release):
    tree = release("macos-arm64")
    assert manifest_of(tree)["tested"] == "compiled only: never run"
    assert ggsmith.audit(tree / "bin/ggsmith-run", "neon")["run_paths"] == ["@loader_path/../lib"]
    assert ggsmith.audit(tree / "lib/libggsmith-i8mm.dylib", "dotprod")["faults"]


@pytest.mark.slow
def test_a_release_with_a_fault_of_each_kind_is_refused(build, tmp_path):
    repository = Repository(copy_checkout(tmp_path / "sources"))
    faulty = '__attribute__((visibility("default"))) void planted(void) { __asm__("pdep %eax, %ebx, %ecx"); }\n'
    (tmp_path / "faults.patch").write_text(repository.commit({}) and repository.diff({"native/base/planted.c": faulty}))
    options = ["CC=cc", f"patches={tmp_path}/faults.patch", "LDFLAGS=-Wl,-rpath,/home/me/lib,--no-as-needed -lgomp"]
    options += ["debug_files=0"]  # so the objects are the usual build's, from the cache
    result = scons(*SHARED_OPTIONS, "release", f"build_dir={tmp_path}/out", f"dist_dir={tmp_path}/dist", *options)
    assert result.returncode and "Traceback" not in result.stderr and not (tmp_path / "dist").exists()
    for fault in (
        "planted uses BMI2, which x64 lacks",
        "needs glibc 2.",
        "has the run path '/home/me/lib'",
        "needs the library libgomp.so.1",
        "exports planted",
    ):
        assert f"lib/libggsmith.so.1: {fault}" in result.stderr


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_a_release_is_hardened_and_its_debug_files_name_functions_and_lines(release, dist, tmp_path, arch):
    assert_hardened(tree := release(f"linux-{arch}"))
    (archive,) = dist.glob(f"*-linux-{arch}-debug.tar.xz")
    shutil.unpack_archive(archive, tmp_path)
    for binary in [*tree.glob("bin/*"), *tree.glob("lib/*.so")]:
        number = re.search(r"Build ID: (\w+)", output_of("readelf", "-n", binary))[1]
        (debug,) = tmp_path.glob(f"*/.build-id/{number[:2]}/{number[2:]}.debug")
        assert ".symtab" not in output_of("readelf", "-SW", binary) and number in output_of("readelf", "-n", debug)
        assert not re.search(rb"ziglang|" + re.escape(bytes(CHECKOUT)), debug.read_bytes())
        if binary.name == "libggsmith.so":
            address = re.search(r"(\w+) T gs_version", output_of("nm", "-D", binary))[1]
            place = output_of("addr2line", "-f", "-e", debug, address)
            assert re.fullmatch(r"gs_version\n\S*native/model/model.c:[1-9]\d*\n", place)


class TestPatchedRelease:
    OPTIONS = ("release", "patches=step-profiler", "variants=sse42", "version_suffix=acme.3")

    @pytest.fixture(scope="class")
    @classmethod
    def upstream(cls, tmp_path_factory):
        repository = Repository(copy_checkout(tmp_path_factory.mktemp("upstream")))
        return repository, repository.commit({})

    @pytest.fixture(scope="class")
    @classmethod
    def packages(cls, builds, upstream, tmp_path_factory):
        builds.folder("linux-x86_64")  # fills the cache
        home = tmp_path_factory.mktemp("patched")
        built(*cls.OPTIONS, f"build_dir={home}/out", f"dist_dir={home}/dist", cwd=upstream[0].folder)
        return home / "dist"

    def test_it_has_the_same_bytes_from_another_folder_and_with_no_cache(self, builds, upstream, packages, tmp_path):
        upstream[0].git("clone", ".", other := tmp_path / "another checkout")
        assert scons(*self.OPTIONS, "werror=1", cwd=other, umask=0o077).returncode == 0
        assert (other / "dist/SHA256SUMS").read_text() == (packages / "SHA256SUMS").read_text()

    def test_it_names_its_version_lowest_variant_commit_and_patches(self, builds, upstream, packages, tmp_path):
        version = f"{ggsmith.info()['version']}+acme.3"
        shutil.unpack_archive(packages / f"ggsmith-{version}-linux-x86_64-sse42.tar.gz", tmp_path)
        (tree,) = tmp_path.iterdir()
        assert output_of(tree / "bin/ggsmith-run", "--version") == f"ggsmith {version}\n"
        assert (tree / "lib/libggsmith.so").is_symlink()
        manifest = manifest_of(tree)
        digest = hashlib.sha256((CHECKOUT / "patches/0001-step-profiler.patch").read_bytes()).hexdigest()
        assert manifest["patches"] == [{"name": "0001-step-profiler.patch", "sha256": digest}]
        assert (manifest["commit"], manifest["dirty"]) == (upstream[1], False)
        assert manifest["sources"]["engine"].items() >= {"path": "native", "commit": upstream[1]}.items()

        bill = (tree / "sbom.spdx.json").read_text()
        assert all(fact in bill for fact in (version, upstream[1], digest, '"MIT"', '"zig"'))
        with zipfile.ZipFile(packages / f"ggsmith-{version}.sse42-py3-none-manylinux_2_17_x86_64.whl") as wheel:
            records = f"ggsmith-{version}.sse42.dist-info"
            assert wheel.read(f"{records}/sboms/sbom.spdx.json").decode() == bill
            assert wheel.read(f"{records}/licenses/LICENSE") == (tree / "LICENSE").read_bytes()
