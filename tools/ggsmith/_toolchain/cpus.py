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
        MULTIBYTENOP PAUSE PREFETCHW CET_IBT""",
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
        return self.checked_instructions | {name for variant in self.lineage for name in variant.also.split()}


X64 = Variant("x64", emulated_as="Opteron_G1")
SSE42 = Variant("sse42", X64, "sse3 ssse3 sse4.1 sse4.2 popcnt", "CMPXCHG16B RDTSCP", "Nehalem")
SANDYBRIDGE = Variant("sandybridge", SSE42, "avx", "AES PCLMULQDQ XSAVE XSAVEOPT", "SandyBridge")
IVYBRIDGE = Variant("ivybridge", SANDYBRIDGE, also="F16C RDRAND FSGSBASE")
PILEDRIVER = Variant("piledriver", SANDYBRIDGE, also="F16C FMA BMI1 LZCNT SSE4A FMA4 XOP TBM")
HASWELL = Variant("haswell", IVYBRIDGE, "f16c fma avx2 bmi2", "BMI1 LZCNT MOVBE", "Haswell")
_SINCE_SKYLAKE = "ADX RDSEED XSAVEC CLFLUSHOPT CLWB PKU"
_SINCE_ICELAKE = "SHA GFNI VAES VPCLMULQDQ RDPID"
ALDERLAKE = Variant("alderlake", HASWELL, "avxvnni", f"{_SINCE_SKYLAKE} {_SINCE_ICELAKE} MOVDIRI MOVDIR64B WAITPKG")
SKYLAKEX = Variant("skylakex", HASWELL, "avx512f avx512dq avx512bw avx512vl", f"{_SINCE_SKYLAKE} AVX512CD")
CANNONLAKE = Variant("cannonlake", SKYLAKEX, also="AVX512_VBMI AVX512_IFMA SHA")
CASCADELAKE = Variant("cascadelake", SKYLAKEX, "avx512vnni")
COOPERLAKE = Variant("cooperlake", CASCADELAKE, also="AVX512_BF16")
ICELAKE = Variant(
    "icelake", CASCADELAKE, also=f"{_SINCE_ICELAKE} AVX512_VBMI AVX512_VBMI2 AVX512_IFMA AVX512_BITALG AVX512_VPOPCNTDQ"
)
ZEN4 = Variant("zen4", ICELAKE, also="AVX512_BF16 SSE4A")
SAPPHIRERAPIDS = Variant(
    "sapphirerapids",
    ICELAKE,
    also="AVX512_BF16 AVX512_FP16 AVX_VNNI AMX_TILE AMX_INT8 AMX_BF16 MOVDIRI MOVDIR64B WAITPKG",
)

NEON = Variant("neon", emulated_as="cortex-a53", arch=ARM)
DOTPROD = Variant("dotprod", NEON, "crc lse rdm dotprod", emulated_as="cortex-a76", arch=ARM)
I8MM = Variant("i8mm", DOTPROD, "i8mm", emulated_as="max", arch=ARM)

# The loader prefers later ones.
VARIANTS = (
    *(X64, SSE42, SANDYBRIDGE, IVYBRIDGE, PILEDRIVER, HASWELL, ALDERLAKE),
    *(SKYLAKEX, CANNONLAKE, CASCADELAKE, COOPERLAKE, ICELAKE, ZEN4, SAPPHIRERAPIDS),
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
