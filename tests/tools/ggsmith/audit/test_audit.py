"""Faults of each kind, planted in other people's kind of binaries."""

import json
import os
import random
import shutil

import pytest

import ggsmith
from ggsmith._toolchain import cpus
from tests.support.commands import GGSMITH, assert_refused, find_tool, output_of, run
from tests.support.in_process import in_process
from tests.support.marks import slow
from tests.support.variants import ARM, X86
from tests.tools.ggsmith.audit.planting import ZIG, culprits, planted


def test_bmi2_in_an_avx_only_build_fails_and_names_the_function(compile_c):
    file = compile_c(
        "int sum(int a, int b) { return a + b; } long shift(long a, int n) { return a << n; }",
        "-shared",
        "-mavx",
        "-mbmi2",
    )
    result = run(*GGSMITH, "audit", file, "--variant", "sandybridge")
    assert result.returncode == 1
    assert "fault: shift uses BMI2, which sandybridge lacks: `shlx" in result.stdout and "sum uses" not in result.stdout
    assert "passes as haswell" in output_of(*GGSMITH, "audit", file, "--variant", "haswell")


@pytest.mark.parametrize(
    ("instruction", "lacks", "has"),
    [
        ("pshufb %xmm0, %xmm1", "x64", "sse42"),
        ("popcnt %eax, %eax", "x64", "sse42"),
        ("vaddps %xmm0, %xmm1, %xmm2", "sse42", "sandybridge"),
        ("vcvtph2ps %xmm0, %ymm1", "sandybridge", "ivybridge"),
        ("vfmadd231ps %ymm0, %ymm1, %ymm2", "ivybridge", "piledriver"),
        ("vpaddd %ymm0, %ymm1, %ymm2", "piledriver", "haswell"),
        ("lzcnt %eax, %eax", "ivybridge", "haswell"),
        ("vpaddd %ymm20, %ymm1, %ymm2", "alderlake", "skylakex"),
        ("{vex} vpdpbusd %ymm0, %ymm1, %ymm2", "zen4", "alderlake"),
        ("vpdpbusd %zmm0, %zmm1, %zmm2", "cannonlake", "cascadelake"),
        ("vpermb %zmm0, %zmm1, %zmm2", "cascadelake", "cannonlake"),
        ("clwb (%rax)", "cannonlake", "skylakex"),
        ("aesenc %xmm0, %xmm1", "x86-64-v4", "skylakex"),
        ("cmpxchg16b (%rax)", "x64", "x86-64-v2"),
        ("movbe (%rax), %eax", "x86-64-v2", "x86-64-v3"),
        ("vplzcntd %zmm0, %zmm1", "x86-64-v3", "x86-64-v4"),
        ("vdpbf16ps %zmm0, %zmm1, %zmm2", "icelake", "cooperlake"),
        ("tdpbssd %tmm0, %tmm1, %tmm2", "zen4", "sapphirerapids"),
        ("sdot v0.4s, v1.16b, v2.16b", "neon", "dotprod"),
        ("ldaddal w0, w1, [x2]", "neon", "dotprod"),
        ("smmla v0.4s, v1.16b, v2.16b", "dotprod", "i8mm"),
        ("add z0.s, z0.s, z0.s", "i8mm", None),
    ],
)
def test_each_extension_is_told_apart(compile_c, instruction, lacks, has):
    if lacks in cpus.named(cpus.ARM):
        flags = ["-target", "aarch64-linux-gnu", "-mcpu=neoverse_v1", "-c"]
        file = compile_c(planted(instruction), *flags, compiler=ZIG)
    else:
        file = compile_c(planted(instruction), "-shared")
    assert culprits(file, lacks) == ["culprit"]
    assert not has or culprits(file, has) == []


@pytest.mark.parametrize("name", ["sandybridge", "haswell", "skylakex", "icelake", "sapphirerapids", "alderlake"])
def test_what_gcc_writes_for_a_cpu_passes_as_that_cpu(compile_c, name):
    march = {"skylakex": "skylake-avx512", "icelake": "icelake-server"}.get(name, name)
    source = """int mix(const int *a, const char *b, int n) {
        int s = 0;
        for (int i = 0; i < n; i++) s += a[i] * b[i];
        return __builtin_bswap32(*a) + __builtin_clz(s) + __builtin_popcount(s) + (~s & n); }"""
    file = compile_c(source, "-shared", "-O3", f"-march={march}")
    assert (culprits(file, name), culprits(file, "sse42")) == ([], ["mix"])


def without_section_headers(file):
    content = bytearray(file.read_bytes())
    content[0x28:0x30], content[0x3C:0x40] = bytes(8), bytes(4)
    file.write_bytes(content)


@pytest.mark.parametrize("harder", [lambda file: None, without_section_headers])
def test_a_stripped_file_gives_the_functions_address(compile_c, harder):
    file = compile_c(planted("pdep %eax, %ebx, %ecx"), "-shared")
    (address,) = (int(line.split()[0], 16) for line in output_of("nm", file).splitlines() if "culprit" in line)
    output_of("strip", file)
    harder(file)
    report = ggsmith.audit(file, "sandybridge")
    assert [each["function"] for each in report["functions"]] == [f"function at {address:#x}"]
    assert report["exports"] == ["caller", "innocent"]


def test_an_object_with_a_section_for_each_function(compile_c):
    assert culprits(compile_c(planted("pdep %eax, %ebx, %ecx"), "-c", "-ffunction-sections"), "x64") == ["culprit"]


def test_data_and_instructions_that_any_cpu_runs_are_no_fault(compile_c):
    table = r'__asm__(".text\n.type table, @object\ntable: pdep %eax, %ebx, %ecx\n.size table, . - table");'
    constant = r'const char lookalike[] = "\xc4\xe2\x63\xf5\xc8";'
    file = compile_c(table + constant + planted("rep bsf %eax, %eax; endbr64; pause; prefetchw (%rsp)"), "-shared")
    assert ggsmith.audit(file, "x64")["faults"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "rule", "fault"),
    [
        ([], ["--glibc", "2.17"], "needs glibc 2.25"),
        slow(["-Wl,-rpath,$ORIGIN:/home/me/lib"], ["--relocatable"], "run path '/home/me/lib'"),
        slow(["-Wl,--disable-new-dtags,-rpath,lib"], ["--relocatable"], "run path 'lib'"),
        slow(
            ["-Wl,--no-as-needed", "-lgomp"], ["--libraries", "libc.so.*,libm.so.*"], "needs the library libgomp.so.1"
        ),
        slow([], ["--exports", "api_*"], "exports leaked"),
    ],
)
def test_each_linking_fault_is_reported_and_fails_under_its_rule(compile_c, flags, rule, fault):
    source = "#include <unistd.h>\nint leaked;\nint api_seed(void) { return getentropy(&leaked, 4); }"
    command = [*GGSMITH, "audit", compile_c(source, "-shared", *flags), "--variant", "x64"]
    assert fault.split()[-1].strip("'") in output_of(*command)
    result = run(*command, *rule, "--json")
    (found,) = json.loads(result.stdout)["faults"]
    assert result.returncode == 1 and fault in found


@pytest.mark.parametrize("variant", X86[1:] + ARM[1:], ids=lambda variant: variant.name)
def test_each_variants_products_use_instructions_that_the_one_below_lacks(release, variant):
    tree = release(f"linux-{variant.arch}")
    report = ggsmith.audit(tree / f"lib/libggsmith-{variant.name}.so", variant.extends.library.name)
    hallmark = {"sse42": "SSSE3", "sandybridge": "AVX", "haswell": "AVX2", "skylakex": "AVX512BW"}
    wanted = hallmark.get(variant.name, variant.features[-1].decoder_name)
    assert sum(each["count"] for each in report["functions"] if wanted in each["features"]) > 300  # a tile has 64


@pytest.mark.slow
def test_bad_input_is_refused(compile_c, tmp_path):
    file = compile_c(planted("nop"), "-shared", "-g")
    (tmp_path / "short").write_bytes(file.read_bytes()[:5000])
    (tmp_path / "empty").touch()
    (tmp_path / "nothing").mkdir()
    os.mkfifo(tmp_path / "pipe")
    output_of("objcopy", "--only-keep-debug", file, tmp_path / "symbols")
    for name, variant, cause in [
        ("planted.c", "x64", "not an ELF"),
        ("empty", "x64", "not an ELF"),
        ("short", "x64", "truncated"),
        ("symbols", "x64", "no code"),
        ("missing", "x64", "No such file"),
        ("pipe", "x64", "not a regular file"),
        ("nothing", "x64", "no binary"),
        ("planted", "neon", "is for x86_64"),
    ]:
        assert_refused(run(*GGSMITH, "audit", tmp_path / name, "--variant", variant), tmp_path / name, cause)
    assert_refused(run(*GGSMITH, "audit", file, "--variant", "pentium"), "pentium", "sandybridge")
    assert_refused(run(*GGSMITH, "audit", file, "--variant", "x64", "--glibc", "old"), "2.17")


def test_a_damaged_file_gives_a_report_or_a_refusal(compile_c):
    file = compile_c(planted("nop"), "-shared", "-Wl,-z,noseparate-code,-z,norelro,-rpath,$ORIGIN")
    original, generator, refused = file.read_bytes(), random.Random(3), 0
    for _ in range(600):
        content = bytearray(original)
        for _ in range(8):
            content[generator.randrange(generator.choice([600, len(content)]))] = generator.randrange(256)
        file.write_bytes(content)
        try:
            json.dumps(ggsmith.audit(file, "x64"))
        except ggsmith.Error:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize(
    ("instructions", "oldest", "level"),
    [
        ("nop", "x64", "x86-64"),
        ("vaddps %xmm0, %xmm1, %xmm2", "sandybridge", "x86-64-v3"),
        ("adcx %eax, %ebx", "skylakex", None),  # though alderlake comes first in the table
        ("vpermb %zmm0, %zmm1, %zmm2; clwb (%rax)", "icelake", None),
        ("vprotd $1, %xmm0, %xmm1; vpaddd %ymm0, %ymm1, %ymm2", None, None),
    ],
)
def test_without_a_variant_the_oldest_cpu_is_named(compile_c, instructions, oldest, level):
    report = ggsmith.audit(compile_c(planted(instructions), "-c"))
    assert (report["variant"], report["oldest"], report["level"]) == (None, oldest, level)
    assert bool(report["faults"]) == (oldest is None)


def test_the_unwinder_of_a_static_libgcc_is_no_fault(compile_c):
    source = "int _Unwind_RaiseException(void *); int raise_it(void *e) { return _Unwind_RaiseException(e); }"
    file = compile_c(source, "-shared", "-static-libgcc", "-s")
    assert "incssp" in output_of("objdump", "-d", file)
    assert ggsmith.audit(file, "x64")["faults"] == []


@pytest.mark.slow
def test_a_stripped_files_atomics_that_ask_the_cpu_are_no_fault(compile_c):
    source = "int add(int *p) { return __atomic_fetch_add(p, 1, __ATOMIC_SEQ_CST); }"
    file = compile_c(source, "-shared", "-s", "-target", "aarch64-linux-gnu", "-moutline-atomics", compiler=ZIG)
    assert bytes.fromhex("2000e0b8") in file.read_bytes()  # ldaddal w0, w0, [x1]
    assert ggsmith.audit(file)["oldest"] == "neon"


@pytest.mark.parametrize("compiler", ["gcc", slow("clang")])
def test_lto_bytecode_is_refused_alone_and_fails_in_a_library(compile_c, tmp_path, compiler):
    source, ordinary = planted("pdep %eax, %ebx, %ecx"), compile_c("int f;", "-c").rename(tmp_path / "plain.o")
    file = compile_c(source, "-c", "-flto", compiler=[find_tool(compiler)])
    with pytest.raises(ggsmith.Error, match="LTO bytecode"):
        ggsmith.audit(file, "x64")
    output_of("ar", "qcS", tmp_path / "lib.a", ordinary, file)
    (fault,) = ggsmith.audit(tmp_path / "lib.a", "x64")["faults"]
    assert "lib.a(planted) holds LTO bytecode" in fault
    assert culprits(compile_c(source, "-c", "-flto", "-ffat-lto-objects"), "x64") == ["culprit"]


@pytest.mark.parametrize("harder", [lambda file: None, without_section_headers])
def test_a_note_that_demands_a_level_counts_as_its_instructions(compile_c, harder):
    file = compile_c(planted("nop"), "-shared", "-Wl,-z,x86-64-v3")
    harder(file)
    assert ggsmith.audit(file, "piledriver")["faults"] == [
        "has an ELF note that demands x86-64-v3, which piledriver lacks"
    ]
    report = ggsmith.audit(file, "haswell")
    assert (report["faults"], report["oldest"], report["level"]) == ([], "haswell", "x86-64-v3")


def test_a_note_of_what_was_only_used_demands_nothing(compile_c):
    file = compile_c(planted("pdep %eax, %ebx, %ecx"), "-c", "-Wa,-mx86-used-note=yes")
    assert "ISA used: x86-64-v3" in output_of("readelf", "-n", file)
    assert ggsmith.audit(file, "x64", allow="culprit")["faults"] == []


def mangled(*symbols):
    return "".join(
        f'void f{i}(void) __asm__("{symbol}"); void f{i}(void) {{ __asm__("pdep %eax, %ebx, %ecx"); }}\n'
        for i, symbol in enumerate(symbols)
    )


def test_the_allow_list_takes_a_function_in_any_spelling_or_a_file(compile_c, tmp_path):
    file = compile_c(mangled("_ZN4fast3dotEii", "_ZN4fast3dotEii.cold", "_ZN4fastixEi", "slip"), "-c")
    for pattern in ("_ZN4fast3dotEii", "fast::dot(int, int)", "fast::dot", "*::d?t*"):
        report = json.loads(in_process("audit", file, "--allow", f"{pattern},fast::operator[](int)", "--json"))
        assert ([each["function"] for each in report["functions"]], report["allowed"]) == (["slip"], 3)

    (tmp_path / "list").write_bytes(b"\xef\xbb\xbffast::*  # asks first\r\n\r\n# a comment\r\nslip\r\nstale\r\n")
    printed = in_process("audit", file, "--variant", "x64", "--allow-file", tmp_path / "list")
    assert "passes as x64" in printed and printed.count("note:") == 1 and "note: 'stale'" in printed
    assert ggsmith.audit(file, allow="plant*")["oldest"] == "x64"


def test_the_report_sums_up_by_feature_and_lists_all_only_on_request(compile_c):
    file = compile_c(mangled(*(f"_ZN4fast3f{i}Ei" for i in range(10, 50))), "-shared", "-Wl,-rpath,/lib")
    command = [*GGSMITH, "audit", file, "--variant", "x64", "--relocatable"]
    short = run(*command).stdout
    assert ["BMI2", "haswell", "40", "40", "fast::f10(int)"] in map(str.split, short.splitlines())
    assert short.count("uses BMI2") == 10 and "and 30 more" in short and "run path '/lib'" in short
    assert short.endswith("fails as x64: 41 faults\n")
    assert in_process("audit", file, "--verbose").count("(int) uses BMI2") == 40
    assert "uses BMI2" not in in_process("audit", file)


@pytest.mark.slow
def test_the_cxx_librarys_versions_have_limits_unless_it_is_shipped(compile_c, tmp_path):
    source = """#include <random>
        unsigned draw(int *p) { delete p; return std::random_device(std::string("default"))(); }"""
    flags, cxx = ["-shared", "-Wl,-rpath,$ORIGIN"], [find_tool("g++")]
    file = compile_c(source, *flags, compiler=cxx)
    assert all(name in output_of("readelf", "-V", file) for name in ("GLIBCXX_3.4.21", "CXXABI_1.3.9"))
    result = run(*GGSMITH, "audit", file, "--glibcxx", "3.4.9", "--cxxabi", "CXXABI_1.3.7", "--json")
    assert json.loads(result.stdout)["faults"] == [
        "needs GLIBCXX 3.4.21, which is newer than 3.4.9",
        "needs CXXABI 1.3.9, which is newer than 1.3.7",
    ]
    assert ggsmith.audit(file, glibcxx="3.4.21", cxxabi="1.3.9")["faults"] == []

    shutil.copy(output_of(*cxx, "-print-file-name=libstdc++.so.6").strip(), tmp_path)
    assert ggsmith.audit(file, glibcxx="3.4.9", cxxabi="1.3.7")["faults"] == []
    static = compile_c(source, "-shared", "-static-libstdc++", "-static-libgcc", compiler=cxx)
    assert "rdseed" in output_of("objdump", "-d", static) and ggsmith.audit(static, "x64")["faults"] == []
