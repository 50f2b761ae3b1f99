"""What SCons makes, and when it makes it again."""

import json
import re
import shutil
from pathlib import Path

import pytest

import ggsmith
from tests.support.commands import CHECKOUT, built, copy_checkout, emulator, find_tool, output_of, run, scons
from tests.support.consumer import STRICT, write_example
from tests.support.marks import slow
from tests.support.repositories import Repository, snapshot, write_files
from tests.support.variants import ON_HARDWARE
from tests.tools.engine.hardening import assert_hardened

LLAMA_CPP_NAMES = (
    "x64,sse42,sandybridge,ivybridge,piledriver,haswell,alderlake,"
    "skylakex,cannonlake,cascadelake,icelake,cooperlake,zen4,sapphirerapids"
)


def compiled(output):
    return sorted(re.findall(r"^compile .*/(.*)\.o$", output, re.MULTILINE))


def libraries_in(tree):
    return sorted(path.stem.partition("-")[2] for path in tree.glob("lib/libggsmith-*"))


def test_a_second_build_does_nothing(build):
    built()
    assert built() == "scons: `engine' is up to date.\n"


def test_names_with_the_same_code_share_a_library_and_lib_holds_exactly_those_asked_for(build, tmp_path):
    built(f"build_dir={tmp_path}", f"variants={LLAMA_CPP_NAMES}")
    assert libraries_in(tmp_path) == libraries_in(build) and len(libraries_in(build)) == 7
    built(f"build_dir={tmp_path}", "variants=zen4, icelake,ivybridge")
    assert libraries_in(tmp_path) == ["cascadelake", "sandybridge"]


def test_native_is_a_named_variant_before_it_reaches_the_cache(build, tmp_path):
    output = built(f"build_dir={tmp_path}", "variants=native")
    assert libraries_in(tmp_path) == [ON_HARDWARE[-1].name]
    assert "=native" not in (tmp_path / "compile_commands.json").read_text()
    assert all(name.startswith("common-runtime-") for name in compiled(output))  # the kernels come from the cache


def test_compile_commands_can_be_replayed(build, tmp_path):
    built()
    entries = json.loads((build / "compile_commands.json").read_text())
    assert {entry["file"] for entry in entries} >= {
        str(p.relative_to(CHECKOUT)) for p in CHECKOUT.glob("native/cpu/*.c")
    }
    (entry,) = (entry for entry in entries if entry["output"].endswith("haswell-cpu-rowwise.o"))
    output_of(*entry["arguments"][:-1], tmp_path / "again.o", cwd=entry["directory"])
    assert (tmp_path / "again.o").read_bytes() == (CHECKOUT / entry["output"]).read_bytes()


@pytest.mark.slow
def test_ccache_gets_the_compiles(tmp_path):
    env = {"CCACHE_DIR": tmp_path / "ccache"}
    for _ in range(2):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        target = tmp_path / "out/common/common-base-error.o"
        assert scons("ccache=1", f"build_dir={tmp_path}/out", target, env=env).returncode == 0
    assert "direct_cache_hit\t1" in output_of(find_tool("ccache"), "--print-stats", env=env)


@pytest.mark.slow
def test_gcc_gives_the_same_bytes_in_another_folder_even_with_debugging_information(tmp_path):
    folders = [copy_checkout(tmp_path / name) for name in ("one", "the $other one")]
    for folder in folders:
        assert scons("variants=x64", "CFLAGS=-g -Og", cwd=folder).returncode == 0
    first, second = ({p.name: p.read_bytes() for p in folder.glob("build/[bl]i[nb]/*ggsmith*")} for folder in folders)
    assert len(first) == 6 and first == second


@pytest.mark.slow
def test_static_programs_need_nothing_else_and_hold_every_variant(build, wide_as, tmp_path):
    assert "The audit passed" in built(f"build_dir={tmp_path}/out", "static=1", "audit")
    program = shutil.move(tmp_path / "out/bin/ggsmith-bench", tmp_path)
    shutil.rmtree(tmp_path / "out")
    assert "no dynamic section" in output_of("readelf", "-d", program)
    for prefix, expected in (([], ON_HARDWARE[-1].name), (emulator("Nehalem"), "sse42")):
        flags = ["-m", wide_as("q4_k_m"), "-p", 9, "-n", 0, "-r", 1, "-o", "jsonl"]
        assert json.loads(output_of(*prefix, program, *flags, env={"GGSMITH_VARIANT": ""}))["variant"] == expected


def test_the_library_exports_exactly_what_its_header_declares(build):
    declared = set(re.findall(r"^GS_API .*?(gs_\w+)\(", (build / "include/ggsmith.h").read_text(), re.MULTILINE))
    assert set(output_of("nm", "-D", "--defined-only", "-j", build / "lib/libggsmith.so").split()) == declared


def test_the_archive_takes_no_name_without_our_prefix(build):
    names = output_of("nm", "-g", "--defined-only", "-j", build / "lib/libggsmith.a").split()
    assert len(names) == len(set(names)) and all(name.startswith("gs_") for name in names)


def test_an_install_under_destdir_serves_the_manuals_example(build, smol_as, tmp_path):
    built("install", "PREFIX=/opt/gg smith", env={"DESTDIR": tmp_path / "stage"})
    prefix = tmp_path / "stage/opt/gg smith"
    assert [path.name for path in prefix.rglob("*.h")] == ["ggsmith.h"]
    assert sorted(path.name for path in (prefix / "bin").iterdir()) == ["ggsmith-bench", "ggsmith-run"]
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in prefix.rglob("*") if path.is_file())
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lggsmith"]
    output_of("cc", write_example(tmp_path), *STRICT, *flags, "-o", tmp_path / "example")
    assert output_of(tmp_path / "example", smol_as("f16")) == " Paris\n"
    assert "the ggsmith authors" in (prefix / "share/doc/ggsmith/LICENSE").read_text()


@pytest.mark.parametrize("given", ["lib/x86_64-linux-gnu", slow("/opt/libraries")])
def test_libdir_moves_the_libraries_and_all_that_leads_to_them(build, tmp_path, given):
    built("install", "PREFIX=/usr", f"LIBDIR={given}", f"DESTDIR={tmp_path}")
    libraries = tmp_path / Path("/usr", given).relative_to("/")
    assert {path.parent for path in tmp_path.rglob("libggsmith*")} == {libraries}
    assert str((libraries / "libggsmith.so").readlink()) == "libggsmith.so.1"
    assert output_of(tmp_path / "usr/bin/ggsmith-run", "--version").startswith("ggsmith ")
    fields = dict(re.findall(r"^(\w+)=(.*)", (libraries / "pkgconfig/ggsmith.pc").read_text(), re.MULTILINE))
    prefix = Path(fields["prefix"].replace("${pcfiledir}", f"{libraries}/pkgconfig")).resolve()
    assert (prefix, Path(fields["libdir"].replace("${prefix}", str(prefix))).resolve()) == (tmp_path / "usr", libraries)


def test_a_program_from_before_the_soname_had_a_number_finds_the_library(build, tmp_path):
    (tmp_path / "old.c").write_text("const char *gs_version(void) { return 0; }")
    output_of("cc", "-shared", "old.c", "-Wl,-soname,libggsmith.so", "-o", "libggsmith.so", cwd=tmp_path)
    user = "const char *gs_version(void); int main(void) { return !gs_version(); }"
    output_of("cc", "-xc", "-", "-L.", "-lggsmith", "-o", "user", input=user, cwd=tmp_path)
    assert run(tmp_path / "user", env={"LD_LIBRARY_PATH": build / "lib"}).returncode == 0
    assert "soname: [libggsmith.so.1]" in output_of("readelf", "-d", build / "lib/libggsmith.so")


def test_every_binary_is_hardened(build):
    assert_hardened(build)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [
        "install(TARGETS app)\ninstall(IMPORTED_RUNTIME_ARTIFACTS ggsmith::ggsmith LIBRARY DESTINATION lib/own)",
        "install(TARGETS app RUNTIME_DEPENDENCIES PRE_INCLUDE_REGEXES ggsmith PRE_EXCLUDE_REGEXES . "
        "LIBRARY DESTINATION lib/own)",
    ],
    ids=["artifacts", "dependencies"],
)
def test_a_cmake_projects_runtime_install_brings_the_variants(build, smol_as, tmp_path, rules):
    built("install", f"PREFIX={tmp_path}/the engine", "LIBDIR=lib/x86_64-linux-gnu")
    top = "cmake_minimum_required(VERSION 3.21)\nproject(user C)\nset(CMAKE_INSTALL_RPATH $ORIGIN/../lib/own)\n"
    app = "find_package(ggsmith REQUIRED)\nadd_executable(app example.c)\ntarget_link_libraries(app ggsmith::ggsmith)\n"
    write_files(tmp_path, {"CMakeLists.txt": f"{top}add_subdirectory(app)", "app/CMakeLists.txt": app + rules})
    write_example(tmp_path / "app")
    output_of(find_tool("cmake"), "-B", "out", f"-DCMAKE_PREFIX_PATH={tmp_path}/the engine", cwd=tmp_path)
    output_of("cmake", "--build", tmp_path / "out")
    output_of("cmake", "--install", tmp_path / "out", "--prefix", "/opt", env={"DESTDIR": tmp_path / "stage"})
    shutil.rmtree(tmp_path / "the engine")
    assert len(list(tmp_path.glob("stage/opt/lib/own/libggsmith-*"))) == len(libraries_in(build))
    assert output_of(tmp_path / "stage/opt/bin/app", smol_as("f16")) == " Paris\n"


@pytest.mark.slow
def test_the_header_serves_cxx(build, tmp_path):
    built("header-cxx", f"build_dir={tmp_path}")
    output_of(find_tool("c++"), tmp_path / "tests/consumer-cxx.o", build / "lib/libggsmith.a", "-o", tmp_path / "user")
    assert output_of(tmp_path / "user") == ""


@pytest.mark.slow
def test_clang_builds_without_a_warning(tmp_path):
    built(f"CC={find_tool('clang')}", "variants=haswell", "CFLAGS=-O1", f"build_dir={tmp_path}", "kernel-test")
    assert ", 0 failed" in output_of(tmp_path / "lib/check-steps", env={"GGSMITH_VARIANT": ""})


class TestPatches:
    @staticmethod
    def runtime_that_differs(staged):
        """The objects of runtime/ for which, by the compiler's own list, a new or changed file is read."""
        before, after = snapshot(CHECKOUT / "native"), snapshot(staged)
        sources = (name for name in after if re.fullmatch(r"runtime/.*\.c", name))
        rules = output_of("cc", "-MM", "-MG", "-I.", "-Iinclude", *sources, cwd=staged).replace("\\\n", "")
        reads = (rule.split()[1:] for rule in rules.splitlines())
        changed = (names[0] for names in reads if any(before.get(name) != after.get(name) for name in names))
        return sorted(f"common-{name.removesuffix('.c').replace('/', '-')}" for name in changed)

    def test_every_shipped_patch_applies_and_rebuilds_only_what_it_touches(self, build, tiny_as, tmp_path):
        options = [f"build_dir={tmp_path}", "variants=haswell"]
        built(*options)
        touched = compiled(built(*options, "patches=all", "cache_dir="))
        assert "common-runtime-profile" in touched and touched == self.runtime_that_differs(tmp_path / "staged/engine")
        assert compiled(built(*options, "patches=step-profiler", "cache_dir=")) == []

        command = [tmp_path / "bin/ggsmith-run", "-m", tiny_as("q8_0"), "-p", "storms", "-n", 3, "--temp", 0]
        profiled = run(*command, env={"GGSMITH_VARIANT": ""})
        lines = [line.split() for line in profiled.stderr.splitlines()[1:]]
        assert {line[0] for line in lines} >= {"norm", "matmul", "gated", "rope", "attention"}
        assert sum(float(line[4]) for line in lines) == pytest.approx(100, abs=1)

        assert compiled(built(*options, "cache_dir=")) == [name for name in touched if "profile" not in name]
        plain = run(*command, env={"GGSMITH_VARIANT": ""})
        assert (plain.stdout, plain.stderr) == (profiled.stdout, "")

    @pytest.mark.slow
    def test_a_users_own_manifest_builds_a_pinned_checkout(self, build, tmp_path):
        repository = Repository(copy_checkout(tmp_path / "upstream"))
        pin = repository.commit({})
        model = (CHECKOUT / "native/model/model.c").read_text()
        edit = {"native/model/model.c": model.replace("return GS_VERSION;", 'return GS_VERSION "+mine";')}
        (tmp_path / "mine.patch").write_text(repository.diff(edit))
        (tmp_path / "m.toml").write_text(f'[sources.engine]\ngit = "upstream"\nrev = "{pin}"\npatches = ["mine.patch"]')
        built(f"build_dir={tmp_path}/out", f"manifest={tmp_path}/m.toml")
        assert output_of(tmp_path / "out/bin/ggsmith-run", "--version") == f"ggsmith {ggsmith.info()['version']}+mine\n"
