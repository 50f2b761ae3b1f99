"""A JSON object of keys and values, as convert_hf_to_gguf.py's --metadata takes it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._errors import Error
from ..checkpoint.json_text import parse_json
from ..checkpoint.source import checked_path
from ..options import FilePath

ORIGIN_FIELDS = ("name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url")
_ORIGINS = {"general.base_models": "base_model", "general.datasets": "dataset"}

GivenKeys = FilePath | Mapping[str, Any]


def path_of(given: GivenKeys | None) -> Path | None:
    return None if given is None or isinstance(given, Mapping) else Path(given)


def origin_keys(kind: str, origins: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """GGUF has no objects, so each field of a base model or a dataset is a key with a number in it."""
    numbered = {f"general.{kind}.{i}.{name}": text for i, each in enumerate(origins) for name, text in each.items()}
    return {f"general.{kind}.count": len(origins)} | numbered


@dataclass(frozen=True)
class KeyFile:
    origin: str  # for messages
    values: Mapping[str, Any]

    @classmethod
    def read(cls, given: GivenKeys | None) -> "KeyFile":
        """A script may give the object itself."""
        path = path_of(given)
        origin, values = str(path or "metadata"), parse_json(checked_path(path).read_bytes(), path) if path else given
        values = {} if given is None else values
        if not (isinstance(values, Mapping) and all(isinstance(key, str) and key for key in values)):
            raise Error(f'{origin} is not an object of keys. Write one such as {{"general.license": "mit"}}.')
        return cls(origin, values)

    def changes_to(self, keys: Collection[str]) -> dict[str, Any]:
        """None removes a key. A list of base models or datasets replaces the whole old one."""
        changes: dict[str, Any] = {}
        for key, value in self.values.items():
            if not (kind := _ORIGINS.get(key)):
                changes[key] = value
                continue
            if not (value is None or (isinstance(value, list) and all(isinstance(each, dict) for each in value))):
                raise Error(f'{self.origin}: {key} is not a list of objects. Write one such as [{{"name": "Mine"}}].')
            changes = dict.fromkeys(old for old in keys if old.startswith(f"general.{kind}.")) | changes
            changes |= origin_keys(kind, value) if value else {}
        return changes
