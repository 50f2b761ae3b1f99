"""Each language's flags. Our defaults come first, so that the user's can change them. What the engine needs to be
right comes last."""

import re
from collections.abc import Iterable

from ..ggsmith._toolchain.compilers import Compiler
from ..ggsmith._toolchain.cpus import Variant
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

# nvcc's own options also start with -W, -m and -f: -Werror KIND, -Wreorder, -m64, -maxrregcount, -fmad, -ftz.
_HOST_FLAG = re.compile(
    r"-W(?!error$|reorder$|(no-)?deprecated-gpu|default-stream|ext-lambda|missing-launch).+"
    r"|-m(?!64$|axrregcount).+|-f(?!mad|tz|atbin|orward|device|random-seed).+|-pthread|-pedantic|-O[gs]|-Ofast"
)


def names_a_cpu(flag: str) -> bool:
    return flag.startswith(("-march=", "-mcpu=")) or flag == "-xHost"


def _of_user(*flags: str) -> list[str]:
    return [flag for flag in flags if not names_a_cpu(flag)]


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
    user = _of_user(*options.CPPFLAGS, *options.CFLAGS)
    needs = [*_arithmetic(compiler, options, user, exact), *_needs(compiler, options, variant)]
    return ["-D_GNU_SOURCE", *_defaults(compiler, options, True), *user, "-std=gnu11", *needs]


def for_cxx(compiler: Compiler, options: Options, baseline: Variant, own: Iterable[str]) -> list[str]:
    user = _of_user(*options.CPPFLAGS, *own)
    needs = [*_arithmetic(compiler, options, user, True), *_needs(compiler, options, baseline)]
    return ["-std=c++17", *_defaults(compiler, options, False), *user, *needs]


def for_sycl(compiler: Compiler, options: Options, baseline: Variant) -> list[str]:
    return ["-fsycl", *for_cxx(compiler, options, baseline, options.SYCLFLAGS)]


def for_linking_sycl(compiling: list[str], options: Options) -> list[str]:
    """The kernels are finished at the link, so it gets the compile's flags too."""
    flags = [*compiling, "-Wno-unused-command-line-argument", *_of_user(*options.LDFLAGS)]
    return [flag for flag in flags if flag not in _FAST_MATH]


def _to_host(flag: str) -> list[str]:
    return ["-Xcompiler", flag.replace(",", "\\,")]  # nvcc splits the value at commas


def for_cuda(nvcc: Compiler, options: Options, baseline: Variant) -> list[str]:
    host = nvcc.host or nvcc
    flags = ["-std=c++17", *(["-g", "-G"] if options.debug else ["-O3"]), *["-Werror=all-warnings"] * options.werror]
    flags += [word for flag in _defaults(host, options, False) for word in _to_host(flag)]
    user = [*options.CPPFLAGS, *options.NVCCFLAGS]
    for previous, flag, following in zip(["", *user], user, [*user[1:], ""], strict=False):
        is_value = previous.startswith("-X") or (previous.startswith("--") and previous.endswith("-options"))
        is_bare_werror = flag == "-Werror" and (not following or following.startswith("-"))
        flags += _to_host(flag) if is_bare_werror or (_HOST_FLAG.fullmatch(flag) and not is_value) else [flag]
    return flags + [word for flag in _needs(host, options, baseline) for word in _to_host(flag)]


def for_linking(compiler: Compiler, options: Options, baseline: Variant) -> list[str]:
    """CFLAGS count here too, as in make: -flto and --coverage need that."""
    user = [flag for flag in _of_user(*options.CFLAGS, *options.LDFLAGS) if flag not in _FAST_MATH]
    flags = ["-pthread", *_sanitizers(options)]
    if compiler.family == "zig":  # it compiles its own runtime while it links, with debugging information
        keeps_symbols = options.debug or options.sanitize or any(flag.startswith("-g") for flag in user)
        flags += ["-O2", *cpu_flags(baseline, "zig"), *["-s"] * (not keeps_symbols)]
    if compiler.family == "icx":
        flags += ["-fp-model=precise", "-no-intel-lib"]
    return [*flags, *user]
