"""Builds the engine. `bin/`, `lib/` and `include/` in the build folder form a tree that can be moved anywhere."""

from pathlib import Path

from SCons.Node import Node
from SCons.Script import Environment

from .variants import BASELINE, HASWELL, VARIANTS, Variant, loader_table

LIBRARY_FOLDERS = ("base", "format", "model", "runtime")


def _compile(env: Environment, folder: str, variant: Variant, *patterns: str) -> list[Node]:
    """Compiles the matching sources for a variant's CPU, into one folder of the build."""
    return [
        env.SharedObject(
            env["OUT"].File(f"{folder}/{source.with_suffix('.o')}"),
            str(source),
            CCFLAGS=variant.flags,
            CPPPATH=[*env["CPPPATH"], env["OUT"].Dir("generated")],
        )[0]
        for pattern in patterns
        for source in sorted(Path().glob(pattern))
    ]


def _common(env: Environment, *patterns: str) -> list[Node]:
    return _compile(env, "common", BASELINE, *patterns)


def variant_libraries(env: Environment) -> list[Node]:
    """Builds each chosen variant in its own folder, and leaves exactly those in lib/."""
    installed = []
    for variant in VARIANTS:
        name = f"libggsmith-{variant.name}.so"
        if variant not in env["VARIANTS"]:  # one left from an earlier build may not fit today's library
            if not (env.GetOption("no_exec") or env.GetOption("help")):
                Path(env["OUT"].abspath, "lib", name).unlink(missing_ok=True)
            continue
        objects = _compile(env, variant.name, variant, "native/cpu/*.c", "native/format/blocks.c")
        installed += env.Install("$OUT/lib", env.SharedLibrary(f"$OUT/{variant.name}/{name}", objects))
    return installed


def _library_objects(env: Environment) -> list[Node]:
    return _common(env, *(f"native/{folder}/*.c" for folder in LIBRARY_FOLDERS))


def library(env: Environment) -> list[Node]:
    env.Textfile("$OUT/generated/variant_table.h", [env.Value(loader_table())])
    shared = env.SharedLibrary(
        "$OUT/lib/ggsmith",
        _library_objects(env),
        LIBS=["m", "dl"],
        LINKFLAGS=[*env["LINKFLAGS"], "-Wl,-soname,libggsmith.so"],
    )
    return [*shared, *env.Install("$OUT/include", "native/include/ggsmith.h")]


def _client(env: Environment, target: str, *sources: str) -> list[Node]:
    """A program that uses the public library, and finds it from its own place."""
    rpath = [env.Literal("\\$$ORIGIN/../lib")]
    program = env.Program(target, _common(env, *sources), LIBS=["ggsmith", "m"], LIBPATH=["$OUT/lib"], RPATH=rpath)
    return list(program)


def programs(env: Environment) -> list[Node]:
    return [
        program
        for name in ("run", "bench")
        for program in _client(env, f"$OUT/bin/ggsmith-{name}", f"native/apps/{name}.c", "native/apps/options.c")
    ]


def _insider(env: Environment, target: str, *sources: str, wraps: tuple[str, ...] = ()) -> list[Node]:
    """A test that reaches inside the library. It links the objects, and sits in lib/ to find the variants."""
    flags = [*env["LINKFLAGS"], *(f"-Wl,--wrap={function}" for function in wraps)]
    objects = _common(env, *sources) + _library_objects(env)
    return list(env.Program(f"$OUT/lib/{target}", objects, LIBS=["m", "dl"], LINKFLAGS=flags))


def test_programs(env: Environment) -> list[Node]:
    return [
        *_insider(env, "check-steps", "tests/native/cpu/check_steps.c", "native/plan/reference.c"),
        *_insider(env, "dequantize", "tests/native/format/dequantize.c"),
        *_insider(env, "load-mutants", "tests/native/format/load_mutants.c", wraps=("gs_map_file", "gs_unmap_file")),
        *_client(env, "$OUT/tests/check-api", "tests/native/runtime/check_api.c"),
    ]


def ceilings(env: Environment) -> list[Node]:
    return list(env.Program("$OUT/bench/ceilings", _compile(env, "haswell", HASWELL, "tools/bench/ceilings.c")))
