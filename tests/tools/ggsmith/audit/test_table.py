"""The table of CPUs, against the features that compilers define for each."""

import re

import iced_x86
import pytest

from ggsmith._toolchain import cpus, variants
from tests.support.commands import find_tool, output_of, run
from tests.support.marks import slow
from tests.tools.ggsmith.audit.planting import ZIG

X86 = cpus.named(cpus.X86).values()

# A macro is the decoder's name but for underscores, or one of these.
SPELLINGS = {
    "BMI": "BMI1",
    "PCLMUL": "PCLMULQDQ",
    "RDRND": "RDRAND",
    "MWAITX": "MONITORX",
    "SHSTK": "CET_SS",
    "GCC_HAVE_SYNC_COMPARE_AND_SWAP_16": "CMPXCHG16B",
}
BY_LETTERS = {name.replace("_", ""): name for name in dir(iced_x86.CpuidFeature) if name.isupper()}

NO_MACRO = {"RDTSCP", "AESKLE"}
# The compilers differ among themselves: two need the OS's leave, and Sapphire Rapids was sold without the third.
DISPUTED = {"INVPCID", "CET_SS", "AVX512_VP2INTERSECT"}


def macros_of(*command):
    result = run(*command, "-dM", "-E", "-x", "c", "-", input="")
    return set(re.findall(r"^#define __(\w+?)(?:__)? 1$", result.stdout, re.MULTILINE))


@pytest.mark.parametrize("compiler", ["gcc", slow("clang"), slow("zig")])
def test_each_x86_row_has_exactly_the_compilers_features(compiler):
    compared = []
    for variant in X86:
        if compiler == "zig":
            macros = macros_of(*ZIG, "-target", "x86_64-linux-gnu", f"-mcpu={variant.march.replace('-', '_')}")
        else:
            macros = macros_of(find_tool(compiler), f"-march={variant.march}")
        if macros:  # else the CPU is newer than the compiler
            names = {SPELLINGS.get(macro) or BY_LETTERS.get(macro.replace("_", "")) for macro in macros} - {None}
            assert (names ^ variant.instructions) - cpus.X64.instructions - NO_MACRO - DISPUTED == set(), variant.name
            compared.append(variant.name)
    assert {variant.name for variant in X86} - set(compared) <= (set() if compiler == "zig" else {"zen4"})


@pytest.mark.slow
@pytest.mark.parametrize("variant", cpus.named(cpus.ARM).values(), ids=lambda variant: variant.name)
def test_each_arm_row_has_what_its_flags_turn_on(variant):
    names = {"CRC32": "CRC", "ATOMICS": "LSE", "QRDMX": "RDM", "DOTPROD": "DotProd", "MATMUL_INT8": "MatMulInt8"}
    command = [find_tool("clang"), "--target=aarch64-linux-gnu", "-dM", "-E", "-x", "c", "-"]
    baseline, own = (
        set(re.findall(r"__ARM_FEATURE_(\w+)", output_of(*command, *variants.cpu_flags(each, "clang"), input="")))
        for each in (cpus.NEON, variant)
    )
    assert {names[macro] for macro in own - baseline} == variant.instructions - cpus.NEON.instructions


def test_every_name_in_the_table_is_one_that_the_decoder_gives():
    assert {name for variant in X86 for name in (*variant.instructions, *variant.lacks.split())} <= {
        *BY_LETTERS.values()
    }
