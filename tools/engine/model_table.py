"""Lists the engine's families and towers, so that a new one needs only its own file."""

import re
from pathlib import Path


def _listing(kind: str, folder: Path) -> str:
    definition = re.compile(rf"^const gs_{kind} gs_{kind}_(\w+) =", re.MULTILINE)
    names = [name for path in sorted(folder.glob("*.c")) for name in definition.findall(path.read_text("utf-8"))]
    return f"#define GS_EACH_{kind.upper()}(X) {' '.join(f'X({name})' for name in names)}\n"


def header(sources: Path) -> str:
    return _listing("family", sources / "model/families") + _listing("tower", sources / "model/towers")
