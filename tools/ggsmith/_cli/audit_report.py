"""The plain-text form of `audit`: a summary, with the head of each long list."""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .reports import printable, table

MOST_SHOWN, LONGEST_NAME = 10, 80
_LISTS = {"run paths": "run_paths", "needed libraries": "needed", "exported symbols": "exports"}


class _Shortener:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self.has_cut = False

    def head(self, items: Sequence[Any], most: int = MOST_SHOWN) -> tuple[Sequence[Any], str]:
        """What is shown, and a word on the rest, if there is any."""
        if self._verbose or len(items) <= most:
            return items, ""
        self.has_cut = True
        return items[:most], f"and {len(items) - most:,} more"

    def words(self, names: Sequence[str]) -> str:
        """As many as fit two lines or so, and at least one."""
        fitting = [count for count in range(2, MOST_SHOWN + 1) if len(" ".join(names[:count])) <= 2 * LONGEST_NAME]
        shown, rest = self.head(names, max(fitting, default=1))
        return " ".join([*map(self.name, shown), rest]).strip() or "none"

    def lines(self, label: str, sentences: Sequence[str]) -> list[str]:
        shown, rest = self.head(sentences)
        return [f"{label}: {printable(sentence)}" for sentence in shown] + [rest] * bool(rest)

    def rows(self, header: tuple[str, ...], rows: list[tuple[str, ...]], most: int) -> str:
        shown, rest = self.head(rows, most)
        return f"{table([header, *shown])}\n{rest}".rstrip() if rows else ""

    def name(self, name: str) -> str:
        if self._verbose or len(name) <= LONGEST_NAME:
            return name
        self.has_cut = True
        return f"{name[: LONGEST_NAME - 3]}..."


def _oldest(report: dict[str, Any]) -> str:
    """For each architecture."""
    names = (
        f"{each['oldest']} ({each['level']})" if each["level"] else each["oldest"] or f"no one variant of {arch}"
        for arch, each in report["architectures"].items()
    )
    return " and ".join(names)


def _facts(report: dict[str, Any], shorten: _Shortener) -> str:
    rows = [("oldest CPU", _oldest(report)), ("glibc needed", report["glibc"] or "none")]
    rows += [(f"{key.upper()} needed", report[key]) for key in ("glibcxx", "cxxabi") if report[key]]
    rows += [(label, shorten.words(report[key])) for label, key in _LISTS.items()]
    rows += [("GPU code", " ".join(report["gpu_code"]) or "none")]
    rows += [("allowed functions", f"{report['allowed']:,}")] * bool(report["allowed"])
    return table(rows)


def _files(top: str, report: dict[str, Any], shorten: _Shortener) -> str:
    """Those that need more than the baseline come first."""
    files = sorted(report["files"], key=lambda file: file["oldest"] in ("x64", "neon"))
    rows: list[tuple[str, ...]] = [
        (file["oldest"] or "none", file["glibc"] or "", file["file"].removeprefix(top)) for file in files
    ]
    return shorten.rows(("oldest CPU", "glibc", "file"), rows, MOST_SHOWN) if len(rows) > 1 else ""


def _features(report: dict[str, Any], shorten: _Shortener) -> str:
    rows: list[tuple[str, ...]] = []
    for each in report["features"]:
        place = shorten.name(each["most_in"]["function"])
        place += f", in {posixpath.basename(each['most_in']['file'])}" * (len(report["files"]) > 1)
        rows.append((each["feature"], each["since"] or "none", f"{each['count']:,}", f"{each['functions']:,}", place))
    return shorten.rows(("feature", "since", "instructions", "functions", "most in"), rows, 2 * MOST_SHOWN)


def _verdict(paths: Sequence[str], report: dict[str, Any]) -> str:
    subject, count = paths[0] if len(paths) == 1 else f"the set of {len(paths)} paths", len(report["faults"])
    counted = f": {count:,} faults" if count > 1 else ""
    if report["variant"]:
        return f"{subject} {'fails' if count else 'passes'} as {report['variant']}{counted}"
    return f"{subject} runs on {_oldest(report)}" + f", and fails{counted}" * bool(count)


def text(paths: Sequence[str], report: dict[str, Any], verbose: bool) -> str:
    shorten = _Shortener(verbose)
    parts = [
        _facts(report, shorten),
        _files(f"{Path(paths[0])}/" * (len(paths) == 1), report, shorten),
        _features(report, shorten),
    ]
    functions = report["functions"]
    lines = shorten.lines("note", report["notes"])
    if report["variant"]:  # the first faults are those of the functions, which must not crowd out the others
        lines += shorten.lines("fault", report["faults"][: len(functions)])
        lines += shorten.lines("fault", report["faults"][len(functions) :])
    else:
        uses = [f"{each['file']}: {each['demangled']} uses {', '.join(each['features'])}" for each in functions]
        lines += shorten.lines("function", uses if verbose else []) + shorten.lines("fault", report["faults"])
    lines += ["Code that asks the CPU first counts too, unless --allow names it."] * bool(functions)
    lines += ["--verbose shows all."] * shorten.has_cut
    return "\n\n".join(filter(None, [*parts, "\n".join([*lines, printable(_verdict(paths, report))])]))
