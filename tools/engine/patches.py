"""`patches=`: picks patches by name, and stages the engine's sources with them."""

import re
from dataclasses import replace
from pathlib import Path

from ..ggsmith._toolchain.errors import stop, warn
from ..ggsmith._toolchain.patching import manifest, staging
from ..ggsmith._toolchain.patching.errors import ending_on_errors
from ..ggsmith._toolchain.patching.manifest import Source
from .layout import SOURCE_SUFFIXES
from .options import Options, listed

SOURCES = Path("native")


def short_name(patch: Path) -> str:
    return re.sub(r"^\d+-", "", patch.stem)


def summaries(options: Options) -> dict[str, str]:
    """A patch says what it is for in its first line."""
    with ending_on_errors():
        patches = manifest.load(Path(options.manifest)).source("engine").patches
        return {short_name(patch): patch.read_text("utf-8", "replace").partition("\n")[0] for patch in patches}


def _choose(names: list[str], offered: tuple[Path, ...]) -> tuple[Path, ...]:
    """The manifest's come in its order, and then the user's own files in theirs."""
    by_name = {name: patch for patch in offered for name in (short_name(patch), patch.stem, patch.name, str(patch))}
    own = [Path(name) for name in names if name not in (*by_name, "all")]
    for path in own:
        if not path.is_file():
            stop(f"{path} is not a patch. Give a file, all, or any of: {', '.join(map(short_name, offered))}.")
    return *(patch for patch in offered if "all" in names or patch in map(by_name.get, names)), *own


def _warn_of_strays(source: Source, tree: Path, folder: Path) -> None:
    """Of a whole checkout only native/ is compiled."""
    for patch in source.patches if folder != tree else ():
        added = re.findall(r"^--- /dev/null.*\n\+\+\+ [^/]*/([^\t\r\n]+)", patch.read_text("utf-8", "replace"), re.M)
        for path in (tree / name for name in added):
            if path.suffix in SOURCE_SUFFIXES and path.is_file() and not path.is_relative_to(folder):
                warn(f"{patch} adds {path.relative_to(tree)}, which is not compiled. Put it below {SOURCES}/.")


def stage(options: Options, out: Path) -> tuple[Path, Source]:
    """Returns the folder to build from, and what it is made of."""
    if not options.patches and options.manifest == Options.manifest:
        return SOURCES, Source("engine", SOURCES, None, ())
    with ending_on_errors():
        source = manifest.load(Path(options.manifest)).source("engine")
        source = replace(source, patches=_choose(listed(options.patches or "all"), source.patches))
        (staged,) = staging.stage([source], out / "staged")
    for warning in staged.warnings:
        warn(warning)
    for folder in (staged.tree, staged.tree / SOURCES):  # the source may be a whole checkout
        if (folder / "include/ggsmith.h").is_file():
            _warn_of_strays(source, staged.tree, folder)
            return folder, source
    stop(f"{options.manifest}: `engine` does not hold include/ggsmith.h. Point it at a checkout, or at its native/.")
