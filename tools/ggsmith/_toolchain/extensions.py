"""How to ask the compiler and the CPU for what a variant has beyond the features of our own kernels.

Another project's build for a variant may use all of it. cpus.py says which CPU has what.
"""

from . import cpus, variants
from .cpus import AVX512_STATE, AVX_STATE, Feature, Variant

_AMX_STATE = 0x60000
_EXTENDED = 0x80000001

# These speed up arithmetic, so a project's build for a CPU that has them gets their flags.
_COMPILED = (
    Feature("cx16", "cx16", "CMPXCHG16B", (1, 0, "ECX", 13, 0)),
    Feature("bmi", "bmi1", "BMI1", (7, 0, "EBX", 3, 0)),
    Feature("lzcnt", "abm", "LZCNT", (_EXTENDED, 0, "ECX", 5, 0)),
    Feature("movbe", "movbe", "MOVBE", (1, 0, "ECX", 22, 0)),
    Feature("gfni", "gfni", "GFNI", (7, 0, "ECX", 8, 0)),
    Feature("avx512cd", "avx512cd", "AVX512CD", (7, 0, "EBX", 28, AVX512_STATE)),
    Feature("avx512ifma", "avx512ifma", "AVX512_IFMA", (7, 0, "EBX", 21, AVX512_STATE)),
    Feature("avx512vbmi", "avx512vbmi", "AVX512_VBMI", (7, 0, "ECX", 1, AVX512_STATE)),
    Feature("avx512vbmi2", "avx512_vbmi2", "AVX512_VBMI2", (7, 0, "ECX", 6, AVX512_STATE)),
    Feature("avx512bitalg", "avx512_bitalg", "AVX512_BITALG", (7, 0, "ECX", 12, AVX512_STATE)),
    Feature("avx512vpopcntdq", "avx512_vpopcntdq", "AVX512_VPOPCNTDQ", (7, 0, "ECX", 14, AVX512_STATE)),
    Feature("avx512bf16", "avx512_bf16", "AVX512_BF16", (7, 1, "EAX", 5, AVX512_STATE)),
    Feature("amx-tile", "amx_tile", "AMX_TILE", (7, 0, "EDX", 24, _AMX_STATE)),
    Feature("amx-int8", "amx_int8", "AMX_INT8", (7, 0, "EDX", 25, _AMX_STATE)),
    Feature("amx-bf16", "amx_bf16", "AMX_BF16", (7, 0, "EDX", 22, _AMX_STATE)),
)

# Virtual machines and cheaper models often hide these. A project asks for them itself, and a launcher looks for one
# only if the build holds its instructions.
_ON_REQUEST = (
    Feature("aes", "aes", "AES", (1, 0, "ECX", 25, 0)),
    Feature("pclmul", "pclmulqdq", "PCLMULQDQ", (1, 0, "ECX", 1, 0)),
    Feature("vaes", "vaes", "VAES", (7, 0, "ECX", 9, AVX_STATE)),
    Feature("vpclmulqdq", "vpclmulqdq", "VPCLMULQDQ", (7, 0, "ECX", 10, AVX_STATE)),
    Feature("sha", "sha_ni", "SHA", (7, 0, "EBX", 29, 0)),
    Feature("adx", "adx", "ADX", (7, 0, "EBX", 19, 0)),
    Feature("rdrnd", "rdrand", "RDRAND", (1, 0, "ECX", 30, 0)),
    Feature("rdseed", "rdseed", "RDSEED", (7, 0, "EBX", 18, 0)),
    Feature("rdtscp", "rdtscp", "RDTSCP", (_EXTENDED, 0, "EDX", 27, 0)),
    Feature("rdpid", "rdpid", "RDPID", (7, 0, "ECX", 22, 0)),
    Feature("fsgsbase", "fsgsbase", "FSGSBASE", (7, 0, "EBX", 0, 0)),
    Feature("xsave", "xsave", "XSAVE", (1, 0, "ECX", 26, 0)),
    Feature("xsaveopt", "xsaveopt", "XSAVEOPT", (13, 1, "EAX", 0, 0)),
    Feature("xsavec", "xsavec", "XSAVEC", (13, 1, "EAX", 1, 0)),
    Feature("clflushopt", "clflushopt", "CLFLUSHOPT", (7, 0, "EBX", 23, 0)),
    Feature("clwb", "clwb", "CLWB", (7, 0, "EBX", 24, 0)),
    Feature("pku", "pku", "PKU", (7, 0, "ECX", 3, 0)),
    Feature("waitpkg", "waitpkg", "WAITPKG", (7, 0, "ECX", 5, 0)),
    Feature("movdiri", "movdiri", "MOVDIRI", (7, 0, "ECX", 27, 0)),
    Feature("movdir64b", "movdir64b", "MOVDIR64B", (7, 0, "ECX", 28, 0)),
    Feature("avx512fp16", "avx512_fp16", "AVX512_FP16", (7, 0, "EDX", 23, AVX512_STATE)),
    Feature("sse4a", "sse4a", "SSE4A", (_EXTENDED, 0, "ECX", 6, 0)),
    Feature("fma4", "fma4", "FMA4", (_EXTENDED, 0, "ECX", 16, AVX_STATE)),
    Feature("xop", "xop", "XOP", (_EXTENDED, 0, "ECX", 11, AVX_STATE)),
    Feature("tbm", "tbm", "TBM", (_EXTENDED, 0, "ECX", 21, 0)),
    Feature("lwp", "lwp", "LWP", (_EXTENDED, 0, "ECX", 15, 0)),
    Feature("mwaitx", "mwaitx", "MONITORX", (_EXTENDED, 0, "ECX", 29, 0)),
    Feature("clzero", "clzero", "CLZERO", (_EXTENDED + 7, 0, "EBX", 0, 0)),
    Feature("rdpru", "rdpru", "RDPRU", (_EXTENDED + 7, 0, "EBX", 4, 0)),
    Feature("wbnoinvd", "wbnoinvd", "WBNOINVD", (_EXTENDED + 7, 0, "EBX", 9, 0)),
    Feature("xsaves", "xsaves", "XSAVES", (13, 1, "EAX", 3, 0)),
    Feature("pconfig", "pconfig", "PCONFIG", (7, 0, "EDX", 18, 0)),
    Feature("serialize", "serialize", "SERIALIZE", (7, 0, "EDX", 14, 0)),
    Feature("tsxldtrk", "tsxldtrk", "TSXLDTRK", (7, 0, "EDX", 16, 0)),
    Feature("enqcmd", "enqcmd", "ENQCMD", (7, 0, "ECX", 29, 0)),
    Feature("uintr", "", "UINTR", (7, 0, "EDX", 5, 0)),  # Linux lists none of the rest
    Feature("ptwrite", "", "PTWRITE", (0x14, 0, "EBX", 4, 0)),
    Feature("hreset", "", "HRESET", (7, 1, "EAX", 22, 0)),
    Feature("kl", "", "KL", (7, 0, "ECX", 23, 0)),
    Feature("aeskle", "", "AESKLE", (0x19, 0, "EBX", 0, 0)),
    Feature("widekl", "", "WIDE_KL", (0x19, 0, "EBX", 2, 0)),
)

EVERY_FEATURE = (*cpus.FEATURES[cpus.X86], *_COMPILED, *_ON_REQUEST, *cpus.FEATURES[cpus.ARM])


def of(variant: Variant) -> list[Feature]:
    return [feature for feature in EVERY_FEATURE if feature.decoder_name in variant.instructions]


def compiled_for(variant: Variant) -> list[Feature]:
    return [feature for feature in of(variant) if feature not in _ON_REQUEST]


def cpu_flags(variant: Variant, family: str) -> list[str]:
    flags = variants.cpu_flags(variant, family)
    more = [feature.name for feature in compiled_for(variant) if feature not in variant.features]
    if family == "zig":
        return ["+".join([*flags, *(name.replace("-", "_").replace(".", "_") for name in more)])]
    return [*flags, *(f"-m{name}" for name in more)]
