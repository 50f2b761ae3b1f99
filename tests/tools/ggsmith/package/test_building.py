"""`ggsmith build` drives a project's own build. Only SCons needs nothing but gcc, so the other two are slow tests."""

import json
import re
import shutil
import signal
import subprocess
import time

import pytest

from ggsmith._toolchain import cpus
from tests.support.commands import GGSMITH, emulator, find_tool, output_of, run
from tests.support.in_process import in_process
from tests.support.marks import slow
from tests.support.projects import HEADER, Maintainer
from tests.support.repositories import snapshot


def answer(maintainer, variant):
    folder = maintainer.folder / "build" / variant
    return output_of(folder / "bin/server", env={"LD_LIBRARY_PATH": folder / "lib"})


def maintainer_of(folder, system, /, **recipe):
    for tool in {"cmake": ["cmake", "make"], "make": ["make"], "scons": []}[system]:
        find_tool(tool)
    maintainer = Maintainer(folder, system)
    maintainer.recipe |= recipe
    return maintainer


@pytest.mark.parametrize("system", ["scons", slow("make"), slow("cmake")])
def test_each_variant_gets_its_flags_and_a_change_compiles_one_file(tmp_path, system):
    user = maintainer_of(tmp_path / "my project", system, variants=["x64", "sse42"])
    user.patch({"kernel.h": HEADER.replace("3", "4")})
    inputs = snapshot(user.upstream.folder), snapshot(user.folder / "server")
    user.built()
    assert [answer(user, name) for name in ("x64", "sse42")] == ["plain 8", "sse4.2 8"]
    assert inputs == (snapshot(user.upstream.folder), snapshot(user.folder / "server"))
    compiled = user.compiled_by(lambda: user.write({"server/other.c": "int other = 1;\n"}))
    assert compiled == [("sse42", "other"), ("x64", "other")]
    assert not (user.folder / "dist").exists()


@pytest.mark.slow
def test_make_rebuilds_for_what_its_makefile_does_not_list(tmp_path):
    user = maintainer_of(tmp_path, "make", variants=["x64"])
    user.write({"server/main.o": "left from a build by hand"})
    user.built()
    assert user.compiled_by(lambda: None) == []
    header = {"kernel.h": HEADER.replace("3", "5")}
    assert user.compiled_by(lambda: user.patch(header)) == [("x64", "kernel"), ("x64", "main")]
    assert answer(user, "x64") == "plain 10"
    makefile = (user.upstream.folder / "Makefile").read_text().replace("-O3", "-O3 -msse4.2")
    user.patch(header | {"Makefile": makefile})
    user.build()
    assert answer(user, "x64") == "sse4.2 10"


@pytest.mark.slow
def test_cmake_sees_a_new_file_and_forgets_an_old_option(tmp_path):
    user = maintainer_of(tmp_path, "cmake", variants=["x64"], options=["-Dmore=-D__AVX2__"])
    user.built()
    assert user.compiled_by(lambda: user.write({"server/new.c": "int added;\n"})) == [("x64", "new")]
    assert answer(user, "x64") == "avx2 6"
    user.recipe["options"] = []
    user.built()
    assert answer(user, "x64") == "plain 6"


@pytest.mark.slow
def test_options_name_features_and_other_sources(tmp_path):
    text = "{variant}-{avx2}-{SSE4_2}-{avx512vbmi}-{dotprod}"
    user = maintainer_of(tmp_path, "make", options=[f"more=-DTEXT={text} -I{{sources.engine}}/deep"])
    user.pin = user.source["rev"] = user.upstream.commit({"deep/quote.h": "#define Q(x) #x\n#define QUOTE(x) Q(x)\n"})
    user.write({"server/main.c": '#include <stdio.h>\n#include "quote.h"\nint main(void) { puts(QUOTE(TEXT)); }\n'})
    user.built("--variants", "sse42,icelake,neon", "--jobs", 1, "--build-dir", "out")
    built = {path.parts[-3]: path.read_bytes() for path in user.folder.glob("out/*/bin/server")}
    assert built.keys() == {"sse42", "icelake"}
    assert b"sse42-OFF-ON-OFF-OFF" in built["sse42"] and b"icelake-ON-ON-ON-OFF" in built["icelake"]


def test_a_failed_build_shows_the_error_and_its_variant_and_leaves_no_package(tmp_path):
    user = maintainer_of(tmp_path, "scons")
    user.write({"server/other.c": "#ifdef __AVX2__\nint other = undeclared_name;\n#endif\n"})
    result = user.build("--release")
    assert result.returncode == 1 and "error: engine does not build for haswell." in result.stderr
    assert "server/other.c:2:13: error:" in result.stderr and "undeclared_name" in result.stderr
    assert not (user.folder / "dist").exists()


@pytest.mark.parametrize("system", ["scons", slow("cmake")])
def test_march_native_fails_the_audit_with_the_function_named(tmp_path, system):
    assert cpus.SANDYBRIDGE in cpus.running_here(cpus.X86)
    user = maintainer_of(tmp_path, system, variants=["x64"])
    user.recipe["options"] = ["-D" * (system == "cmake") + "more=-march=native"]
    result = user.build("--release")
    assert result.returncode == 1 and "the audit failed" in result.stderr
    assert "libkernel.so: scale uses AVX" in result.stderr and "which x64 lacks" in result.stderr
    assert not (user.folder / "dist").exists()


@pytest.mark.slow
def test_the_manifest_allows_code_that_asks_the_cpu_and_limits_the_cxx_library(tmp_path):
    user = maintainer_of(tmp_path, "make", variants=["x86-64-v3", "x64", "haswell"], glibcxx="3.4.20")
    fast = '__attribute__((target("avx2"))) void add(float *x) { for (int i = 0; i < 64; i++) x[i] += 1; }'
    source = f"#include <string>\nnamespace fast {{ {fast} }}\nint main(int, char **v) {{ return std::stoi(*v); }}\n"
    user.write({"server/a.cpp": source})
    user.patch({"Makefile": "bin/server:\n\tmkdir bin && $(CXX) -O3 server/a.cpp -o $@\n"})
    errors = user.build("--variants", "x64").stderr
    assert "build/x64/bin/server: fast::add(float*) uses AVX" in errors and "newer than 3.4.20" in errors
    user.recipe |= {"allow": ["fast::add", "stale"], "glibcxx": None}
    result = user.built()
    assert "'stale' in the allow list" in result.stderr and "'fast::add'" not in result.stderr
    assert re.findall(r"(\S+) passes", result.stdout) == ["x64", "x86-64-v3", "haswell"]


@pytest.mark.slow
def test_the_users_flags_count_but_for_a_cpu(tmp_path):
    user = maintainer_of(tmp_path, "make", variants=["x64"])
    result = user.built("--verbose", env={"CFLAGS": "-march=native -D__SSE4_2__", "LDFLAGS": "-Wl,-rpath,'/a $b'"})
    assert "warning: -march=native is ignored" in result.stderr and "[x64] variant_cc " in result.stderr
    assert answer(user, "x64") == "sse4.2 6" and b"$ORIGIN:/a $b\0" in (tmp_path / "build/x64/bin/server").read_bytes()


@pytest.mark.slow
def test_a_build_that_ignores_our_compilers_is_refused_unless_it_takes_the_flags(tmp_path):
    user = maintainer_of(tmp_path, "make", variants=["sse42"], programs=["server/app"])
    user.patch({"Makefile": "server/app:\n\tgcc $(more) -I. kernel.c server/main.c -o $@\n"})
    result = user.build()
    assert result.returncode == 1 and "did not compile with CC or CXX" in result.stderr
    user.recipe |= {"options": ["more={flags}"], "programs": ["app"]}
    assert "lists app, which the build did not make in build/sse42. Did you mean server/app?" in user.build().stderr
    assert output_of(tmp_path / "build/sse42/server/app") == "sse4.2 6"


@pytest.mark.slow
def test_ccache_serves_a_build_from_clean(tmp_path):
    user, cache = maintainer_of(tmp_path, "make"), {"CCACHE_DIR": tmp_path / "cache"}
    for _ in range(2):
        shutil.rmtree(tmp_path / "build", ignore_errors=True)
        user.built("--ccache", env=cache)
    counts = dict(line.split() for line in output_of(find_tool("ccache"), "--print-stats", env=cache).splitlines())
    assert (counts["cache_miss"], counts["direct_cache_hit"]) == ("6", "6")
    assert answer(user, "x64") == "plain 6"


@pytest.mark.slow
def test_zig_builds_for_an_old_glibc(tmp_path):
    user = maintainer_of(tmp_path / "user", "make", variants=["x64"], glibc="2.17")
    assert "needs glibc 2." in user.build().stderr
    user.built("--release", "--target", "x86_64-linux-gnu.2.17")
    package = user.unpacked(tmp_path / "moved")
    for path in package.rglob("server"):
        versions = re.findall(r"GLIBC_2\.(\d+)", output_of(find_tool("readelf"), "--version-info", path))
        assert max(map(int, versions)) <= 17
    assert output_of(package / "bin/server") == "plain 6"


@pytest.mark.slow
def test_a_package_for_arm_chooses_by_hardware_capabilities(tmp_path):
    """qemu hands a program that it is asked to start to this machine, so scripts stand in for the builds."""
    user = maintainer_of(tmp_path / "user", "cmake", variants=["x64", "neon", "dotprod"])
    user.built("--release", "--target", "linux-aarch64")
    package = user.unpacked(tmp_path / "moved")
    for variant, level in ((cpus.NEON, "plain"), (cpus.DOTPROD, "dotprod")):
        qemu, program = emulator(variant.emulated_as, "aarch64"), package / "variants" / variant.name / "bin/server"
        assert output_of(*qemu, program) == f"{level} 6"
        program.write_text(f"#!/bin/sh\necho {variant.name}\n")
    for cpu, name in {"cortex-a53": "neon", "cortex-a76": "dotprod", "max": "dotprod"}.items():
        assert output_of(*emulator(cpu, "aarch64"), package / "bin/server") == f"{name}\n"


@pytest.mark.slow
def test_cuda_and_sycl_get_the_variants_flags(tmp_path):
    from tests.support.gpus import gpu_options

    compilers = dict(option.split("=") for option in gpu_options() if option.startswith(("NVCC", "SYCLCXX")))
    user = maintainer_of(tmp_path, "make", variants=["haswell"], folder="server", programs=["cuda", "sycl"])
    source = "#if !defined(__AVX2__) && !defined({})\n#error\n#endif\nint main() {{ return {}; }}\n"
    rules = "all:\n\t$(NVCC) a.cu -o cuda\n\t$(SYCLCXX) b.cpp -o sycl\n"
    files = {"a.cu": source.format("__CUDA_ARCH__", "OWN"), "Makefile": rules}
    files["b.cpp"] = source.format("__SYCL_DEVICE_ONLY__", "OWN + SYCL_LANGUAGE_VERSION")
    user.write({f"server/{name}": text for name, text in files.items()})
    user.built(env=compilers | {"NVCCFLAGS": "-DOWN=3 -Wall -fno-strict-aliasing", "SYCLFLAGS": "-DOWN=4"})
    assert run(tmp_path / "build/haswell/server/cuda").returncode == 3


@pytest.mark.slow
def test_variants_build_side_by_side_and_end_with_the_command(tmp_path):
    user = maintainer_of(tmp_path, "make", options=["name={variant}"])
    user.patch({"Makefile": "all:\n\techo $$$$ >../$(name).tmp && mv ../$(name).tmp ../$(name).pid && exec sleep 60\n"})
    user.write_manifest()
    with subprocess.Popen([*GGSMITH, "build", "-j", "2"], cwd=tmp_path) as first:
        while len(files := list(tmp_path.glob("build/*.pid"))) < 2:
            assert first.poll() is None
            time.sleep(0.1)
        assert "another `ggsmith build` is using build" in user.build().stderr
        first.terminate()
    assert first.returncode == 128 + signal.SIGTERM
    deadline = time.monotonic() + 10
    for status in (f"/proc/{file.read_text().strip()}/cmdline" for file in files):
        while run("cat", status).stdout:
            assert time.monotonic() < deadline


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"system": "meson"}, "one of: cmake, make, scons"),
        ({"system": None}, "no `system`"),
        ({"source": "other"}, "one of: engine"),
        ({"programs": []}, "no `programs`"),
        ({"programs": "bin/server"}, 'programs = ["..."]'),
        ({"programs": ["../server"]}, "outside the build folder"),
        ({"programs": ["a/server", "b/server"]}, "same name"),
        ({"variant": ["x64"]}, "unknown key 'variant'"),
        ({"variants": ["pentium"]}, "'pentium' is not a variant"),
        ({"variants": ["neon"]}, "no variant for x86_64"),
        ({"options": ["-DA={avx3}"]}, "{avx3}"),
        ({"folder": "lost"}, "'lost', which engine lacks"),
        ({"name": "../up"}, "name = '../up'"),
        ({"glibc": "new"}, "glibc = 'new'"),
    ],
    ids=json.dumps,
)
def test_a_bad_build_table_is_refused(tmp_path, monkeypatch, recipe, cause):
    recipe = {"system": "scons", "programs": ["server"]} | recipe
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in recipe.items() if value is not None)
    (tmp_path / "my.toml").write_text('[sources.engine]\npath = "."\n[build]\n' + "".join(lines))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"^error: my\.toml: \[build\]") as refusal:
        in_process("build", "--manifest", "my.toml")
    assert cause in str(refusal.value)


def test_a_folder_that_is_not_ours_is_never_replaced(tmp_path, monkeypatch):
    user = maintainer_of(tmp_path, "scons")
    user.write({"build/x64/precious": "work"})
    user.write_manifest()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="build/x64 exists, and is not from"):
        in_process("build")
    assert snapshot(tmp_path / "build/x64") == {"precious": b"work"}
