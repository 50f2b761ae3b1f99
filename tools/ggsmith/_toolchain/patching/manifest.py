"""A source manifest: each source's place, pin and patches. Its paths start from the manifest's own folder."""

import re
import shutil
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._errors import Error

_KEYS = {"git": str, "path": str, "rev": str, "patches": list, "used_by": list}


@dataclass(frozen=True)
class Source:
    name: str
    location: Path | str  # a folder, or a repository's URL
    rev: str | None  # None for a plain folder
    patches: tuple[Path, ...]
    used_by: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    path: Path
    sources: dict[str, Source]

    def source(self, name: str) -> Source:
        if name not in self.sources:
            raise Error(f"{self.path} has no source {name!r}. Use one of: {', '.join(self.sources)}.")
        return self.sources[name]


def _check_keys(where: str, table: Any) -> None:
    if not isinstance(table, dict) or ("git" in table) == ("path" in table):
        raise Error(f"{where} needs either `git` with `rev`, or `path`. Give it exactly one of the two.")
    for key, value in table.items():
        if key not in _KEYS:
            raise Error(f"{where} has the unknown key {key!r}. Use only: {', '.join(_KEYS)}.")
        texts = value if isinstance(value, list) else [value]
        if not isinstance(value, _KEYS[key]) or not all(isinstance(t, str) and t and t.isprintable() for t in texts):
            example = '["..."]' if _KEYS[key] is list else '"..."'
            raise Error(f"{where} has {key} = {value!r}. Write it as {key} = {example}.")
    if "path" in table and "rev" in table:
        raise Error(f"{where} has a `rev`, but a `path` is staged as it is. Use `git` to pin it, or remove `rev`.")
    if "git" in table and not re.fullmatch(r"[0-9a-fA-F]{40}", table.get("rev", "")):
        raise Error(f"{where} needs `rev` to be a full commit id, since a name can move. `git rev-parse` gives it.")


def _source(manifest: Path, name: str, table: Any) -> Source:
    where = f"{manifest}: [sources.{name}]"
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise Error(f"{where} cannot name a folder. Use letters, digits, `.`, `_` and `-`.")
    _check_keys(where, table)
    location: Path | str = table.get("git") or table["path"]
    if "path" in table or not re.match(r"[^/]+:", str(location)):
        location = manifest.parent / Path(location).expanduser()
        if not location.is_dir():
            raise Error(f"{where} names {location}, which is not a folder. Paths start from the manifest's folder.")
    patches = tuple(manifest.parent / patch for patch in table.get("patches", ()))
    if missing := [str(patch) for patch in patches if not patch.is_file()]:
        raise Error(f"{where} names {', '.join(missing)}: no such file. Paths start from the manifest's folder.")
    return Source(name, location, table.get("rev", "").lower() or None, patches, tuple(table.get("used_by", ())))


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct it there.") from None


def load(path: Path) -> Manifest:
    document = _parse(path, path.read_bytes())
    if list(document) != ["sources"] or not isinstance(document["sources"], dict) or not document["sources"]:
        found = ", ".join(key for key in document if key != "sources") or "none"
        raise Error(f"{path} must hold only tables named [sources.NAME], and it has {found}. Correct it.")
    return Manifest(path, {name: _source(path, name, table) for name, table in document["sources"].items()})


def move_pin(manifest: Manifest, source: Source, rev: str) -> None:
    """Changes the id and no other byte. It may also stand in a comment or another source, so each place is tried."""
    content = manifest.path.read_bytes()
    for place in re.finditer(str(source.rev).encode(), content, re.IGNORECASE):
        edited = content[: place.start()] + rev.encode() + content[place.end() :]
        if _parse(manifest.path, edited)["sources"][source.name]["rev"] == rev:
            real = manifest.path.resolve()
            with tempfile.TemporaryDirectory(dir=real.parent, prefix=".partial-") as folder:
                copy = Path(shutil.copy(real, folder))
                copy.write_bytes(edited)
                copy.replace(real)
            return
    raise Error(f"{manifest.path}: the pin of {source.name} is not written plainly. Set it to {rev} by hand.")
