"""Programs for the tests and the benchmark, and compiles of the public header in the other languages."""

import subprocess
from pathlib import Path

from ..ggsmith._toolchain import compilers, cpus
from . import engine, flags
from .engine import Engine
from .project import Project

TESTS = Path("tests/native")
CONSUMER = TESTS / "include/consumer.cpp"


def _insider(project: Project, name: str, *sources: Path, wraps: tuple[str, ...] = ()) -> Path:
    """A test that reaches inside the library. It links the objects, and sits beside the variants to find them."""
    output = project.out / project.system.library_folder / f"{name}{project.system.program_suffix}"
    own = [*(f"-Wl,--wrap={function}" for function in wraps), *engine.dynamic_loading(project)]
    return project.link(output, [*map(project.compile, sources), *engine.library_objects(project)], own)


def kernel_test(project: Project) -> Path:
    return _insider(project, "check-steps", TESTS / "cpu/check_steps.c", project.sources / "plan/reference.c")


def test_programs(project: Project, built: Engine) -> list[Path]:
    return [
        kernel_test(project),
        ceilings(project),
        _insider(project, "dequantize", TESTS / "format/dequantize.c"),
        _insider(project, "check-states", TESTS / "runtime/check_states.c"),
        _insider(project, "count-cores", TESTS / "runtime/count_cores.c"),
        _insider(project, "load-mutants", TESTS / "format/load_mutants.c", wraps=("gs_map_file", "gs_unmap_file")),
        engine.client(project, "tests/check-api", [TESTS / "runtime/check_api.c"], built.link_name, built.archive),
    ]


def run_all() -> "subprocess.CompletedProcess[bytes]":
    return subprocess.run(["tests/run"])


def ceilings(project: Project) -> Path:
    return project.link(
        project.out / "bench/ceilings", [project.compile(Path("tools/bench/ceilings.c"), cpus.HASWELL)], []
    )


def header_as_cxx(project: Project) -> Path:
    compiler = compilers.cxx_compiler(project.options.CXX, project.compiler)
    words = flags.for_cxx(compiler, project.options, project.baseline, project.options.CXXFLAGS)
    return project.compile_as(CONSUMER, "tests/consumer-cxx.o", compiler, words)


def header_as_cuda(project: Project) -> Path:
    compiler = compilers.cuda_compiler(project.options.NVCC, project.options.CXX, project.compiler)
    words = [*flags.for_cuda(compiler, project.options, project.baseline), "-x", "cu"]
    return project.compile_as(CONSUMER, "tests/consumer-cuda.o", compiler, words)


def header_as_sycl(project: Project) -> Path:
    compiler = compilers.sycl_compiler(project.options.SYCLCXX, project.system)
    words = flags.for_sycl(compiler, project.options, project.baseline)
    return project.compile_as(CONSUMER, "tests/consumer-sycl.o", compiler, words)
