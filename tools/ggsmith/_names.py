"""How the files of one model are named."""

import re
from pathlib import Path

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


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
