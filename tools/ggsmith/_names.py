"""How the files of one model are named."""

import re
from pathlib import Path

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_TYPED = re.compile(r"(.+)-(B?F|I?Q|MXFP)\d[A-Z\d_]*\.gguf", re.DOTALL)


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05}-of-{count:05}.gguf"


def unsplit_name(name: str) -> str:
    found = _PART.fullmatch(name)
    return f"{found[1]}.gguf" if found else name


def part_names(name: str) -> list[str]:
    """Of all the parts that this name is one of."""
    found = _PART.fullmatch(name)
    return [part_name(found[1], i, int(found[3])) for i in range(int(found[3]))] if found and int(found[3]) else [name]


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{unsplit_name(model.name)}")


def find_projector(model: Path) -> Path | None:
    """The model's own, or the one that a set shares: mmproj-Name-F16.gguf for Name-Q4_K_M.gguf."""
    own = projector_beside(model.absolute())
    typed = _TYPED.fullmatch(own.name)
    shared = [own.with_name(f"{typed[1]}-{type_}.gguf") for type_ in ("F16", "F32", "Q8_0")] if typed else []
    return next(filter(Path.exists, [own, *shared]), None)
