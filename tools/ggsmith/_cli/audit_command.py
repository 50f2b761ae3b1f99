"""`ggsmith audit`."""

import argparse
import json
import re
import sys
from pathlib import Path

from .._api import auditing
from .._errors import Error
from . import audit_report


def _patterns(text: str) -> list[str]:
    """A comma before a space is a part of a C++ name, as in `f(int, int)`."""
    return re.split(r",(?! )", text)


def _listed_in(path: str) -> list[str]:
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise Error(f"{path} is not valid UTF-8. Save it as UTF-8, with one pattern on each line.") from None
    return [pattern for line in lines if (pattern := re.sub(r"(^|\s)#.*", "", line).strip())]


def audit(args: argparse.Namespace) -> None:
    names = ("glibc", "glibcxx", "cxxabi", "relocatable", "libraries", "exports")
    allow = [*(args.allow or []), *(pattern for path in args.allow_file or [] for pattern in _listed_in(path))]
    rules = {name: getattr(args, name) for name in names}
    report = auditing.audit(args.paths, args.variant, allow=allow, skip=args.skip or [], **rules)
    print(json.dumps(report) if args.json else audit_report.text(args.paths, report, args.verbose), flush=True)
    if report["faults"]:
        sys.exit(1)


def add_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("paths", nargs="+", metavar="PATH", help="a binary, a static library, a folder, an archive or a wheel")
    add("--variant", metavar="NAME", help="the CPU that it must run on; without this, the oldest that does is named")
    for flag, library in (("--glibc", "glibc"), ("--glibcxx", "GLIBCXX"), ("--cxxabi", "CXXABI")):
        add(flag, metavar="VERSION", help=f"also fail if it needs a newer {library}")
    add("--relocatable", action="store_true", help="also fail on a run path without $ORIGIN, or a missing one")
    for flag, explanation in (
        ("--libraries", "also fail on a needed library that matches none of these"),
        ("--exports", "also fail on an exported symbol that matches none of these"),
        ("--allow", "functions and files that run only after the CPU was asked"),
        ("--skip", "files to leave out"),
    ):
        add(flag, action="extend", type=_patterns, metavar="PATTERN,...", help=explanation)
    add("--allow-file", action="append", metavar="FILE", help="patterns as for --allow, one on each line")
    add("-v", "--verbose", action="store_true", help="shorten no list")
    add("--json", action="store_true")
