"""Checked access to the fields of config.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..._errors import Error
from .source import Folder, read_json

SMALLEST_FLOAT32, LARGEST_FLOAT32 = 1.2e-38, 3.4e38


class Size(int):
    """A length that can say how config.json arrives at it, for the message about a tensor of another shape."""

    origin: str

    def __new__(cls, length: int, origin: str = "") -> Self:
        size = super().__new__(cls, length)
        size.origin = origin
        return size


def explained(length: int) -> str:
    return length.origin if isinstance(length, Size) else str(length)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Config:
    path: Path
    fields: dict[str, Any]
    aliases: dict[str, str] = field(default_factory=dict)  # for messages: a field's name in the file

    def get(self, name: str, default: Any = None) -> Any:
        """A null counts as absent."""
        return default if self.fields.get(name) is None else self.fields[name]

    def refusal(self, name: str, remedy: str) -> Error:
        value = json.dumps(self.fields[name], ensure_ascii=False) if name in self.fields else "missing"
        return Error(f"{self.path}: {self.aliases.get(name, name)} is {value:.200}. {remedy}")

    def count(self, name: str, highest: int, default: int | None = None, lowest: int = 1) -> int:
        value = self.get(name, default)
        if not _is_number(value) or not lowest <= value <= highest or value % 1:
            raise self.refusal(name, f"Set it to a whole number from {lowest} to {highest}.")
        return int(value)

    def size(self, name: str, highest: int, default: int | None = None) -> Size:
        length = self.count(name, highest, default)
        return Size(length, f"{self.aliases.get(name, name)} {length}")

    def real(self, name: str, default: float | None = None, highest: float = LARGEST_FLOAT32) -> float:
        value = self.get(name, default)
        if not _is_number(value) or not SMALLEST_FLOAT32 <= value <= highest:
            raise self.refusal(name, f"Set it to a number above 0 and up to {highest:g}.")
        return float(value)

    def reals(self, name: str, length: int) -> list[float]:
        if not isinstance(values := self.get(name), list) or len(values) != length:
            raise self.refusal(name, f"Set it to a list of {length} numbers.")
        return [Config(self.path, {name: value}).real(name) for value in values]

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.refusal(name, "Set it to true or false.")
        return bool(value)

    def section(self, name: str) -> "Config":
        if not isinstance(fields := self.get(name, {}), dict):
            raise self.refusal(name, "Set it to a JSON object, or to null.")
        return Config(self.path, fields)


def optional_config(source: Folder, name: str) -> Config:
    path = source.find(name)
    return Config(path or Path(source.location, name), read_json(path) if path else {})
