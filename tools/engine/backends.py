"""The GPU back ends: one library each, of the kernels in native/gpu and a thin layer for its API."""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from SCons.Script import GetOption

from ..ggsmith._toolchain import compilers
from ..ggsmith._toolchain.compilers import Compiler
from ..ggsmith._toolchain.errors import stop
from . import flags
from .options import listed
from .project import Project

# Code for sm_XY also runs on the later chips of generation X.
CUDA_ARCHS = (75, 80, 86, 89, 90, 100, 110, 120)
OLDEST_CUDA_ARCH = 61  # the first with dp4a. Those before 75 are built only on request, and only by CUDA 12


@dataclass(frozen=True)
class Backend:
    name: str
    library: Path
    compiler: Compiler
    flags: list[str]
    gpu_code: list[str]  # as the audit names it

    @property
    def table(self) -> str:
        return f"gs_backend_{self.name}"


def _path(project: Project, name: str) -> Path:
    return project.out / f"lib/libggsmith-{name}.so"


def _compile(project: Project, backend: Backend, source: str) -> Path:
    words = [f'-DGS_VERSION="{project.version}"', *backend.flags]
    return project.compile_as(project.sources / source, f"{backend.name}/backend.o", backend.compiler, words)


def _linking(project: Project, backend: Backend) -> list[str]:
    """The script hides what the runtime and the templates would export."""
    script = project.out / f"generated/{backend.name}.map"
    project.commands.write(script, f"{{ global: {backend.table}; local: *; }};\n")
    project.commands.env.Depends(project.commands.node(backend.library), project.commands.node(script))
    return ["-shared", f"-Wl,-soname,{backend.library.name}", f"-Wl,--version-script={script}"]


def _ask(compiler: Compiler, *question: str) -> str:
    result = subprocess.run([*compiler.program, *question], capture_output=True, text=True, errors="replace")
    return result.stdout + result.stderr


def _cuda_archs(given: str, nvcc: Compiler) -> list[int]:
    known = sorted(map(int, re.findall(r"\bsm_(\d+)\b", _ask(nvcc, "--list-gpu-code"))))
    known = [arch for arch in known if arch >= OLDEST_CUDA_ARCH]
    if not known:
        stop(f"{shlex.join(nvcc.program)} does not work as a CUDA compiler. Set NVCC to the nvcc of CUDA 12 or later.")
    names = {re.sub(r"^sm_|\.", "", name): name for name in listed(given.replace(";", ","))}
    for number, name in names.items():
        if number not in map(str, known):
            is_dropped = number.isdecimal() and OLDEST_CUDA_ARCH <= int(number) < known[0]
            remedy = "Set NVCC to that of CUDA 12, or use" if is_dropped else "Use"
            choices = ",".join(map(str, known))
            stop(f"cuda_arch has {name!r}, which cannot be built with this nvcc. {remedy} some of: {choices}.")
    return sorted(map(int, names)) or [arch for arch in CUDA_ARCHS if arch in known]


def _static_runtime(nvcc: Compiler) -> Path:
    steps = _ask(nvcc, *nvcc.target_flags, "--dryrun", "any.o")
    for folder in re.findall(r'"-L([^"]+)"', steps):
        if (runtime := Path(folder, "libcudart_static.a")).is_file():
            return runtime.resolve()
    stop(f"libcudart_static.a was not found beside {nvcc.program[-1]}. Install the whole CUDA toolkit.")


def _cuda(project: Project) -> Backend:
    """The C compiler links it, so that a release's needs no newer glibc than the engine does."""
    nvcc = compilers.cuda_compiler(project.options.NVCC, project.options.CXX, project.compiler)
    archs = _cuda_archs(project.options.cuda_arch, nvcc)
    words = flags.for_cuda(nvcc, project.options, project.baseline)
    words += ["-Xcompiler=-fno-exceptions,-fno-threadsafe-statics", "--threads=0"]
    words += ["-Wno-deprecated-gpu-targets"] * (archs[0] < CUDA_ARCHS[0])
    words += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    words += [f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]
    backend = Backend(
        "cuda", _path(project, "cuda"), nvcc, words, [*(f"sm_{a}" for a in archs), f"compute_{archs[-1]}"]
    )
    inputs = [_compile(project, backend, "cuda/backend.cu"), _static_runtime(nvcc)]
    project.link(backend.library, inputs, [*_linking(project, backend), "-ldl", "-lrt"])
    return backend


def _sycl(project: Project) -> Backend:
    """A build for this machine finds the compiler's runtime by its path. One for a target leaves that to the system."""
    icpx = compilers.sycl_compiler(project.options.SYCLCXX, project.system)
    targets = listed(project.options.sycl_target)
    words = [*flags.for_sycl(icpx, project.options, project.baseline), f"-fsycl-targets={','.join(targets)}"]
    backend = Backend("sycl", _path(project, "sycl"), icpx, words, targets)
    compiled = _compile(project, backend, "sycl/backend.cpp")
    runtime = Path(shutil.which(icpx.program[-1]) or "").resolve().parents[1] / "lib"
    run_path = [] if project.system.glibc else [f"-Wl,-rpath,{runtime}"]
    command = [
        *icpx.program,
        *flags.for_linking_sycl(icpx, words, project.options),
        *_linking(project, backend),
        *run_path,
    ]
    command += ["-o", str(backend.library), str(compiled)]
    project.commands.run("link", [backend.library], [compiled], command, [icpx.fingerprint, command])
    return backend


def build(project: Project) -> list[Backend]:
    """Leaves exactly the chosen ones beside the library."""
    chosen = []
    for name, declare in (("cuda", _cuda), ("sycl", _sycl)):
        if getattr(project.options, name):
            chosen.append(declare(project))
        elif not GetOption("no_exec"):
            _path(project, name).unlink(missing_ok=True)
    return chosen
