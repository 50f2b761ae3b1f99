"""The command line, and the commands that follow from it. `scons -n` prints them."""

import re
import shlex
import sys
from dataclasses import fields

import pytest

from tests.support.commands import assert_refused, scons
from tools.engine.options import Options


@pytest.fixture
def commands(tmp_path):
    def planned(*arguments, **options):
        result = scons("-n", f"build_dir={tmp_path}/out", "variants=x64,haswell", *arguments, **options)
        assert result.returncode == 0, result.stderr
        lines = (shlex.split(line) for line in result.stdout.splitlines() if " -o " in line)
        return {words[words.index("-o") + 1].rpartition("/")[2]: words for words in lines}

    return planned


@pytest.fixture
def pretender(tmp_path):
    """A program that answers the build's questions as another compiler would. It compiles nothing."""

    def write(name, **macros):
        macros = {"__GNUC__": 4, "__VERSION__": '"1.0"', "__linux__": 1, "__x86_64__": 1} | macros
        text = "\n".join(f"#define {macro} {value}" for macro, value in macros.items())
        (tmp_path / name).write_text(f"#!{sys.executable}\nprint({text!r})\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return write


ICX = {"__clang__": 1, "__clang_major__": 21, "__INTEL_LLVM_COMPILER": 20250302}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("variants=pentium", ["pentium", "x64, sse42"]),
        ("variants=neon", ["not a variant for x86_64"]),
        ("variants=,", ["not a variant"]),
        ("variants=native target=linux-aarch64", ["native", "neon, dotprod, i8mm"]),
        ("varients=x64", ["Did you mean variants?", "scons -h"]),
        ("cflags=-O2", ["Did you mean CFLAGS?"]),
        ("relaese", ["Did you mean release?"]),
        ("debug=maybe", ["debug=1"]),
        ('CFLAGS=-D"A', ["CFLAGS", "Quote"]),
        ("target=plan9", ["plan9", "windows-x86_64"]),
        ("target=linux-aarch64 CC=gcc", ["does not build for linux-aarch64", "Unset CC"]),
        ("CC=no-such-cc", ["no-such-cc", "Install gcc or clang"]),
        ("CC=true", ["does not work as a compiler"]),
        ("CXX=no-such-c++ header-cxx", ["no-such-c++", "CXX="]),
        ("NVCC=no-such-nvcc header-cuda", ["no-such-nvcc", "CUDA toolkit"]),
        ("SYCLCXX=no-such-icpx header-sycl", ["no-such-icpx", "DPC++"]),
        ("NVCC=no-such-nvcc cuda=1", ["no-such-nvcc", "CUDA toolkit"]),
        ("NVCC=true CXX=cc cuda=1", ["does not work as a CUDA compiler"]),
        ("SYCLCXX=no-such-icpx sycl=1", ["no-such-icpx", "DPC++"]),
        ("cuda=1 static=1", ["static"]),
        ("sycl=1 target=macos-arm64", ["Linux"]),
        ("patches=profiller", ["profiller", "step-profiler"]),
        ("static=1 sanitize=address", ["static"]),
        ("release simde=1", ["simde"]),
        ("version_suffix=a/b", ["a/b", "rc1"]),
    ],
)
def test_a_bad_option_stops_the_build_with_the_remedy(arguments, words, tmp_path):
    assert_refused(scons(f"build_dir={tmp_path}", *arguments.split()), *words)


def test_an_old_compiler_stops_the_build(pretender):
    assert_refused(scons(f"CC={pretender('gcc', __GNUC__=9)}"), "too old", "gcc 11")


def test_help_explains_everything_even_with_no_compiler():
    text = scons("-h", "CC=no-such-cc").stdout
    assert all(f"\n  {option.name}=" in text for option in fields(Options))
    assert all(word in text for word in ("sapphirerapids", "macos-arm64", "step-profiler", "compile_commands.json"))


def test_each_language_gets_only_its_own_flags(commands, pretender):
    names = ("CPPFLAGS", "CFLAGS", "CXXFLAGS", "NVCCFLAGS", "SYCLFLAGS", "LDFLAGS")
    tools = [f"NVCC={pretender('nvcc')}", f"SYCLCXX={pretender('icpx', **ICX)}"]
    tools += [f"CXX={pretender('g++', __GNUC__=12)}"]
    targets = ["engine", "header-cxx", "header-cuda", "header-sycl"]
    planned = commands(*tools, *targets, env={name: f"-DFROM_{name}" for name in names})
    for output, expected in {
        "haswell-cpu-matmul.o": ["CPPFLAGS", "CFLAGS"],
        "consumer-cxx.o": ["CPPFLAGS", "CXXFLAGS"],
        "consumer-cuda.o": ["CPPFLAGS", "NVCCFLAGS"],
        "consumer-sycl.o": ["CPPFLAGS", "SYCLFLAGS"],
        "ggsmith-run": ["CFLAGS", "LDFLAGS"],
    }.items():
        assert [word.removeprefix("-DFROM_") for word in planned[output] if "FROM_" in word] == expected
        assert ("-Wstrict-prototypes" in planned[output]) == (output == "haswell-cpu-matmul.o")
    assert {"-fsycl", "-fp-model=precise"} <= set(planned["consumer-sycl.o"])
    assert "-Wlogical-op" not in planned["consumer-sycl.o"]


def test_host_flags_reach_nvcc_through_its_host_compiler(commands, pretender):
    own = "-arch=sm_80 -fmad=false -maxrregcount=64 -Wno-deprecated-gpu-targets -Werror reorder"
    given = f"NVCCFLAGS={own} -march=haswell -Wundef -Wp,-DA -Xcompiler -fno-plt -Werror"
    line = " ".join(
        commands(f"NVCC={pretender('nvcc')}", f"CXX={pretender('g++', __GNUC__=12)}", given, "header-cuda")[
            "consumer-cuda.o"
        ]
    )
    routed = ["-march=haswell", "-Wundef", "-Wp\\,-DA", "-fno-plt", "-Werror"]
    assert " ".join([own, *(f"-Xcompiler {flag}" for flag in routed)]) in line
    assert all(f"-Xcompiler {flag} " in line for flag in ("-Wall", "-fPIC", "-march=x86-64"))


def test_flags_follow_the_compiler_and_its_version(commands, pretender):
    def flags(name, **macros):
        return set(commands(f"CC={pretender(name, **macros)}", "AR=ar")["x64-cpu-matmul.o"])

    gcc_11, gcc_12 = flags("gcc", __GNUC__=11), flags("gcc", __GNUC__=12)
    clang, icx = flags("clang", __clang__=1, __clang_major__=14), flags("icx", **ICX)
    assert gcc_12 - gcc_11 == {"-Wbidi-chars=any", "-Wuse-after-free=3"}
    assert "-Wlogical-op" in gcc_11 - clang and "-Wunreachable-code-break" in clang - gcc_11
    assert icx - clang >= {"-fp-model=precise", "-Wcast-function-type-strict"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "triple", "cpu"),
    [
        ("linux-x86_64", "x86_64-linux-gnu.2.17", "x86_64"),
        ("aarch64-linux-gnu.2.28", "aarch64-linux-gnu.2.28", "generic"),
        ("x86_64-w64-mingw32", "x86_64-windows-gnu", "x86_64"),
        ("arm64-apple-darwin", "aarch64-macos", "generic"),
    ],
)
def test_zig_always_gets_a_target_and_a_cpu(commands, target, triple, cpu):
    for words in commands(f"target={target}", "variants=all").values():
        assert words[1:2] == ["cc"] and words[words.index("-target") + 1] == triple
        assert any(word.startswith(f"-mcpu={cpu}") for word in words)


def test_the_user_can_change_our_defaults_but_not_a_variants_cpu(commands):
    words = commands("CFLAGS=-O2 -march=native", "CPPFLAGS=-I/usr/local/include")["x64-cpu-matmul.o"]
    assert words.index("-O3") < words.index("-O2") and words.index("-Inative/include") < words.index(
        "-I/usr/local/include"
    )
    assert [word for word in words if "-march" in word] == ["-march=x86-64"]
    assert "warning: -march=native is ignored" in scons("-n", "CFLAGS=-march=native").stderr


def test_fast_math_reaches_neither_the_quantizers_nor_the_linker(commands):
    fast = {output for output, words in commands("fast=1").items() if "-ffast-math" in words}
    assert "haswell-cpu-attention.o" in fast
    assert all("-cpu-" in output and "quantize" not in output for output in fast)


def test_debug_keeps_what_a_debugger_needs(commands):
    words = commands("debug=1")["haswell-cpu-matmul.o"]
    assert {"-g", "-Og"} <= set(words) and "-O3" not in words


def test_hardening_can_be_left_out_or_to_the_user(commands):
    plain, own = commands("harden=0"), commands("CPPFLAGS=-D_FORTIFY_SOURCE=3")["x64-cpu-matmul.o"]
    assert not re.search("stack-|FORTIFY|relro|-pie", " ".join(plain["x64-cpu-matmul.o"] + plain["ggsmith-run"]))
    assert [word for word in own if "FORTIFY" in word] == ["-D_FORTIFY_SOURCE=3"] and "-fstack-protector-strong" in own


def test_an_old_chip_needs_an_nvcc_that_has_it(commands, pretender, tmp_path):
    (tmp_path / "libcudart_static.a").touch()

    def options(chips):
        nvcc = pretender("nvcc", CHIPS=chips, LIBRARIES=f'"-L{tmp_path}"')
        return "cuda=1", "cuda_arch=70,80", f"NVCC={nvcc}", f"CXX={pretender('g++', __GNUC__=12)}"

    planned = commands(*options("sm_50 sm_70 sm_75 sm_80"), "debug_files=1")
    assert "-gencode=arch=compute_70,code=sm_70" in planned["backend.o"]
    assert "-g1" in planned["x64-cpu-matmul.o"] and "-g1" not in planned["backend.o"]
    assert_refused(scons(f"build_dir={tmp_path}", *options("sm_75 sm_80")), "'70'", "CUDA 12", "75,80")


def test_a_version_suffix_reaches_only_the_files_that_hold_the_version(commands):
    planned = commands("version_suffix=rc1")
    changed = {name for name, words in planned.items() if re.search(r'-DGS_VERSION="[\d.]+rc1"', " ".join(words))}
    assert {"common-model-model.o", "x64-cpu-kernels.o"} <= changed and "x64-cpu-matmul.o" not in changed


def test_flags_stay_text(commands):
    planned = commands("CFLAGS='-DNOTE=\"$(a) `b`; $SOURCE\"'", "LDFLAGS=-Wl,-rpath,$ORIGIN/x")
    assert '-DNOTE="$(a) `b`; $SOURCE"' in planned["x64-cpu-matmul.o"]
    assert "-Wl,-rpath,$ORIGIN/x" in planned["libggsmith.so.1"]


def test_the_command_line_wins_over_the_environment(commands, pretender):
    clang = pretender("clang", __clang__=1, __clang_major__=14)
    assert commands(f"CC={clang}", "AR=ar", env={"CC": "no-such-cc"})["libggsmith.so.1"][0] == str(clang)
