"""Each language's flags. Our defaults come first, so that the user's can change them. What the engine needs to be
right comes last."""

from collections.abc import Iterable

from ..ggsmith._toolchain.compilers import Compiler
from ..ggsmith._toolchain.cpus import X86, Variant
from ..ggsmith._toolchain.user_flags import for_nvcc, to_host, without_cpu
from ..ggsmith._toolchain.variants import cpu_flags
from .options import Options

_CLANGS = ("clang", "icx", "zig")
_ALL = ("gcc", *_CLANGS)

# The compilers that know them, from which version on, and whether they are for C alone.
_WARNINGS = (
    ("-Wall -Wextra -Wshadow -Wvla -Wno-missing-field-initializers", _ALL, 0, False),
    ("-Wstrict-prototypes", _ALL, 0, True),
    ("-Wduplicated-cond -Wlogical-op", ("gcc",), 0, False),
    ("-Wbidi-chars=any -Wuse-after-free=3", ("gcc",), 12, False),
    ("-Wunreachable-code-break -Wunreachable-code-return", _CLANGS, 0, False),
    ("-Wcast-function-type-strict", _CLANGS, 16, False),
    ("-Wno-overriding-option", _CLANGS, 18, False),  # our last flags override earlier ones on purpose
)

# On a link line these add start-up code that flushes subnormals to zero, in any process that loads the library.
_FAST_MATH = ("-ffast-math", "-Ofast", "-funsafe-math-optimizations", "-mdaz-ftz")

_CHECKED_CALLS = ("-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2")
_HARDENED_LINK = "-Wl,-z,relro,-z,now,-z,noexecstack"


def is_hardened(compiler: Compiler, options: Options) -> bool:
    return options.harden and compiler.system.os == "linux"


def _hardening(compiler: Compiler, options: Options) -> list[str]:
    """All of it adds under 0.1% to the kernels' instructions. Checked calls need optimization, would hide faults from
    a sanitizer, and are left to a user who sets them."""
    if not is_hardened(compiler, options):
        return []
    user = [*options.CPPFLAGS, *options.CFLAGS]
    is_checked = not (options.sanitize or "-O0" in user or any("_FORTIFY_SOURCE" in flag for flag in user))
    has_probes = compiler.family == "gcc" or compiler.system.arch == X86  # clang has them for Arm only from 18 on
    return ["-fstack-protector-strong", *["-fstack-clash-protection"] * has_probes, *_CHECKED_CALLS * is_checked]


def _defaults(compiler: Compiler, options: Options, is_c: bool) -> list[str]:
    flags = [
        flag
        for text, families, since, only_c in _WARNINGS
        if compiler.family in families and compiler.major >= since and (is_c or not only_c)
        for flag in text.split()
    ]
    if options.debug:
        flags += ["-Og", "-g"]
    elif options.sanitize:
        flags += ["-O1", "-g1"]
    elif options.debug_files and is_c:  # SYCL's library is not stripped, so it would ship its line tables
        flags += ["-O3", "-g1"]
    else:
        flags += ["-O3", *["-g0"] * (compiler.family == "zig")]
    return [*flags, "-fno-math-errno", *["-Werror"] * options.werror]


def _sanitizers(options: Options) -> list[str]:
    return [f"-fsanitize={options.sanitize}", "-fno-sanitize-recover=all"] if options.sanitize else []


def _arithmetic(compiler: Compiler, options: Options, user: Iterable[str], exact: bool) -> list[str]:
    """Only kernels that ask for a fused multiply-add get one, and damaged weights must still show as NaN."""
    flags = ["-fp-model=precise"] if compiler.family == "icx" else []  # its default is fast math
    asked = any(flag in _FAST_MATH or flag in ("-fassociative-math", "-freciprocal-math") for flag in user)
    if asked and exact:
        flags += ["-fno-fast-math", "-fno-associative-math", "-fno-reciprocal-math", "-fsigned-zeros"]
    elif options.fast and not exact:
        flags += ["-ffast-math"]
    return [*flags, "-fno-finite-math-only", "-ffp-contract=off"]


def _needs(compiler: Compiler, options: Options, variant: Variant) -> list[str]:
    position_independent = ["-fPIC"] * (compiler.system.os != "windows")
    own_libraries = ["-no-intel-lib"] * (compiler.family == "icx")  # they would have to ship too
    flags = [*position_independent, *own_libraries, "-fvisibility=hidden", "-pthread", *_sanitizers(options)]
    return [*flags, *cpu_flags(variant, compiler.family)]


def for_c(compiler: Compiler, options: Options, variant: Variant, exact: bool = True) -> list[str]:
    user = without_cpu(*options.CPPFLAGS, *options.CFLAGS)
    needs = [*_arithmetic(compiler, options, user, exact), *_needs(compiler, options, variant)]
    defaults = ["-D_GNU_SOURCE", *_defaults(compiler, options, True), *_hardening(compiler, options)]
    return [*defaults, *user, "-std=gnu11", *needs]


def for_cxx(compiler: Compiler, options: Options, baseline: Variant, own: Iterable[str]) -> list[str]:
    user = without_cpu(*options.CPPFLAGS, *own)
    needs = [*_arithmetic(compiler, options, user, True), *_needs(compiler, options, baseline)]
    return ["-std=c++17", *_defaults(compiler, options, False), *user, *needs]


def for_sycl(compiler: Compiler, options: Options, baseline: Variant) -> list[str]:
    return ["-fsycl", *for_cxx(compiler, options, baseline, options.SYCLFLAGS)]


def _elf_linking(compiler: Compiler, options: Options) -> list[str]:
    """The build id is a hash of the file, so it is reproducible."""
    flags = ["-Wl,--build-id=sha1"] * (compiler.system.os == "linux")
    return flags + [_HARDENED_LINK] * is_hardened(compiler, options)


def for_linking_sycl(compiler: Compiler, compiling: list[str], options: Options) -> list[str]:
    """The kernels are finished at the link, so it gets the compile's flags too."""
    flags = [
        *compiling,
        "-Wno-unused-command-line-argument",
        *_elf_linking(compiler, options),
        *without_cpu(*options.LDFLAGS),
    ]
    return [flag for flag in flags if flag not in _FAST_MATH]


def for_cuda(nvcc: Compiler, options: Options, baseline: Variant) -> list[str]:
    host = nvcc.host or nvcc
    flags = ["-std=c++17", *(["-g", "-G"] if options.debug else ["-O3"]), *["-Werror=all-warnings"] * options.werror]
    flags += to_host([*_defaults(host, options, False), *_hardening(host, options)])
    flags += for_nvcc([*options.CPPFLAGS, *options.NVCCFLAGS])
    return flags + to_host(_needs(host, options, baseline))


def for_linking(compiler: Compiler, options: Options, baseline: Variant) -> list[str]:
    """CFLAGS count here too, as in make: -flto and --coverage need that."""
    user = [flag for flag in without_cpu(*options.CFLAGS, *options.LDFLAGS) if flag not in _FAST_MATH]
    flags = ["-pthread", *_sanitizers(options), *_elf_linking(compiler, options)]
    if compiler.family == "zig":  # it compiles its own runtime while it links, with debugging information
        keeps_symbols = (
            options.debug or options.debug_files or options.sanitize or any(flag.startswith("-g") for flag in user)
        )
        flags += ["-O2", *cpu_flags(baseline, "zig"), *["-s"] * (not keeps_symbols)]
    if compiler.family == "icx":
        flags += ["-fp-model=precise", "-no-intel-lib"]
    return [*flags, *user]
