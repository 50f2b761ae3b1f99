"""Patches that were edited by hand, so that a hunk has more changes than it counts."""

import pytest

from tests.support.commands import assert_refused, output_of

HUNK = "--- a/a.c\n+++ b/a.c\n@@ -39,2 +39,3 @@\n line 39\n line 40\n+one\n"
NEW_FILE = "--- /dev/null\n+++ b/new.c\n@@ -0,0 +1 @@\n+one\n"
MIDDLE = "--- a/a.c\n+++ b/a.c\n@@ -4,3 +4,3 @@\n line 4\n-line 5\n+five\n line 6\n"


def prepare_with(user, text):
    (user.folder / "own.patch").write_text(text)
    user.patches = ["own.patch"]
    return user.prepare()


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"{HUNK}+two\n", 7),
        (f"{NEW_FILE}+two\n{HUNK}", 5),
        (f"{NEW_FILE}\n+two\n", 6),
        (f"{MIDDLE} line 7\n-line 8\n", 9),
    ],
    ids=["at the end", "in a new file", "after an empty line", "a removal"],
)
def test_a_change_that_no_hunk_counts_is_refused_with_its_line(user, text, line):
    assert_refused(prepare_with(user, text), f"own.patch: line {line} ")
    assert not user.staged.exists()


def test_mails_with_lists_and_signatures_are_not_taken_for_changes(user):
    for files in ({"a.c": user.lines(n5="-- five")}, {"a.c": user.lines(n5="five", n30="++ thirty")}):
        user.upstream.commit(files)
    git = ["git", "-C", user.upstream.folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    output_of(*git, "commit", "--amend", "-m", "Change two lines\n\n- five\n+ thirty")
    assert prepare_with(user, output_of(*git, "format-patch", "--stdout", "-2")).returncode == 0
    assert (user.staged / "a.c").read_text() == user.lines(n5="five", n30="++ thirty")
