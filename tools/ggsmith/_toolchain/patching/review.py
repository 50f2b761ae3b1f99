"""What a new pin does, as text and as JSON."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .functions import LostFunction
from .history import Commit
from .includes import Absence
from .series import Outcome
from .syntax import Diagnostic

_MOST_SHOWN = 10  # of the errors of one commit, and of the warnings


@dataclass(frozen=True)
class Checked:
    file: str
    language: str
    standard: str
    compiler: str


@dataclass(frozen=True)
class Gap:
    """Something that was not checked, or only in part."""

    file: str | None
    reason: str
    is_users: bool = False

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}" if self.file else self.reason


def _indented(*texts: object) -> Iterator[str]:
    return (f"    {line}" for text in texts for line in str(text).splitlines())


def _first_few(diagnostics: list[Diagnostic]) -> Iterator[str]:
    yield from _indented(*diagnostics[:_MOST_SHOWN])
    if len(diagnostics) > _MOST_SHOWN:
        yield f"    and {len(diagnostics) - _MOST_SHOWN} more, which --json lists"


def _place_and_message(diagnostic: Diagnostic) -> dict[str, Any]:
    return {name: getattr(diagnostic, name) for name in ("file", "line", "column", "message")}


@dataclass
class Review:
    source: str
    old_rev: str
    new_rev: str
    patches: list[Outcome]
    refreshing: bool  # so a patch that only drifted is no break
    errors: list[Diagnostic] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)
    functions: dict[Diagnostic, LostFunction] = field(default_factory=dict)
    commits: Mapping[Hashable, Commit] = field(default_factory=dict)  # by a patch's path, or an error's identity
    checked: list[Checked] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    built: bool = False
    build_error: str | None = None

    @property
    def broken_patches(self) -> list[Outcome]:
        return [each for each in self.patches if each.breaks and not (self.refreshing and each.refreshed)]

    @property
    def breaks(self) -> bool:
        return bool(self.broken_patches or self.errors or self.build_error)

    @property
    def files_in_doubt(self) -> set[str | None]:
        return {gap.file for gap in self.gaps if gap.is_users}

    def _commit(self, key: Hashable) -> dict[str, Any]:
        return {"commit": asdict(self.commits[key]) if key in self.commits else None}

    def _headers(self) -> list[dict[str, Any]]:
        includers: dict[tuple[str, str | None], set[str]] = {}
        for error in self.errors:
            if (lost := error.stand_in) and lost.absence == Absence.GONE:
                includers.setdefault((lost.header, lost.moved_to), set()).add(error.file)
        return [
            {"header": name, "moved_to": to, "included_by": sorted(files)} for (name, to), files in includers.items()
        ]

    def _functions(self) -> Iterator[dict[str, Any]]:
        for name, function in sorted({function.name: function for function in self.functions.values()}.items()):
            callers = {error.file for error, each in self.functions.items() if each.name == name}
            yield asdict(function) | {"called_by": sorted(callers)}

    def as_json(self) -> dict[str, Any]:
        patches = [
            {"patch": str(each.patch), "status": each.status, "gone": each.gone, "conflicts": each.conflicts}
            | {"drifted": bool(each.refreshed)}
            | self._commit(each.patch)
            for each in self.patches
        ]
        return {name: getattr(self, name) for name in ("source", "old_rev", "new_rev", "breaks")} | {
            "patches": patches,
            "errors": [_place_and_message(error) | self._commit(error.identity) for error in self.errors],
            "warnings": [_place_and_message(warning) for warning in self.warnings],
            "headers": self._headers(),
            "functions": list(self._functions()),
            "checked": [asdict(each) for each in self.checked],
            "unchecked": [{"file": gap.file, "reason": gap.reason} for gap in self.gaps],
            "complete": not self.files_in_doubt,
            "build": {"error": self.build_error} if self.built else None,
        }

    def _patch_lines(self) -> Iterator[str]:
        for outcome in self.patches:
            if outcome.refreshed and self.refreshing:
                yield f"{outcome.patch}: only drifted"
                continue
            yield str(outcome)
            if outcome.patch in self.commits:
                yield from _indented(self.commits[outcome.patch])
            if outcome.refreshed:
                yield from _indented("It only drifted, and --refresh rewrites it for the new pin.")

    def _error_lines(self) -> Iterator[str]:
        by_commit: dict[Commit | None, list[Diagnostic]] = {}
        for error in self.errors:
            by_commit.setdefault(self.commits.get(error.identity), []).append(error)
        for commit, errors in by_commit.items():
            yield f"New errors {commit}" if commit else "New errors:"
            yield from _first_few(errors)
            yield from _indented(*dict.fromkeys(str(self.functions[each]) for each in errors if each in self.functions))
        if self.warnings:
            yield "New warnings, which break nothing:"
            yield from _first_few(self.warnings)

    def _coverage_lines(self) -> Iterator[str]:
        files: dict[str, list[str]] = {}
        for each in self.checked:
            files.setdefault(f"{each.standard} with {each.compiler}", []).append(each.file)
        for how, names in files.items():
            yield f"Compiled at both pins as {how}"
            yield from _indented(*names)
        if self.build_error:
            yield from ("The build fails at the new pin:", *_indented(self.build_error))
        elif self.built:
            yield "One variant builds at the new pin."
        yield from ("Not checked:", *_indented(*self.gaps))

    def __str__(self) -> str:
        heading = f"{self.source}: {self.old_rev[:12]} to {self.new_rev[:12]}"
        return "\n".join([heading, *self._patch_lines(), *self._error_lines(), *self._coverage_lines()])
