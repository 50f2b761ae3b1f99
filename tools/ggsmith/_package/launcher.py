"""Compiles the launcher of one program."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._errors import Error
from .._toolchain import cpus, variants
from .._toolchain.compilers import Compiler
from .._toolchain.cpus import Feature

_SOURCE = Path(__file__).with_name("launcher.c")


def _table(program: str, needs: Mapping[str, Sequence[Feature]]) -> str:
    def probes(features: Sequence[Feature]) -> str:
        return " ".join(f'NEEDS("{each.name}", {", ".join(map(str, each.probe))})' for each in features)

    macros = {
        "PROGRAM": json.dumps(program, ensure_ascii=False),  # which C reads as well
        "NAME_LIST": json.dumps(", ".join(needs)),
        "EACH_VARIANT(VARIANT, NEEDS)": " ".join(
            f'VARIANT("{name}", {probes(needs[name])})' for name in [*needs][::-1]
        ),
    }
    return "".join(f"#define {name} {text}\n" for name, text in macros.items())


def build(output: Path, program: str, needs: Mapping[str, Sequence[Feature]], compiler: Compiler) -> Path:
    """`program` is its path in each variant's folder. `needs` has the variants from the lowest up."""
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_name("launcher_table.h").write_text(_table(program, needs), "utf-8")
    baseline = variants.cpu_flags(cpus.libraries(compiler.system.arch)[0], compiler.family)
    words = [*compiler.program, *compiler.target_flags, "-std=gnu11", "-Os", "-s", *baseline, f"-I{output.parent}"]
    words += ["-fPIE", "-pie"] * (compiler.system.os == "linux") + ["-no-intel-lib"] * (compiler.family == "icx")
    result = subprocess.run([*words, str(_SOURCE), "-o", str(output)], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise Error(f"the launcher of {program} does not compile. Check CC.\n{result.stderr.strip()}")
    return output
