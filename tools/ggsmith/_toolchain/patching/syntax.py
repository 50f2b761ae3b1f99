"""Asks the compiler about one file at one commit. It checks the syntax and the types, and writes no object."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._errors import Error
from .. import compilers
from .includes import Absence, Includes, StandIn
from .manifest import Source
from .trees import Project, Tree, normalized

C, CXX = "c", "c++"

_FLAGS = ("-fdiagnostics-color=never", "-fmessage-length=0", "-Wundef")
_GCC_FLAGS = ("-fno-diagnostics-show-caret", "-ftrack-macro-expansion=0")  # a macro's error is then at its use
_CLANG_FLAGS = ("-fno-caret-diagnostics", "-ferror-limit=0")
# Errors by the standard, and in gcc 14. Older compilers only warn, and leave them to the linker or to a crash.
_C_ERRORS = ("implicit-function-declaration", "implicit-int", "incompatible-pointer-types", "int-conversion")

_DIAGNOSTIC = re.compile(r"^(.+?):(\d+):(?:(\d+):)? (fatal error|error|warning|note): (.*)", re.M)
_NOT_FOUND = re.compile(r"(.+): No such file or directory|'(.+?)' file not found.*")
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)"( [12])?[ 34]*\n', re.M)


@dataclass(frozen=True)
class Dialect:
    language: str
    standard: str  # as it follows -std=


@dataclass(frozen=True)
class Diagnostic:
    file: str  # as the user knows theirs, or its place in the source
    line: int
    column: int
    message: str
    code: str  # the text of that line
    is_users: bool
    notes: tuple[str, ...] = ()
    stand_in: StandIn | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """What stays the same from pin to pin. The user's lines do not move, but upstream's do, and its files too."""
        if self.is_users:
            return self.file, self.line, self.column
        return self.code, re.sub(r"; did you mean .*", "", self.message)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


@dataclass(frozen=True)
class Compilation:
    dialect: Dialect
    errors: list[Diagnostic]
    warnings: list[Diagnostic]
    generated: list[str]  # headers that the source's build would make
    found: dict[str, list[str]]  # as in Includes
    users_code: dict[str, str]  # each of their files that was read, after preprocessing
    upstream_code: dict[str, str]
    system_code: list[str]
    copies: list[str]  # headers that check_flags led to outside the pinned tree


@dataclass
class _Preprocessed:
    texts: dict[Path, list[str]] = field(default_factory=dict)
    inclusions: list[tuple[Path, Path, int]] = field(default_factory=list)  # a header, its includer, and the line


def _read_markers(output: str, folder: Path) -> _Preprocessed:
    result, open_files = _Preprocessed(), []
    pieces = _LINE_MARKER.split(output)
    paths = {name: normalized(folder / _unescaped(name)) for name in set(pieces[2::4])}
    for line, name, flag, text in zip(*(pieces[start::4] for start in range(1, 5)), strict=True):
        result.texts.setdefault(paths[name], []).append(text)
        if flag == " 1":
            open_files.append(paths[name])
        elif flag == " 2" and open_files:
            result.inclusions.append((open_files.pop(), paths[name], int(line) - 1))
    return result


def _unescaped(name: str) -> str:
    return os.fsdecode(os.fsencode(name).decode("unicode_escape").encode("latin-1"))


def compiler_words(language: str) -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC" if language == C else "CXX", "")))


class Checker:
    def __init__(self, source: Source, project: Project, shown_from: Path, scratch: Path) -> None:
        """`shown_from` is the manifest's folder as the user typed it."""
        self._source, self._project, self._shown_from, self._scratch = source, project, shown_from, scratch
        self._compilers: dict[str, compilers.Compiler] = {}
        self._answers: dict[bytes, tuple[list[Diagnostic], list[Diagnostic]]] = {}

    def compiler(self, language: str) -> compilers.Compiler:
        if language not in self._compilers:
            words = compiler_words(language)
            self._compilers[language] = (
                compilers.c_compiler(words, None) if language == C else compilers.cxx_compiler(words, self.compiler(C))
            )
        return self._compilers[language]

    def shown(self, path: Path) -> str:
        return os.path.normpath(self._shown_from / os.path.relpath(path, self._project.root))

    def _command(self, dialect: Dialect, tree: Tree, includes: Includes) -> list[str]:
        compiler, is_c = self.compiler(dialect.language), dialect.language == C
        given = [flag for flag in self._source.check_flags if not flag.startswith("-std=") or ("++" in flag) != is_c]
        return [
            *(*compiler.program, *compiler.target_flags, f"-std={dialect.standard}"),
            *(*_FLAGS, *(_GCC_FLAGS if compiler.family == "gcc" else _CLANG_FLAGS)),
            *(f"-Werror={name}" for name in _C_ERRORS if is_c),
            *(f"-I{tree.root / folder}" for folder in self._source.check_includes),
            *(*includes.flags, *given, "-x", dialect.language),
        ]

    def _run(self, *command: str | Path) -> tuple[str, str]:
        result = subprocess.run(
            command, cwd=self._project.root, env=os.environ | {"LC_ALL": "C"}, input=b"", capture_output=True
        )
        messages = os.fsdecode(result.stderr)
        if result.returncode and not any("error" in found[4] for found in _DIAGNOSTIC.finditer(messages)):
            cause = next((line for line in messages.splitlines() if "error" in line), f"status {result.returncode}")
            raise Error(f"{command[0]} failed on {Path(command[-1]).name}: {cause}. Check check_flags, CC and CXX.")
        return os.fsdecode(result.stdout), messages

    def _preprocess(self, command: list[str], entry: Path, includes: Includes) -> tuple[str, str]:
        while True:
            output, messages = self._run(*command, "-E", "-dD", entry)
            for file, _, _, severity, message in _DIAGNOSTIC.findall(messages):
                lost = _NOT_FOUND.fullmatch(message) if "error" in severity else None
                if lost and includes.supply(lost[1] or lost[2], normalized(self._project.root / file)):
                    break
            else:
                return output, messages

    def _name(self, path: Path, tree: Tree, includes: Includes) -> str:
        if place := tree.relative(path):
            return self.shown(tree.overlays[place]) if place in tree.overlays else place
        return self.shown(includes.original(path)) if includes.is_users(path) else str(path)

    def _at(self, path: Path, line: int, column: int, message: str, tree: Tree, includes: Includes) -> Diagnostic:
        lines = path.read_bytes().splitlines() if path.is_file() else []
        code = lines[line - 1].decode("utf-8", "replace").strip() if 0 < line <= len(lines) else ""
        return Diagnostic(self._name(path, tree, includes), line, column, message, code, includes.is_users(path))

    def _parse(self, messages: str, tree: Tree, includes: Includes) -> tuple[list[Diagnostic], list[Diagnostic]]:
        errors: list[Diagnostic] = []
        warnings: list[Diagnostic] = []
        latest = errors
        for file, line, column, severity, message in _DIAGNOSTIC.findall(messages.replace(f"{tree.root}/", "\0")):
            path, message = (
                normalized(self._project.root / file.replace("\0", f"{tree.root}/")),
                message.replace("\0", ""),
            )
            if severity != "note":
                latest = warnings if severity == "warning" else errors
                latest.append(self._at(path, int(line), int(column or 0), message, tree, includes))
            elif latest:
                latest[-1] = replace(latest[-1], notes=(*latest[-1].notes, message))
        return errors, warnings

    def compile(self, path: Path, dialect: Dialect, tree: Tree, earlier: Mapping[str, list[str]]) -> Compilation:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            includes = Includes(tree, self._project, Path(folder), self._source.check_includes, earlier)
            entry, command = includes.start(path), self._command(dialect, tree, includes)
            output, messages = self._preprocess(command, entry, includes)

            # Most commits change nothing that a file reads, and preprocessing costs a small part of the check.
            essence = f"{dialect}{messages}{output}".replace(folder, "").replace(str(tree.root), "")
            key = hashlib.sha256(os.fsencode(essence)).digest()
            if key not in self._answers:
                self._answers[key] = self._parse(self._run(*command, "-fsyntax-only", entry)[1], tree, includes)
            errors, warnings = self._answers[key]

            read, absent, generated = _read_markers(output, self._project.root), [], []
            for header, includer, line in read.inclusions:
                if (stand_in := includes.stand_ins.get(header)) and stand_in.absence == Absence.GENERATED:
                    generated.append(stand_in.header)
                elif stand_in:
                    fate = "is gone" if stand_in.absence == Absence.GONE else "was not found"
                    message = f"{stand_in.header} {fate}" + f", moved to {stand_in.moved_to}" * bool(stand_in.moved_to)
                    absent.append(replace(self._at(includer, line, 0, message, tree, includes), stand_in=stand_in))

            users_code, upstream_code, system_code, copies = {}, {}, [], []
            for file, texts in read.texts.items():
                if includes.is_users(file):
                    users_code[self._name(file, tree, includes)] = "".join(texts)
                elif place := tree.relative(file):
                    upstream_code[place] = "".join(texts)
                elif not file.is_relative_to(folder) and self._project.copy_of(file):
                    copies.append(self.shown(file))
                else:
                    system_code += texts
        errors, generated = list(dict.fromkeys(absent + errors)), sorted(set(generated))
        return Compilation(
            dialect, errors, warnings, generated, includes.found, users_code, upstream_code, system_code, copies
        )
