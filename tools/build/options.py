"""The build's command line, and the compiler settings that follow from it."""

import os
import platform
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from typing import NoReturn

from SCons.Script import ARGUMENTS, BoolVariable, Environment, Help, Variables

from . import variants

WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Wstrict-prototypes", "-Wno-missing-field-initializers"]

# Only kernels that ask for a fused multiply-add get one, so the quantizers round alike in every variant.
CODE_FLAGS = ["-std=gnu11", "-fPIC", "-fvisibility=hidden", "-pthread", "-ffp-contract=off", "-fno-math-errno"]


def stop(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def _declare() -> Variables:
    options = Variables(args=ARGUMENTS)
    options.Add("variants", f"all, or some of {','.join(v.name for v in variants.VARIANTS)}", "all")
    options.Add("CC", "the C compiler: gcc 11 or clang 14, or later", os.environ.get("CC", "cc"))
    options.Add("build_dir", "where everything is written", "build")
    options.Add("sanitize", "sanitizers to build with, such as address,undefined", "")
    options.Add(BoolVariable("werror", "treat warnings as errors", False))
    return options


def configure() -> Environment:
    """The environment that every target starts from. `VARIANTS` holds the chosen rows of the table."""
    options = _declare()
    env = Environment(variables=options, ENV=os.environ, tools=["cc", "gnulink", "textfile", "install"])
    Help(options.GenerateHelpText(env))
    if unknown := options.UnknownVariables():
        stop(f"{', '.join(unknown)} is not an option. `scons -h` lists them.")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        stop(f"the engine builds on x86-64 Linux, and this is {platform.machine()} {platform.system()}.")
    if not shutil.which(shlex.split(env["CC"] or "''")[0]):
        stop(f"the C compiler {env['CC']!r} was not found. Install gcc or clang, or name one with CC=.")
    try:
        env["VARIANTS"] = variants.select(env["variants"])
    except ValueError as error:
        stop(str(error))

    env["OUT"] = env.Dir(env["build_dir"])
    env.SConsignFile(env["OUT"].File("signatures").abspath)
    version = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["version"]
    env.Append(
        CPPPATH=["#native", "#native/include"],
        CPPDEFINES={"_GNU_SOURCE": None, "GS_VERSION": f'\\"{version}\\"'},
        CFLAGS=CODE_FLAGS + WARNINGS + ["-Werror"] * env["werror"] + ["-O1" if env["sanitize"] else "-O3"],
        LINKFLAGS=["-pthread"],
        LIBS=["m"],
    )
    env.Replace(SHCCCOMSTR="compile $TARGET", SHLINKCOMSTR="link $TARGET", LINKCOMSTR="link $TARGET")
    if env["sanitize"]:
        sanitize = [f"-fsanitize={env['sanitize']}", "-fno-sanitize-recover=all"]
        env.Append(CFLAGS=[*sanitize, "-g1"], LINKFLAGS=sanitize)
    return env
