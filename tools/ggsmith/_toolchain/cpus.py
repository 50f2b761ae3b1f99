"""The CPU variants. Compiler flags, the loader's check, the audit's allowed set and the emulator's model derive from
these rows. The build reads them before anything is installed, so this file needs only the standard library."""

import platform
from dataclasses import dataclass
from pathlib import Path

X86, ARM = "x86_64", "aarch64"

AVX_STATE, AVX512_STATE = 0x06, 0xE6  # the bits of XCR0 by which the OS says that it saves those registers


@dataclass(frozen=True)
class Feature:
    name: str  # gcc's
    kernel_name: str  # in /proc/cpuinfo
    decoder_name: str  # iced-x86's or Capstone's
    probe: tuple[object, ...]  # the arguments of has() in native/runtime/processor.c


FEATURES = {
    X86: (
        Feature("sse3", "pni", "SSE3", (1, 0, "ECX", 0, 0)),
        Feature("ssse3", "ssse3", "SSSE3", (1, 0, "ECX", 9, 0)),
        Feature("sse4.1", "sse4_1", "SSE4_1", (1, 0, "ECX", 19, 0)),
        Feature("sse4.2", "sse4_2", "SSE4_2", (1, 0, "ECX", 20, 0)),
        Feature("popcnt", "popcnt", "POPCNT", (1, 0, "ECX", 23, 0)),
        Feature("avx", "avx", "AVX", (1, 0, "ECX", 28, AVX_STATE)),
        Feature("f16c", "f16c", "F16C", (1, 0, "ECX", 29, AVX_STATE)),
        Feature("fma", "fma", "FMA", (1, 0, "ECX", 12, AVX_STATE)),
        Feature("avx2", "avx2", "AVX2", (7, 0, "EBX", 5, AVX_STATE)),
        Feature("bmi2", "bmi2", "BMI2", (7, 0, "EBX", 8, 0)),
        Feature("avxvnni", "avx_vnni", "AVX_VNNI", (7, 1, "EAX", 4, AVX_STATE)),
        Feature("avx512f", "avx512f", "AVX512F", (7, 0, "EBX", 16, AVX512_STATE)),
        Feature("avx512dq", "avx512dq", "AVX512DQ", (7, 0, "EBX", 17, AVX512_STATE)),
        Feature("avx512bw", "avx512bw", "AVX512BW", (7, 0, "EBX", 30, AVX512_STATE)),
        Feature("avx512vl", "avx512vl", "AVX512VL", (7, 0, "EBX", 31, AVX512_STATE)),
        Feature("avx512vnni", "avx512_vnni", "AVX512_VNNI", (7, 0, "ECX", 11, AVX512_STATE)),
    ),
    ARM: (
        Feature("crc", "crc32", "CRC", ("AT_HWCAP", 7, '"armv8_crc32"')),
        Feature("lse", "atomics", "LSE", ("AT_HWCAP", 8, '"arm.FEAT_LSE"')),
        Feature("rdm", "asimdrdm", "RDM", ("AT_HWCAP", 12, '"arm.FEAT_RDM"')),
        Feature("dotprod", "asimddp", "DotProd", ("AT_HWCAP", 20, '"arm.FEAT_DotProd"')),
        Feature("i8mm", "i8mm", "MatMulInt8", ("AT_HWCAP2", 13, '"arm.FEAT_I8MM"')),
    ),
}

# What every CPU of the architecture runs. The last x86 line is run as no-ops by CPUs from before it.
_BASELINE_INSTRUCTIONS = {
    X86: """INTEL8086 INTEL186 INTEL286 INTEL386 INTEL486 X64 FPU FPU287 FPU387 CMOV CX8 CPUID TSC SYSCALL CLFSH FXSR
        MMX SSE SSE2
        MULTIBYTENOP PAUSE PREFETCHW CET_IBT CLDEMOTE""",
    ARM: "FPARMv8 NEON",
}


@dataclass(frozen=True)
class Variant:
    """A CPU by name. One that adds nothing for the kernels shares the library of the one that it extends."""

    name: str
    extends: "Variant | None" = None
    adds: str = ""  # features that the kernels are compiled for, and the loader checks
    also: str = ""  # what else the CPU has, by the decoder's names: other projects' binaries may use it
    emulated_as: str | None = None  # qemu's name for the oldest CPU that runs it; None if qemu lacks its instructions
    arch: str = X86
    lacks: str = ""  # what the one that it extends has and it has not, by the decoder's names
    march: str | None = None  # the compilers' name for the CPU, whose features a test holds this row to
    year: int | None = None  # of its first chips; None for a level of the psABI, which is no CPU

    @property
    def lineage(self) -> list["Variant"]:
        return [*(self.extends.lineage if self.extends else []), self]

    @property
    def features(self) -> list[Feature]:
        names = {name for variant in self.lineage for name in variant.adds.split()}
        return [feature for feature in FEATURES[self.arch] if feature.name in names]

    @property
    def library(self) -> "Variant":
        return self.extends.library if self.extends and not self.adds else self

    @property
    def checked_instructions(self) -> set[str]:
        """What the loader makes sure of, and so all that our own binaries may hold."""
        return {*_BASELINE_INSTRUCTIONS[self.arch].split(), *(feature.decoder_name for feature in self.features)}

    @property
    def instructions(self) -> set[str]:
        """All that the CPU has."""
        inherited = self.extends.instructions if self.extends else set()
        return (inherited | self.checked_instructions | set(self.also.split())) - set(self.lacks.split())


_SINCE_SKYLAKE = "AES ADX RDSEED XSAVEC XSAVES CLFLUSHOPT CLWB PKU"  # some earlier chips were sold without AES
_SINCE_ICELAKE = "SHA GFNI VAES VPCLMULQDQ RDPID PCONFIG"
_ICELAKE_AVX512 = "AVX512_VBMI AVX512_VBMI2 AVX512_IFMA AVX512_BITALG AVX512_VPOPCNTDQ"
_SINCE_ALDERLAKE = "MOVDIRI MOVDIR64B WAITPKG SERIALIZE PTWRITE"
_SAPPHIRERAPIDS_OWN = "AVX512_BF16 AVX512_FP16 AVX_VNNI AMX_TILE AMX_INT8 AMX_BF16 ENQCMD TSXLDTRK UINTR"

X64 = Variant("x64", emulated_as="Opteron_G1", march="x86-64", year=2003)
SSE42 = Variant(
    "sse42",
    X64,
    "sse3 ssse3 sse4.1 sse4.2 popcnt",
    "CMPXCHG16B RDTSCP",
    "Nehalem",
    march="nehalem",
    year=2008,
)
SANDYBRIDGE = Variant(
    "sandybridge", SSE42, "avx", "PCLMULQDQ XSAVE XSAVEOPT", "SandyBridge", march="sandybridge", year=2011
)
IVYBRIDGE = Variant("ivybridge", SANDYBRIDGE, also="F16C RDRAND FSGSBASE", march="ivybridge", year=2012)
PILEDRIVER = Variant(
    "piledriver",
    SANDYBRIDGE,
    also="AES F16C FMA BMI1 LZCNT SSE4A FMA4 XOP TBM LWP",
    lacks="XSAVEOPT",
    march="bdver2",
    year=2012,
)
HASWELL = Variant("haswell", IVYBRIDGE, "f16c fma avx2 bmi2", "BMI1 LZCNT MOVBE", "Haswell", march="haswell", year=2013)
ALDERLAKE = Variant(
    "alderlake",
    HASWELL,
    "avxvnni",
    f"{_SINCE_SKYLAKE} {_SINCE_ICELAKE} {_SINCE_ALDERLAKE} HRESET KL AESKLE WIDE_KL",
    march="alderlake",
    year=2021,
)
SKYLAKEX = Variant(
    "skylakex",
    HASWELL,
    "avx512f avx512dq avx512bw avx512vl",
    f"{_SINCE_SKYLAKE} AVX512CD",
    march="skylake-avx512",
    year=2017,
)
CANNONLAKE = Variant(
    "cannonlake", SKYLAKEX, also="AVX512_VBMI AVX512_IFMA SHA", lacks="CLWB", march="cannonlake", year=2018
)
CASCADELAKE = Variant("cascadelake", SKYLAKEX, "avx512vnni", march="cascadelake", year=2019)
COOPERLAKE = Variant("cooperlake", CASCADELAKE, also="AVX512_BF16", march="cooperlake", year=2020)
ICELAKE = Variant(
    "icelake", CASCADELAKE, also=f"{_SINCE_ICELAKE} {_ICELAKE_AVX512} WBNOINVD", march="icelake-server", year=2019
)
ZEN4 = Variant(
    "zen4", ICELAKE, also="AVX512_BF16 SSE4A CLZERO MONITORX RDPRU", lacks="PCONFIG", march="znver4", year=2022
)
SAPPHIRERAPIDS = Variant(
    "sapphirerapids", ICELAKE, also=f"{_SINCE_ALDERLAKE} {_SAPPHIRERAPIDS_OWN}", march="sapphirerapids", year=2023
)

_IN_NO_LEVEL = f"RDTSCP PCLMULQDQ XSAVEOPT RDRAND FSGSBASE {_SINCE_SKYLAKE}"
LEVELS = {
    number: Variant(f"x86-64-v{number}", cpu, lacks=_IN_NO_LEVEL, march=f"x86-64-v{number}")
    for number, cpu in ((2, SSE42), (3, HASWELL), (4, SKYLAKEX))
}

NEON = Variant("neon", emulated_as="cortex-a53", arch=ARM, year=2012)
DOTPROD = Variant("dotprod", NEON, "crc lse rdm dotprod", emulated_as="cortex-a76", arch=ARM, year=2018)
I8MM = Variant("i8mm", DOTPROD, "i8mm", emulated_as="max", arch=ARM, year=2021)

# The loader prefers later ones.
VARIANTS = (
    *(X64, SSE42, SANDYBRIDGE, IVYBRIDGE, PILEDRIVER, HASWELL, ALDERLAKE),
    *(SKYLAKEX, CANNONLAKE, CASCADELAKE, COOPERLAKE, ICELAKE, ZEN4, SAPPHIRERAPIDS),
    *LEVELS.values(),
    *(NEON, DOTPROD, I8MM),
)


def named(arch: str) -> dict[str, Variant]:
    return {variant.name: variant for variant in VARIANTS if variant.arch == arch}


def libraries(arch: str) -> list[Variant]:
    """The variants that have code of their own, from the baseline up."""
    return [variant for variant in named(arch).values() if variant.library is variant]


def running_here(arch: str) -> list[Variant]:
    """Linux lists only the features that it has turned on."""
    present = set(Path("/proc/cpuinfo").read_text("utf-8").split())
    return [variant for variant in libraries(arch) if all(each.kernel_name in present for each in variant.features)]


def find(name: str, arch: str) -> Variant:
    if name == "native" and platform.machine() == arch:
        return running_here(arch)[-1]
    if name not in named(arch):
        raise ValueError(f"{name!r} is not a variant for {arch}. Use one of: {', '.join(named(arch))}.")
    return named(arch)[name]
