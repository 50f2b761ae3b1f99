"""The build's command line."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..ggsmith._toolchain import user_flags
from ..ggsmith._toolchain.errors import stop

_SWITCHES = {"1": True, "yes": True, "true": True, "on": True, "0": False, "no": False, "false": False, "off": False}


def _option(explanation: str, default: object = "") -> Any:
    """One that the build folder remembers."""
    return field(default=default, metadata={"help": explanation, "is_remembered": True})


def _passing(explanation: str, default: object = "") -> Any:
    """One that holds for a single run."""
    return field(default=default, metadata={"help": explanation, "is_remembered": False})


def _words(explanation: str) -> Any:
    return _option(explanation, ())


@dataclass(frozen=True)
class Options:
    """Names in capitals are also read from the environment. Words are split as a shell would split them."""

    variants: str = _option("all, native, or names separated by commas", "all")
    target: str = _option("the system to build for, with zig unless CC is given; the default is the compiler's own")
    cuda: bool = _option("also build the CUDA back end", False)
    cuda_arch: str = _option("its chips, such as 86,90; the last also gets PTX; the default covers 75 to 120")
    sycl: bool = _option("also build the SYCL back end", False)
    sycl_target: str = _option("its targets, as -fsycl-targets takes them", "spir64")
    patches: str = _option("all, or names of patches or patch files separated by commas")
    manifest: str = _option("the source manifest whose `engine` has the patches", "patches/manifest.toml")
    fast: bool = _option("fast math in the kernels; the quantizers, NaN and infinity stay exact", False)
    debug: bool = _option("debugging information, and only the optimizations that keep it true", False)
    debug_files: bool = _option("strip the binaries, and keep their symbols in debug/, as a release does", False)
    harden: bool = _option("leave out the stack protection, checked libc calls, PIE and RELRO of Linux builds", True)
    sanitize: str = _option("sanitizers, such as address,undefined or thread")
    static: bool = _option("link the programs statically, with libggsmith.a and so with every variant", False)
    werror: bool = _option("treat warnings as errors", False)
    simde: bool = _option("for tests: emulate VNNI and AVX-512 on AVX2, with SIMDe", False)
    ccache: bool = _option("compile through ccache", False)
    cache_dir: str = _option("a cache of objects, which checkouts and machines can share")
    version_suffix: str = _option("follows the version, in the binaries and the packages: rc1, dev2, or a label")
    fresh: bool = _passing("forget the options that the build folder remembers", False)
    remember: bool = _passing("neither use nor change the options that the build folder remembers", True)
    verbose: bool = _passing("print whole commands", False)
    build_dir: str = _passing("where the build goes; the default is build, or build/<target>")
    dist_dir: str = _passing("where releases go", "dist")
    model: str = _passing("for `gguf`: a checkpoint's folder or hub id")
    revision: str = _passing("for `gguf`: the hub id's branch, tag or commit")
    types: str = _passing("for `gguf`: file types separated by commas", "q4_k_m")
    CC: tuple[str, ...] = _words("the C compiler: gcc, clang, icx or zig; the default is cc")
    CXX: tuple[str, ...] = _words("the C++ compiler; the default is the C compiler's sibling")
    NVCC: tuple[str, ...] = _words("the CUDA compiler; the default is nvcc")
    SYCLCXX: tuple[str, ...] = _words("the SYCL compiler; the default is icpx")
    AR: tuple[str, ...] = _words("the archiver; the default is the C compiler's")
    CPPFLAGS: tuple[str, ...] = _words("preprocessor flags, for every language")
    CFLAGS: tuple[str, ...] = _words("flags for C")
    CXXFLAGS: tuple[str, ...] = _words("flags for C++")
    NVCCFLAGS: tuple[str, ...] = _words("flags for CUDA; the host compiler gets those that are its own")
    SYCLFLAGS: tuple[str, ...] = _words("flags for SYCL")
    LDFLAGS: tuple[str, ...] = _words("flags for linking")
    PREFIX: str = _passing("where `install` puts bin, lib and include", "/usr/local")
    LIBDIR: str = _passing("where `install` puts the libraries: a folder below PREFIX, or a whole path", "lib")
    DESTDIR: str = _passing("a folder that `install` puts in front of PREFIX")


def _parse(name: str, text: str, default: object) -> object:
    if isinstance(default, bool):
        if text.lower() not in _SWITCHES:
            stop(f"{name} is {text!r}. Give {name}=1 or {name}=0.")
        return _SWITCHES[text.lower()]
    if isinstance(default, tuple):
        return user_flags.split(name, text)
    return text or default


def suggestion(word: str, known: list[str]) -> str:
    by_case = {name.lower(): name for name in known}
    return "".join(f" Did you mean {by_case[near]}?" for near in difflib.get_close_matches(word.lower(), by_case, 1))


def read(given: Mapping[str, str]) -> Options:
    defaults = {option.name: option.default for option in fields(Options)}
    for name in sorted(given.keys() - defaults.keys()):
        stop(f"{name} is not an option.{suggestion(name, list(defaults))} `scons -h` lists them.")
    values: dict[str, Any] = {name: _parse(name, text, defaults[name]) for name, text in given.items()}
    return Options(**values)


def listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
