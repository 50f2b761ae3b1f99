import pytest

from tests.support.commands import assert_refused
from tests.support.repositories import snapshot, write_files


def statuses(report):
    return [patch["status"] for patch in report["patches"]]


def test_each_patch_gets_its_verdict(user):
    user.start({"doomed.c": "doomed\n"})
    user.add_patch("applies.patch", {"a.c": user.lines(n5="five")})
    user.add_patch("upstream.patch", {"a.c": user.lines(n15="fifteen")})
    user.add_patch("moved.patch", {"src/b.c": user.lines(n5="five")})
    user.add_patch("gone.patch", {"doomed.c": "saved\n"})
    user.add_patch("conflicts.patch", {"a.c": user.lines(n25="fine", n35="ours")})
    theirs = {"a.c": "first\n" + user.lines(n15="fifteen", n35="theirs"), "doomed.c": None}
    report = user.bump(theirs | {"src/b.c": None, "lib/renamed.c": user.lines(n40="edited")}, "--write")

    assert statuses(report) == ["applies", "already upstream", "target gone", "target gone", "conflicts"]
    assert [patch["gone"] for patch in report["patches"][2:4]] == [{"src/b.c": "lib/renamed.c"}, {"doomed.c": None}]
    (conflict,) = report["patches"][4]["conflicts"]
    assert conflict.startswith("a.c:32\n@@ -32,") and "-line 35\n+ours" in conflict and "fine" not in conflict
    assert not report["written"] and user.pin in user.manifest.read_text() and not (user.folder / "build").exists()

    text = user.prepare("bump", "engine", "main").stdout
    assert all(part in text for part in ("moved.patch: target gone", "src/b.c moved to lib/renamed.c", "    +ours"))


def test_write_moves_the_pin_and_no_other_byte_and_the_result_stages(user):
    user.add_patch("1.patch", {"a.c": user.lines(n5="five")})
    user.add_patch("2.patch", {"a.c": user.lines(n25="merged")})
    user.write_manifest()
    other = f'# since {user.pin}\n[sources.other]\ngit = "upstream"\nrev = "{user.pin}"\n'
    template = (other + user.manifest.read_text().replace(user.pin, "PIN")).replace("\n", "\r\n").encode()
    user.manifest.write_bytes(template.replace(b"PIN", user.pin.encode()))
    new = user.upstream.commit({"a.c": user.lines(n25="merged")})
    user.upstream.git("tag", "--annotate", "v2", "--message", "Second")

    before = snapshot(user.folder)
    assert user.prepare("bump", "engine", "v2").returncode == 0 and snapshot(user.folder) == before
    assert user.prepare("bump", "engine", "v2", "--write").returncode == 0
    assert user.manifest.read_bytes() == template.replace(b"PIN", new.encode())
    assert "warning: patches/2.patch is already in engine" in user.prepare().stderr
    assert (user.staged / "a.c").read_text() == user.lines(n5="five", n25="merged")


@pytest.mark.parametrize("spell", [lambda id: id[:9], str.upper, lambda id: "HEAD~1", lambda id: "main^"])
def test_any_spelling_of_a_commit(user, spell):
    wanted = user.upstream.commit({"x": "1"})
    user.upstream.commit({"x": "2"})
    assert user.prepare("bump", "engine", spell(wanted), "--write").returncode == 0
    assert wanted in user.manifest.read_text()


def test_stacked_patches_that_both_went_upstream(user):
    first, second = {"a.c": user.lines(n5="five")}, {"a.c": user.lines(n5="FIVE")}
    user.add_patch("1.patch", first)
    user.add_patch("2.patch", first, second)
    assert statuses(user.bump(second)) == ["already upstream"] * 2


def test_a_patch_is_still_upstream_after_the_lines_near_it_changed(user):
    user.add_patch("1.patch", {"a.c": user.lines(n15="fifteen")})
    assert statuses(user.bump({"a.c": user.lines(n12="since", n15="fifteen")})) == ["already upstream"]


def test_a_patch_that_is_half_upstream_conflicts(user):
    user.add_patch("1.patch", {"a.c": user.lines(n5="five", n25="twenty-five")})
    assert statuses(user.bump({"a.c": user.lines(n5="five")})) == ["conflicts"]


def test_a_merged_patch_does_not_slide_onto_code_that_repeats(user):
    user.start({"twice.c": user.lines() * 2})
    merged = {"twice.c": user.lines(n15="fifteen") + user.lines()}
    user.add_patch("1.patch", merged)
    assert statuses(user.bump({})) == ["applies"]
    assert statuses(user.bump(merged)) == ["already upstream"]


def test_a_new_file_that_upstream_also_made_conflicts(user):
    user.add_patch("1.patch", {"new.c": "ours\n"})
    (patch,) = user.bump({"new.c": "theirs\n"})["patches"]
    assert patch["status"] == "conflicts" and "already exists" in patch["conflicts"][0]


def test_a_patch_names_the_commit_that_broke_it_and_not_one_that_made_it_drift(user):
    user.add_patch("1.patch", {"a.c": user.lines(n15="fifteen")})
    user.upstream.commit({"a.c": user.lines(n12="near")})
    culprit = user.upstream.commit({"a.c": user.lines(n12="near", n15="theirs")})
    (patch,) = user.bump({"x": "1"}, "--refresh")["patches"]
    assert (patch["drifted"], patch["commit"]["id"]) == (False, culprit)
    assert user.pin in user.manifest.read_text()


def test_refresh_rewrites_only_the_patches_that_drifted_and_keeps_their_words(user):
    first = {"a.c": user.lines(n15="fifteen"), "new.txt": "no newline", "notes.txt": None}
    mail = user.add_patch("1.patch", first, command=("format-patch", "--stdout", "-1"))
    stacked = user.add_patch("2.patch", first, {"a.c": user.lines(n15="fifteen", n35="ours")})
    moved = user.add_patch("3.patch", {"src/b.c": user.lines(n5="five")})
    moved.write_bytes(b"\xef\xbb\xbf" + f"Why\n- a list\n\n{moved.read_text()}".replace("\n", "\r\n").encode())
    theirs = {"a.c": "first\n" + user.lines(n12="near"), "src/b.c": None, "lib/b.c": user.lines(n7="near")}
    words, untouched = mail.read_text().partition("diff --git")[0], stacked.read_bytes()
    signature = mail.read_text().rpartition("\n-- \n")[2]

    report = user.bump(theirs, "--write")
    assert [patch["drifted"] for patch in report["patches"]] == [True, False, True]
    assert report["breaks"] and not report["written"] and not report["refreshed"]

    assert user.bump({}, "--refresh")["refreshed"] == ["patches/1.patch", "patches/3.patch"]
    assert mail.read_text().startswith(f"{words}diff --git") and mail.read_text().endswith(f"\n-- \n{signature}")
    assert moved.read_bytes().startswith(b"\xef\xbb\xbfWhy\r\n- a list\r\n\r\ndiff --git a/lib/b.c b/lib/b.c\r\n")
    assert stacked.read_bytes() == untouched and user.prepare().returncode == 0
    assert {name: content.decode() for name, content in snapshot(user.staged).items()} == {
        "a.c": "first\n" + user.lines(n12="near", n15="fifteen", n35="ours"),
        "lib/b.c": user.lines(n5="five", n7="near"),
        "new.txt": "no newline",
    }


def test_a_patch_that_another_source_has_is_not_refreshed(user):
    user.add_patch("1.patch", {"notes.txt": "notes\nmine\n"})
    user.write_manifest()
    user.manifest.write_text(user.manifest.read_text() + user.manifest.read_text().replace("engine", "other"))
    user.upstream.commit({"notes.txt": None, "docs/notes.txt": "notes\n"})
    before = snapshot(user.folder)
    assert_refused(user.prepare("bump", "engine", "main", "--refresh"), "1.patch", "other")
    assert snapshot(user.folder) == before


def test_force_moves_the_pin_and_still_reports_the_break(user):
    user.add_patch("1.patch", {"notes.txt": "mine\n"})
    new = user.upstream.commit({"notes.txt": "theirs\n"})
    result = user.prepare("bump", "engine", "main", "--force")
    assert result.returncode == 0 and "1.patch: conflicts" in result.stdout and "breaks the above" in result.stdout
    assert new in user.manifest.read_text()


def test_patches_alone_need_no_compiler(user):
    user.add_patch("1.patch", {"a.c": user.lines(n5="five")})
    result = user.prepare("bump", "engine", "main", env={"CC": "no-such-cc"})
    assert result.returncode == 0 and "a.c: it takes a C and a C++ compiler" in result.stdout


def test_an_overlay_that_hides_a_change_is_named(user):
    write_files(user.folder, {"mine.txt": "mine\n"})
    user.write_manifest('overlay = { "mine.txt" = "notes.txt" }')
    report = user.bump({"notes.txt": "newer\n"})
    assert {"file": "mine.txt", "reason": "it hides upstream's changes to notes.txt"} in report["unchecked"]
    assert not report["breaks"] and not report["complete"]


def test_bad_input_is_refused(user):
    assert_refused(user.prepare("bump", "enjine", "main"), "enjine", "engine")
    assert_refused(user.prepare("bump", "engine", "no-such-tag"), "no commit 'no-such-tag'")
    user.write_manifest('used_by = ["servr/*.cpp"]')
    assert_refused(user.prepare("bump", "engine", "main"), "servr/*.cpp", "matches no file")
    assert_refused(user.prepare("bump", "engine", "main", "--build"), "no [build]")
    user.write_manifest('check_includes = ["inclde"]')
    assert_refused(user.prepare("bump", "engine", "main"), "check_includes", "inclde")
    user.manifest.write_text("[sources.engine]\npath = 'upstream'")
    assert_refused(user.prepare("bump", "engine", "main"), "no pin")
