"""Finds the lines of a patch that no hunk counts: its description, and stray changes, which git would drop."""

import itertools
import re
from pathlib import Path

from ..._errors import Error

_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
# What may follow a hunk and start with a sign: another file's header, or the end of a mail's body.
_ENDS_A_HUNK = re.compile(r"--- .*\n\+\+\+ |-- \n|--\n[^-+ \n]")
_FILE_HEADER = re.compile(
    r"(?:Index: .*\n=+\n)?"
    r"(?:diff --git .*\n(?:(?:index|old|new|deleted|similarity|dissimilarity|rename|copy) .*\n)*"
    r"(?:--- .*\n\+\+\+ .*\n|GIT binary patch\n(?:(?:literal|delta) \d+\n(?:.+\n)*\n)+)?"
    r"|(?:diff -.*\n)?--- .*\n\+\+\+ .*\n)"
)


def _end_of_hunk(lines: list[str], at: int, old: int, new: int) -> int:
    """Editors strip the space from an empty line of context."""
    while at < len(lines) and (old > 0 or new > 0):
        sign = lines[at][:1] or " "
        old -= sign in " -"
        new -= sign in " +"
        at += 1
    return at


def _stray_change(lines: list[str], at: int) -> int | None:
    while at < len(lines) and not _ENDS_A_HUNK.match("\n".join(lines[at : at + 2])):
        sign = lines[at][:1] or " "
        if sign in "+-":
            return at
        if sign not in " \\":
            break
        at += 1
    return None


def check_hunk_counts(path: Path, text: str) -> None:
    lines = text.split("\n")
    for at, line in enumerate(lines):
        if header := _HUNK.match(line):
            old, new = (int(count or 1) for count in header.groups())
            if (stray := _stray_change(lines, _end_of_hunk(lines, at + 1, old, new))) is not None:
                raise Error(
                    f"{path}: line {stray + 1} is a change that the hunk at line {at + 1} does not count. "
                    "Correct the counts in its @@ line, or write the patch again with `git diff --output=FILE`."
                )


def split_prose(text: str) -> tuple[str, str]:
    """The lines before the first diff, and all the later ones that are no part of a diff."""
    text = text.removesuffix("\n") + "\n"
    lines = text.split("\n")[:-1]
    starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
    prose: list[list[str]] = [[], []]
    at, in_diffs = 0, False
    while at < len(lines):
        if header := _FILE_HEADER.match(text, starts[at]):
            at, in_diffs = at + header[0].count("\n"), True
        elif in_diffs and (hunk := _HUNK.match(lines[at])):
            at = _end_of_hunk(lines, at + 1, *(int(count or 1) for count in hunk.groups()))
            at += at < len(lines) and lines[at].startswith("\\")  # no newline at the end of the file
        else:
            prose[in_diffs].append(f"{lines[at]}\n")
            at += 1
    return "".join(prose[0]), "".join(prose[1])
