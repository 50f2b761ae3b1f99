"""Faults of each kind, planted in other people's kind of binaries."""

import json
import random
import sys

import pytest

import ggsmith
from ggsmith._toolchain import cpus
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.marks import slow
from tests.support.variants import ARM, X86

ZIG = (sys.executable, "-m", "ziglang", "cc")


@pytest.fixture
def compile_c(tmp_path):
    def compiled(source, *flags, compiler=("cc",)):
        (tmp_path / "planted.c").write_text(source)
        output_of(*compiler, "-O2", "-fPIC", tmp_path / "planted.c", *flags, "-o", tmp_path / "planted")
        return tmp_path / "planted"

    return compiled


def planted(instruction):
    return f"""
        int innocent(int x) {{ return x + 1; }}
        __attribute__((noinline)) static void culprit(void) {{ __asm__ volatile("{instruction}"); }}
        int caller(void) {{ culprit(); return 2; }}
    """


def culprits(file, variant):
    return [each["function"] for each in ggsmith.audit(file, variant)["functions"]]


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


def test_every_name_in_the_table_is_one_that_the_decoder_gives():
    import iced_x86

    assert {name for each in cpus.named(cpus.X86).values() for name in each.instructions} <= set(
        dir(iced_x86.CpuidFeature)
    )


@pytest.mark.slow
def test_bad_input_is_refused(compile_c, tmp_path):
    file = compile_c(planted("nop"), "-shared", "-g")
    (tmp_path / "short").write_bytes(file.read_bytes()[:5000])
    (tmp_path / "empty").touch()
    output_of("objcopy", "--only-keep-debug", file, tmp_path / "symbols")
    for name, variant, cause in [
        ("planted.c", "x64", "not an ELF"),
        ("empty", "x64", "not an ELF"),
        ("short", "x64", "truncated"),
        ("symbols", "x64", "no code"),
        ("missing", "x64", "No such file"),
        (".", "x64", "not a regular file"),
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
