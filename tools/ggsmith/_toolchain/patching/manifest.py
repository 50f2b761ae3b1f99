"""A manifest: each source's place, pin, overlay and patches, and how one is built. Paths start from its own folder."""

import glob
import re
import shutil
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..._errors import Error
from ..building.recipe import SYSTEMS, Recipe

_LIMITS = ("glibc", "glibcxx", "cxxabi")
_FOR_BUMP = ("used_by", "check_includes", "check_flags")
_SOURCE_KEYS = {"git": str, "path": str, "rev": str, "patches": list, "overlay": dict, **dict.fromkeys(_FOR_BUMP, list)}
_BUILD_KEYS = {
    **dict.fromkeys(("source", "system", "folder", "name", "version", *_LIMITS), str),
    **dict.fromkeys(("options", "targets", "variants", "programs", "files", "allow"), list),
}
_EXAMPLES: dict[type, str] = {str: '"..."', list: '["..."]', dict: '{ "..." = "..." }'}
_FOLDER_NAME = re.compile(r"\w[\w.+-]*")


@dataclass(frozen=True)
class Source:
    name: str
    location: Path | str  # a folder, or a repository's URL
    rev: str | None  # None for a plain folder
    patches: tuple[Path, ...]
    overlay: tuple[tuple[Path, str], ...] = ()  # each file or folder of the user's, and its place in the source
    used_by: tuple[str, ...] = ()
    check_includes: tuple[str, ...] = ()
    check_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    path: Path
    sources: dict[str, Source]
    build: Recipe | None = None

    def source(self, name: str) -> Source:
        if name not in self.sources:
            raise Error(f"{self.path} has no source {name!r}. Use one of: {', '.join(self.sources)}.")
        return self.sources[name]


def _check_keys(where: str, table: dict[str, Any], kinds: Mapping[str, type]) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise Error(f"{where} has the unknown key {key!r}. Use only: {', '.join(kinds)}.")
        texts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if not isinstance(value, kinds[key]) or not all(isinstance(t, str) and t and t.isprintable() for t in texts):
            raise Error(f"{where} has {key} = {value!r}. Write it as {key} = {_EXAMPLES[kinds[key]]}.")


def _check_inside(where: str, places: Iterable[str], folder: str) -> None:
    for place in map(PurePosixPath, places):
        if place.is_absolute() or ".." in place.parts:
            raise Error(f"{where} names {place}, which is outside {folder}. Write the path from there, with no `..`.")


def _check_location(where: str, table: Any) -> None:
    if not isinstance(table, dict) or ("git" in table) == ("path" in table):
        raise Error(f"{where} needs either `git` with `rev`, or `path`. Give it exactly one of the two.")
    _check_keys(where, table, _SOURCE_KEYS)
    if "path" in table and "rev" in table:
        raise Error(f"{where} has a `rev`, but a `path` is staged as it is. Use `git` to pin it, or remove `rev`.")
    if "git" in table and not re.fullmatch(r"[0-9a-fA-F]{40}", table.get("rev", "")):
        raise Error(f"{where} needs `rev` to be a full commit id, since a name can move. `git rev-parse` gives it.")


def _patches(where: str, home: Path, entries: list[str]) -> tuple[Path, ...]:
    """A pattern's files come in the order of their names, without those that are in the list already."""
    patches: list[Path] = []
    missing = []
    for entry in entries:
        if (home / entry).is_file():
            patches.append(home / entry)
            continue
        names = sorted(glob.glob(entry, root_dir=home, recursive=True))  # noqa: PTH207 (it may be absolute)
        if not (found := [home / name for name in names if (home / name).is_file()]):
            missing.append(str(home / entry))
        patches += [path for path in found if path not in patches]
    if missing:
        raise Error(f"{where} names {', '.join(missing)}: no such file. Paths start from the manifest's folder.")
    return tuple(patches)


def _overlay(where: str, home: Path, table: dict[str, str]) -> tuple[tuple[Path, str], ...]:
    _check_inside(where, table.values(), "the source")
    if missing := [str(home / own) for own in table if not (home / own).exists()]:
        raise Error(f"{where} overlays {missing[0]}, which does not exist. Paths start from the manifest's folder.")
    return tuple((home / own, place) for own, place in table.items())


def _source(manifest: Path, name: str, table: Any) -> Source:
    where, home = f"{manifest}: [sources.{name}]", manifest.parent
    if not _FOLDER_NAME.fullmatch(name):
        raise Error(f"{where} cannot name a folder. Use letters, digits, `.`, `_` and `-`.")
    _check_location(where, table)
    location: Path | str = table.get("git") or table["path"]
    if "path" in table or not re.match(r"[^/]+:", str(location)):
        location = home / Path(location).expanduser()
        if not location.is_dir():
            raise Error(f"{where} names {location}, which is not a folder. Paths start from the manifest's folder.")
    patches, overlay = _patches(where, home, table.get("patches", [])), _overlay(where, home, table.get("overlay", {}))
    rev = table.get("rev", "").lower() or None
    return Source(name, location, rev, patches, overlay, **{key: tuple(table.get(key, ())) for key in _FOR_BUMP})


def _recipe(manifest: Path, table: Any, sources: list[str]) -> Recipe:
    where = f"{manifest}: [build]"
    if not isinstance(table, dict):
        raise Error(f"{where} must be one table. Write it under a line that says [build].")
    _check_keys(where, table, _BUILD_KEYS)
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}
    if len(sources) == 1:
        values.setdefault("source", sources[0])
    for key, choices in (("source", sources), ("system", SYSTEMS)):
        if values.get(key) not in choices:
            found = f"{key} = {values[key]!r}" if key in values else f"no `{key}`"
            raise Error(f"{where} has {found}. Give it one of: {', '.join(choices)}.")
    if not values.get("programs"):
        raise Error(f'{where} has no `programs`. List them by their paths in the build folder, as in ["bin/server"].')
    if values.get("variants") == ():
        raise Error(f"{where} has no `variants`. Name some, or leave the key out to build them all.")
    _check_inside(where, [values.get("folder", ".")], "the source")
    _check_inside(where, [*values["programs"], *values.get("files", ())], "the build folder")
    names = [PurePosixPath(program).name for program in values["programs"]]
    if len(set(names) - {""}) < len(names):
        raise Error(f"{where} has programs with the same name or none, and they share bin/. List each name once.")
    for key in ("name", "version"):
        if key in values and not _FOLDER_NAME.fullmatch(values[key]):
            raise Error(f"{where} has {key} = {values[key]!r}. Use letters, digits, `.`, `_` and `-`.")
    for key in _LIMITS:
        if key in values and not re.fullmatch(r"\d+(\.\d+)+", values[key]):
            raise Error(f"{where} has {key} = {values[key]!r}. Give only a version's numbers, with their dots.")
    return Recipe(str(manifest), **{"name": values["source"], **values})


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {error}. Correct it there.") from None


def load(path: Path) -> Manifest:
    document = _parse(path, path.read_bytes())
    others = [key for key in document if key not in ("sources", "build")]
    if others or not isinstance(tables := document.get("sources"), dict) or not tables:
        found = ", ".join(others) or "no source"
        raise Error(f"{path} must hold only tables named [sources.NAME] and [build], and it has {found}. Correct it.")
    sources = {name: _source(path, name, table) for name, table in tables.items()}
    return Manifest(path, sources, _recipe(path, document["build"], list(sources)) if "build" in document else None)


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
