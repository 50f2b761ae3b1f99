"""`scons` builds the engine into build/. `scons -h` lists the options."""

import os
import sys

from SCons.Script import ARGUMENTS, COMMAND_LINE_TARGETS, Default, GetOption, SetOption

from tools.engine import checks, engine, install, models, usage
from tools.engine.configuration import Configuration
from tools.engine.project import Project
from tools.engine.release import package, records, rules
from tools.ggsmith._toolchain.errors import stop

TARGETS = {
    "engine": "the libraries, ggsmith-run, ggsmith-bench and compile_commands.json (the default)",
    "install": "copies the engine to DESTDIR, PREFIX and LIBDIR",
    "audit": "checks the instructions, glibc version, run paths, needed libraries and exports of every binary",
    "release": "an audited archive, a wheel for Linux, and checksums; built with zig unless CC is given",
    "localai": "for Linux: the folder with run.sh that LocalAI installs as a back end; built as a release",
    "sbom": "the bill of materials that packages carry, as sbom.spdx.json in the build folder",
    "gguf": "a verified GGUF file of model= in each of types=, in build/gguf",
    "test": "the linters and the usual tests, through tests/run",
    "test-programs": "the engine, and the C programs that the tests drive",
    "kernel-test": "the engine, and check-steps beside its library, to try the kernels on another machine",
    "ceilings": "the benchmark's probe of this CPU's limits",
    "header-cxx": "compiles a user of ggsmith.h as C++",
    "header-cuda": "the same as CUDA",
    "header-sycl": "the same as SYCL",
}

is_release = not {"release", "localai"}.isdisjoint(COMMAND_LINE_TARGETS)
configuration = Configuration(ARGUMENTS, os.environ, is_release)
if GetOption("help"):
    print(usage.explain(configuration.options, TARGETS))
    sys.exit()
usage.check_targets(COMMAND_LINE_TARGETS, TARGETS)
SetOption("num_jobs", len(os.sched_getaffinity(0)))

project = Project(configuration.options, configuration.out, is_release)
if "localai" in COMMAND_LINE_TARGETS and project.system.os != "linux":
    stop(f"a back end for LocalAI is for Linux, not for {project.system.name}. Give target=linux-x86_64.")
built, commands = engine.build(project), project.commands
database = commands.write_database(project.out / "compile_commands.json")
Default(commands.alias("engine", [*built.files, *built.debug_files, database]))

commands.task("audit", built.files, lambda: rules.audit(project, built))
commands.task("sbom", [], lambda: records.write_sbom(project, built))
commands.task("release", [*built.files, *built.debug_files], lambda: package.release(project, built))
commands.task("localai", built.files, lambda: package.localai_backend(project, built))
commands.task("test", [], checks.run_all)

# These are declared only on demand, because each may need a compiler or a folder that other builds do not.
ON_DEMAND = {
    "install": lambda: install.declare(project, built),
    "gguf": lambda: models.declare(project, built),
    "test-programs": lambda: [*built.files, *checks.test_programs(project, built)],
    "kernel-test": lambda: [*built.files, checks.kernel_test(project)],
    "ceilings": lambda: [checks.ceilings(project)],
    "header-cxx": lambda: [checks.header_as_cxx(project)],
    "header-cuda": lambda: [checks.header_as_cuda(project)],
    "header-sycl": lambda: [checks.header_as_sycl(project)],
}
for name in ON_DEMAND.keys() & COMMAND_LINE_TARGETS:
    commands.alias(name, ON_DEMAND[name]())

if configuration.options.remember and not any(map(GetOption, ("no_exec", "question", "clean"))):
    configuration.remember()
