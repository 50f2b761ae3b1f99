"""`ggsmith build --release`, and the launcher."""

import hashlib
import json
import re
import shlex
import shutil
import sys
import zipfile

import pytest

from ggsmith._toolchain import cpus
from tests.support.commands import (
    CHECKOUT,
    SHARED_OPTIONS,
    assert_refused,
    copy_checkout,
    emulator,
    find_tool,
    output_of,
    run,
)
from tests.support.projects import BUILD_FILES, HEADER, KERNEL, Maintainer
from tests.support.repositories import Repository, snapshot

LEVELS = {"x64": "plain", "sse42": "sse4.2", "haswell": "avx2", "skylakex": "avx512"}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def released(folder):
    user = Maintainer(folder, "scons", dict.fromkeys(["deep/COPYING", "deep/License.txt", "deep/license.py"], ""))
    user.recipe |= {"variants": ["x64", "piledriver", "sse42"], "name": "mine", "version": "1.2", "files": ["*.h"]}
    user.patch({"kernel.h": HEADER.replace("3", "4")})
    user.write({"server/other.c": "const char *other = __FILE__ __DATE__ __TIME__;\n"})
    user.write({".gitignore": "upstream"})
    user.write_manifest()
    user.commit = Repository(folder).commit({})
    user.built("--release")
    return user


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return released(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="module")
def package(user, tmp_path_factory):
    moved = user.unpacked(tmp_path_factory.mktemp("elsewhere") / "a folder")
    shutil.rmtree(user.folder / "build")
    return moved


def test_the_launcher_passes_on_arguments_and_the_status_even_through_a_link(package, tmp_path):
    (tmp_path / "other-name").symlink_to(package / "bin/server")
    result = run(tmp_path / "other-name", "a b", "", cwd="/")
    best = "sse4.2" if cpus.SSE42 in cpus.running_here(cpus.X86) else "plain"
    assert (result.stdout, result.returncode) == (f"{best} 8 [a b] []", 2)


def test_ggsmith_variant_forces_a_build(package):
    assert output_of(package / "bin/server", env={"GGSMITH_VARIANT": "x64"}) == "plain 8"
    for word in ("", "native"):
        assert output_of(package / "bin/server", env={"GGSMITH_VARIANT": word}) == "sse4.2 8"
    result = run(package / "bin/server", env={"GGSMITH_VARIANT": "zen4"})
    assert_refused(result, "GGSMITH_VARIANT=zen4 is not in this package", "x64, sse42, piledriver")


def test_a_variant_may_be_deleted_but_the_launcher_needs_one(package, tmp_path):
    copy = shutil.copytree(package, tmp_path / "copy")
    for name in ("piledriver", "sse42"):
        shutil.rmtree(copy / "variants" / name)
    assert output_of(copy / "bin/server") == "plain 8"
    shutil.rmtree(copy / "variants")
    assert_refused(run(copy / "bin/server"), "variants/x64/bin/server does not exist")


def test_the_package_records_its_sources_and_files(user, package):
    name = "mine-1.2-linux-x86_64.tar.gz"
    assert output_of("sha256sum", "--check", "SHA256SUMS", cwd=user.folder / "dist") == f"{name}: OK\n"
    record = json.loads((package / "manifest.json").read_text())
    source = record["sources"]["engine"]
    assert (source["git"], source["rev"]) == ("upstream", user.pin)
    assert source["patches"] == [{"name": "1.patch", "sha256": digest(user.folder / "patches/1.patch")}]
    assert source["overlay"]["server/main.c"] == digest(user.folder / "server/main.c")
    assert record["files"] == {name: digest(package / name) for name in snapshot(package) if name != "manifest.json"}
    assert "variants/x64/kernel.h" in record["files"]
    assert snapshot(package / "licenses/engine").keys() == {"LICENSE", "deep/COPYING", "deep/License.txt"}
    assert (record["commit"], record["dirty"]) == (user.commit, False)
    assert user.pin in (package / "sbom.spdx.json").read_text()
    assert (package / "licenses/LICENSE.launcher").read_text() == (CHECKOUT / "LICENSE").read_text()
    assert (record["libraries"], list(record["compilers"])) == (["libc.so.6"], ["CC"])


@pytest.mark.slow
def test_another_folder_gives_the_same_bytes(user, tmp_path):
    copy = shutil.copytree(user.folder, tmp_path / "a longer name", ignore=shutil.ignore_patterns("build", "dist"))
    output_of(sys.executable, "-m", "ggsmith", "build", "--release", cwd=copy, umask=0o077)
    assert snapshot(copy / "dist") == snapshot(user.folder / "dist")


@pytest.mark.slow
def test_the_launcher_looks_for_what_the_code_uses_beyond_the_flags(tmp_path):
    """`files` also brings a plugin, with the library that only it needs."""
    find_tool("make")
    user = Maintainer(tmp_path / "user", "make")
    rules = "bin/server: plugin.so\nplugin.so: server/crc.c lib/libown.so\n\t$(CC) -shared $< -Llib -lown -o $@\n"
    rules += "lib/libown.so: server/other.c\n\tmkdir -p lib && $(CC) -fPIC -shared $< -o $@\n"
    user.patch({"Makefile": BUILD_FILES["make"]["Makefile"] + rules})
    crc = 'extern int other;\nint *at = &other;\nvoid round_of(void) { __asm__("pclmulqdq $0, %xmm0, %xmm0"); }\n'
    user.write({"server/crc.c": crc})
    user.recipe |= {"variants": ["sandybridge"], "files": ["*.so"]}
    user.built("--release", "--dist-dir", "dist")
    assert (user.folder / "dist/engine-linux-x86_64-sandybridge.tar.gz").exists()
    package = user.unpacked(tmp_path / "moved")
    assert (package / "variants/sandybridge/libown.so").exists()
    assert output_of(*emulator("SandyBridge"), package / "bin/server") == "sse4.2 6"
    assert (
        "error: this package needs pclmul," in run(*emulator("SandyBridge,-pclmulqdq"), package / "bin/server").stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["make", "ninja"])
def test_cmake_leaves_only_run_paths_that_move(tmp_path, generator):
    find_tool("cmake"), find_tool(generator)
    user = Maintainer(tmp_path / "user", "cmake")
    user.recipe |= {"variants": ["x64"], "targets": ["server"], "options": ["-G", "Ninja"] * (generator == "ninja")}
    user.built("--release")
    package = user.unpacked(tmp_path / "moved")
    shutil.rmtree(user.folder)
    dynamic = output_of(find_tool("readelf"), "--dynamic", package / "variants/x64/bin/server")
    assert all(path.startswith("$ORIGIN") for path in re.search(r"runpath: \[(.*)]", dynamic)[1].split(":"))
    assert output_of(package / "bin/server") == "plain 6"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The command of a wheel whose sources are gone. A .pth file does not start those in the folders that it lends."""
    monkeypatch.setenv("SCONSFLAGS", shlex.join([*SHARED_OPTIONS, "variants=x64"]))
    sources = copy_checkout(tmp_path / "sources")
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, sources)
    shutil.rmtree(sources)
    (wheel,) = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    output_of(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-deps", wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        assert "Requires-Dist: scons>=4.7\n" in archive.read(metadata).decode()
    return tmp_path / "venv/bin/ggsmith"


CXX_PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(engine CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
option(WITH_AVX2 "" OFF)
add_library(kernel SHARED kernel.cpp)
set_target_properties(kernel PROPERTIES VERSION 1.2.3 SOVERSION 1)
target_include_directories(kernel PUBLIC .)
"""
CXX_SERVER = """
#include <iostream>
#include <vector>

#include "kernel.h"

int main() {
    std::vector<float> values(64, 2);
    scale(values.data(), values.size());
    std::cout << level() << ' ' << values.back() << ' ' << OPTION;
}
"""
SERVER_RULES = """
add_executable(server main.cpp)
target_link_libraries(server kernel)
target_compile_definitions(server PRIVATE OPTION="${WITH_AVX2}")
"""


@pytest.mark.slow
def test_the_wheel_builds_a_cmake_project_whose_package_suits_each_cpu(installed, tmp_path):
    """qemu hands a program that it is asked to start to this machine, so each build is also emulated directly."""
    find_tool("cmake"), find_tool("g++")
    user = Maintainer(tmp_path / "user", "cmake", {"CMakeLists.txt": CXX_PROJECT, "kernel.cpp": KERNEL})
    user.write({"server/main.cpp": CXX_SERVER, "server/CMakeLists.txt": SERVER_RULES})
    user.patch({"CMakeLists.txt": CXX_PROJECT + "add_subdirectory(server)\n"})
    user.recipe |= {"variants": ["x64", "sse42", "haswell"], "options": ["-DWITH_AVX2={avx2}"]}
    user.recipe["files"] = ["libkernel.so*"]
    user.write_manifest()
    assert "1.patch: applies" in output_of(installed, "prepare", cwd=user.folder)
    breaking = user.upstream.commit({"kernel.h": HEADER.replace("int count", "int count, int step")})
    bumped = run(installed, "bump", "engine", breaking, cwd=user.folder)
    assert bumped.returncode == 1 and f"New errors since {breaking[:12]}" in bumped.stdout
    output_of(installed, "build", "--release", cwd=user.folder)
    package = user.unpacked(tmp_path / "moved")
    shutil.rmtree(user.folder)
    links = {path.name: path.resolve().name for path in (package / "variants/x64").iterdir() if path.is_symlink()}
    assert links == dict.fromkeys(["libkernel.so", "libkernel.so.1"], "libkernel.so.1.2.3")

    chosen = {"Opteron_G1": "x64", "Nehalem": "sse42", "Haswell": "haswell"}
    chosen["Haswell,-xsave"] = "sse42"  # as where the OS has AVX off
    for cpu, variant in chosen.items():
        expected = f"{LEVELS[variant]} 6 {'ON' if variant == 'haswell' else 'OFF'}"
        for program in ("bin/server", f"variants/{variant}/bin/server"):
            assert output_of(*emulator(cpu), package / program) == expected
    assert run(*emulator("Nehalem"), package / "variants/haswell/bin/server").returncode < 0
    forced = run(*emulator("Nehalem"), package / "bin/server", env={"GGSMITH_VARIANT": "haswell"})
    assert forced.returncode == 1 and "error: GGSMITH_VARIANT=haswell needs avx," in forced.stderr
