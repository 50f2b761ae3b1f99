"""`scons -h`, and the check that a target exists."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import fields

from ..ggsmith._toolchain import cpus
from ..ggsmith._toolchain.errors import stop
from ..ggsmith._toolchain.systems import SYSTEMS
from . import patches
from .options import Options, suggestion


def _options() -> dict[str, str]:
    rows = {}
    for option in fields(Options):
        if isinstance(option.default, bool):
            rows[f"{option.name}={int(not option.default)}"] = option.metadata["help"]
        else:
            default = f"; the default is {option.default}" if option.default else ""
            rows[f"{option.name}="] = option.metadata["help"] + default
    return rows


def _variant(library: cpus.Variant) -> str:
    others = [each.name for each in cpus.VARIANTS if each.library is library and each is not library]
    adds = f"{library.extends.library.name} with {library.adds}" if library.extends else f"any {library.arch} CPU"
    return adds + (f"; also serves {', '.join(others)}" if others else "")


def explain(options: Options, targets: Mapping[str, str]) -> str:
    sections = {
        "Options (the build folder remembers those that shape it; capitals also come from the environment)": _options(),
        "Targets": targets,
        "variants=": {each.name: _variant(each) for each in cpus.VARIANTS if each.library is each},
        "target=": {system.name: system.tested for system in SYSTEMS},
        "patches=": patches.summaries(options),
    }
    lines = ["usage: scons [option=value ...] [target ...]"]
    for title, rows in sections.items():
        lines += ["", title]
        for name, text in rows.items():
            lines += textwrap.wrap(text, 110, initial_indent=f"  {name:<15} ", subsequent_indent=" " * 18)
    return "\n".join([*lines, "", "`scons -H` lists SCons's own options, such as -j and -c."])


def check_targets(wanted: Iterable[str], targets: Mapping[str, str]) -> None:
    """SCons also takes the path of any file that it builds."""
    for name in wanted:
        if name not in targets and "/" not in name and name != ".":
            stop(f"{name} is not a target.{suggestion(name, list(targets))} `scons -h` lists them.")
