import codecs
import sys

import pytest

from tests.support.commands import CHECKOUT, assert_refused, output_of
from tests.support.repositories import Repository, snapshot, write_files


def test_every_patch_that_we_ship_is_listed_and_applies(tmp_path):
    before = snapshot(CHECKOUT / "native")
    lines = output_of(sys.executable, CHECKOUT / "prepare.py", cwd=tmp_path).splitlines()
    assert lines[:-1] == [f"{patch}: applies" for patch in sorted(CHECKOUT.glob("patches/*.patch"))]
    assert snapshot(CHECKOUT / "native") == before != snapshot(tmp_path / "build/staged/engine")


def test_the_pin_is_staged_with_its_patches_and_the_original_is_unchanged(user):
    first = {"a.c": user.lines(n5="five"), "new.c": "new\n", "notes.txt": None}
    user.add_patch("1.patch", first)
    user.add_patch("2.patch", first, {"a.c": user.lines(n5="FIVE"), "src/b.c": None, "src/c.c": user.lines()})
    user.upstream.commit({"a.c": "later\n"})
    write_files(user.upstream.folder, {"src/b.c": "not committed\n"})
    before = snapshot(user.upstream.folder)
    assert user.prepare(env={"GIT_DIR": user.upstream.folder / ".git"}).returncode == 0  # as inside a git hook
    expected = {"a.c": user.lines(n5="FIVE"), "new.c": "new\n", "src/c.c": user.lines()}
    assert snapshot(user.staged) == {name: text.encode() for name, text in expected.items()}
    assert snapshot(user.upstream.folder) == before


def test_patches_apply_when_the_stage_lies_inside_the_users_own_repository(user):
    user.add_patch("1.patch", {"a.c": user.lines(n5="five")})
    Repository(user.folder)
    user.prepare()
    assert (user.staged / "a.c").read_text() == user.lines(n5="five")


def test_one_report_has_every_failure_and_nothing_is_staged(user):
    for number, change in enumerate([{"n5": "five"}, {"n15": "fifteen"}, {"n25": "twenty-five"}, {"n35": "x"}]):
        user.add_patch(f"{number}.patch", {"a.c": user.lines(**change)})
    user.prepare()
    before = snapshot(user.folder / "build")
    user.pin = user.upstream.commit({"a.c": user.lines(n15="theirs", n35="theirs")})
    user.write_manifest('[sources.another]\npath = "upstream"')
    result = user.prepare()
    assert result.returncode == 1 and result.stderr.startswith("error: nothing was staged")
    assert [f"{n}.patch: conflicts" in result.stderr for n in range(4)] == [False, True, False, True]
    assert "+fifteen" in result.stderr and snapshot(user.folder / "build") == before


def test_staging_again_touches_only_what_changed(user):
    user.prepare()
    times = {name: (user.staged / name).stat().st_mtime_ns for name in ("a.c", "src/b.c")}
    (user.staged / "stray.o").touch()
    user.add_patch("1.patch", {"a.c": user.lines(n5="five")})
    user.write_manifest()
    user.prepare()
    assert [(user.staged / name).stat().st_mtime_ns > time for name, time in times.items()] == [True, False]
    assert not (user.staged / "stray.o").exists()


def test_a_pattern_gives_its_patches_in_order_and_once(user):
    steps = [{"a.c": user.lines(n5=text)} for text in ("first", "second", "third")]
    for count, name in enumerate(["z.patch", "1.patch", "2.patch"], 1):
        user.add_patch(name, *steps[:count])
    write_files(user.folder, {"patches/notes.txt": "", "patches/.hidden.patch": ""})
    user.patches = ["patches/z.patch", "patches/*.patch"]
    assert user.prepare().stdout.count("applies") == 3
    assert (user.staged / "a.c").read_text() == user.lines(n5="third")


def test_an_overlay_joins_the_source_before_the_patches(user):
    (user.upstream.folder / "link.txt").symlink_to(user.folder / "outside.txt")
    user.start({})
    user.add_patch("1.patch", {"src/own.c": user.lines()}, {"src/own.c": user.lines(n5="five")})
    own = {"mine/own.c": user.lines(), "mine/deep/x.h": "x", "one.txt": "one", "outside.txt": "outside"}
    write_files(user.folder, own)
    (user.folder / "mine/linked.txt").symlink_to("../one.txt")
    user.write_manifest('overlay = { "mine" = "src", "one.txt" = "link.txt", "mine/deep/x.h" = "a.c" }')
    assert user.prepare().returncode == 0
    expected = {"src/b.c": user.lines(), "src/own.c": user.lines(n5="five"), "src/deep/x.h": "x", "a.c": "x"}
    expected |= {"src/linked.txt": "one", "link.txt": "one", "notes.txt": "notes\n"}
    assert snapshot(user.staged) == {name: text.encode() for name, text in expected.items()}
    assert {name: (user.folder / name).read_text() for name in own} == own


def test_an_overlay_that_cannot_be_placed_is_refused(user):
    (user.upstream.folder / "away").symlink_to(user.folder)
    user.start({})
    write_files(user.folder, {"one.txt": "one"})
    for place, cause in [("src", "is a folder"), ("a.c/one.txt", "below a file"), ("away/two.txt", "behind a link")]:
        user.write_manifest(f'overlay = {{ "one.txt" = "{place}" }}')
        assert_refused(user.prepare(), "one.txt", cause)
    assert not user.staged.exists() and not (user.folder / "two.txt").exists()


SAVED = {
    "with a BOM": lambda content: codecs.BOM_UTF8 + content,
    "with CRLF": lambda content: content.replace(b"\n", b"\r\n"),
    "with no last newline": lambda content: content.rstrip(),
    "with blank lines after it": lambda content: content + b"\n\n",
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_editors_save_them(user, save):
    patch = user.add_patch("1.patch", {"a.c": user.lines(n5="fünf")})
    user.write_manifest()
    for path in (patch, user.manifest):
        path.write_bytes(save(path.read_bytes()))
    assert user.prepare().returncode == 0
    assert (user.staged / "a.c").read_bytes() == user.lines(n5="fünf").encode()


@pytest.mark.parametrize(
    "command",
    [
        ("format-patch", "--stdout", "-2"),
        ("diff", "--no-prefix", "HEAD~2"),
        ("diff", "--src-prefix=a/upstream/", "--dst-prefix=b/upstream/", "HEAD~2"),
    ],
    ids=" ".join,
)
def test_patches_as_people_make_them_apply_to_a_plain_folder(user, command):
    user.add_patch("1.patch", {"src/b.c": user.lines(n5="five")}, {"src/b.c": user.lines(n5="5")}, command=command)
    user.manifest.write_text('[sources.engine]\npath = "upstream"\npatches = ["patches/1.patch"]')
    assert user.prepare().returncode == 0
    assert (user.staged / "src/b.c").read_text() == user.lines(n5="5") and not (user.staged / ".git").exists()


def test_a_source_with_crlf_and_attributes_keeps_its_committed_bytes(user):
    attributes = "dos.c -text\na.c eol=crlf\nnotes.txt export-ignore\n"
    user.start({".gitattributes": attributes, "dos.c": user.lines().replace("\n", "\r\n")})
    changes = {"dos.c": user.lines(n5="five").replace("\n", "\r\n"), "a.c": user.lines(n5="five")}
    user.add_patch("1.patch", changes)
    assert user.prepare().returncode == 0
    assert snapshot(user.staged).items() >= {(name, text.encode()) for name, text in changes.items()}
    assert (user.staged / "notes.txt").exists()


def test_a_patch_that_undoes_part_of_an_earlier_one_is_not_taken_for_upstream(user):
    both = {"a.c": user.lines(n5="five", n25="twenty-five")}
    user.add_patch("1.patch", both)
    user.add_patch("2.patch", both, {"a.c": user.lines(n5="five")})
    assert user.prepare().stderr == ""
    assert (user.staged / "a.c").read_text() == user.lines(n5="five")


def test_a_url_is_fetched_once(user):
    user.write_manifest()
    user.manifest.write_text(user.manifest.read_text().replace("upstream", user.upstream.folder.as_uri()))
    for _ in range(2):
        assert user.prepare(env={"GGSMITH_CACHE": user.folder / "cache"}).returncode == 0
        assert (user.staged / "a.c").exists()
        user.upstream.folder = user.upstream.folder.rename(user.upstream.folder.with_suffix(".away"))


def test_a_folder_that_holds_the_stage_is_not_copied_into_itself(user):
    user.manifest.write_text('[sources.engine]\npath = "."')
    assert [user.prepare().returncode for _ in range(2)] == [0, 0]
    assert (user.staged / "upstream/a.c").exists() and not (user.staged / "build/staged").exists()


def test_a_folder_that_was_not_staged_is_never_replaced(user):
    write_files(user.staged, {"precious": "work"})
    assert_refused(user.prepare(), "build/staged/engine", "not a staged tree")
    assert snapshot(user.staged) == {"precious": b"work"}


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("", "[sources.NAME]"),
        ("[source.engine]\npath = 'upstream'", "it has source"),
        ("[sources.engine\n", "not valid TOML"),
        ("[sources.engine]\npatches = []", "exactly one"),
        ("[sources.engine]\npath = 'upstream'\npatchs = []", "'patchs'"),
        ("[sources.engine]\npath = 'upstream'\npatches = 'a.patch'", 'patches = ["..."]'),
        ("[sources.engine]\npath = 'upstream'\npatches = ['lost.patch']", "lost.patch"),
        ("[sources.engine]\npath = 'upstream'\npatches = ['*.patch']", "*.patch"),
        ("[sources.engine]\npath = 'upstream'\noverlay = { lost = 'a' }", "lost, which does not exist"),
        ("[sources.engine]\npath = 'upstream'\noverlay = { upstream = '../a' }", "outside the source"),
        ("[sources.engine]\npath = 'upstream'\noverlay = ['a']", 'overlay = { "..." = "..." }'),
        ("[sources.engine]\npath = 'nowhere'", "nowhere"),
        ("[sources.engine]\ngit = 'upstream'\nrev = 'main'", "full commit id"),
        ("[sources.engine]\ngit = 'upstream'", "full commit id"),
        ("[sources.'../up']\npath = 'upstream'", "cannot name a folder"),
    ],
)
def test_a_bad_manifest_is_refused(user, manifest, cause):
    user.manifest.write_text(manifest)
    assert_refused(user.prepare(), "sources.toml", cause)


def test_other_bad_input_is_refused(user):
    patch = user.add_patch("1.patch", {"a.c": user.lines(n5="five")})
    text = patch.read_text()
    for content, cause in [
        (b"", "not a patch"),
        (text.encode("utf-16"), "UTF-8"),
        (text[:-20].encode(), "corrupt"),
        (text.replace("/a.c", "/../../../../a.c").encode(), "outside its source"),
    ]:
        patch.write_bytes(content)
        assert_refused(user.prepare(), "patches/1.patch", cause)
    user.pin = "1" * 40
    user.write_manifest()
    assert_refused(user.prepare(), "upstream has no commit")
    user.manifest.write_text("[sources]", "utf-16")
    assert_refused(user.prepare(), "sources.toml", "Save it as UTF-8")
    assert not user.staged.exists()
