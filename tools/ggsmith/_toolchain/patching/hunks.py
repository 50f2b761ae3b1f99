"""Finds the lines of a patch that no hunk counts. git takes them for text between two patches, and drops them."""

import re
from pathlib import Path

from ..._errors import Error

_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
# What may follow a hunk and start with a sign: another file's header, or the end of a mail's body.
_ENDS_A_HUNK = re.compile(r"--- .*\n\+\+\+ |-- \n|--\n[^-+ \n]")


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
