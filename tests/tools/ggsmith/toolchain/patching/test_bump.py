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


API = """
#include "types.h"
#ifdef __cplusplus
extern "C" {
#endif
struct lib_model { int (*member)(int); };
LIB_API struct lib_model *lib_open(const char *path, int flags);
LIB_API void lib_close(struct lib_model *model);
LIB_API int lib_unused(void);
LIB_API int lib_mentioned(void);
#ifdef __cplusplus
}
#endif
"""

SERVER = """
#include <vector>
#include "lib.h"
#include "common/log.h"
#include "own.h"
// lib_mentioned();
void serve() {
    auto model = lib_open("lib_mentioned()", lib_size(0));
    options.lib_mentioned();
    log_line("ready");
    atexit_with(lib_close, model);
}
"""


@pytest.fixture
def caller(user):
    headers = {
        "include/lib.h": API,
        "include/types.h": "int lib_size(int n);\n",
        "common/log.h": "void log_line(char *);",
    }
    user.start(headers)
    write_files(user.folder, {"server/main.cpp": SERVER, "server/own.h": "static void own() {}"})
    user.write_manifest('used_by = ["server/*.cpp"]')
    return user


def changes(report):
    return {function["name"]: function["change"] for function in report["functions"]}


def test_only_what_the_users_code_needs_is_reported(caller):
    edited = API.replace("int flags", "long flags").replace("lib_close", "lib_free")
    edited = edited.replace("lib_unused(void)", "lib_unused(int)").replace("lib_mentioned", "lib_renamed")
    files = {
        "include/lib.h": edited,
        "include/types.h": "",
        "common/log.h": None,
        "util/log.h": "void log_line(char *);",
    }
    report = caller.bump(files)
    assert report["breaks"]
    assert report["headers"] == [
        {"header": "common/log.h", "moved_to": "util/log.h", "included_by": ["server/main.cpp"]}
    ]
    assert changes(report) == {"lib_close": "removed", "lib_open": "changed", "lib_size": "removed"}
    text = caller.prepare("bump", "engine", "main").stdout
    assert "was lib_model * lib_open(const char *, int)\n    now lib_model * lib_open(const char *, long)" in text


@pytest.mark.parametrize(
    "declaration",
    [
        "LIB_API struct lib_model *\nlib_open(const char * file_name, /* how, (really) */\n  int mode);",
        "NEW_API lib_model* lib_open(char const*, const int);",
        'LIB_DEPRECATED(LIB_API struct lib_model *lib_open(const char path[], int flags), "use lib_load(), please");',
        "extern __attribute__((malloc)) struct lib_model *lib_open(const char *restrict p, int f) NONNULL(1);",
        "LIB_PUBLIC(struct lib_model *) lib_open(const char *path, int flags = 0);",
        "static inline struct lib_model *lib_open(const char *path, int flags) { return lib_load(path, flags, '{'); }",
        "#define lib_open(path, flags) \\\n  lib_load(path, flags, 0)",
        '#include "open.h"',
    ],
)
def test_a_change_that_no_caller_can_notice_is_not_one(caller, declaration):
    old = "LIB_API struct lib_model *lib_open(const char *path, int flags);"
    assert not caller.bump({"include/lib.h": API.replace(old, declaration), "include/open.h": old})["breaks"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("struct lib_model *lib_open", "int lib_open"),
        ("const char *path", "char *path"),
        ("const char *path", "const char **path"),
        ("int flags)", "int flags, ...)"),
        ("int flags)", "unsigned flags)"),
        ("int flags)", "int (*flags)(int))"),
        ("const char *path, int flags", "int flags, const char *path"),
    ],
)
def test_a_change_of_types_is_one(caller, old, new):
    assert changes(caller.bump({"include/lib.h": API.replace(old, new)})) == {"lib_open": "changed"}


def test_a_function_that_moved_out_of_the_included_headers(caller):
    (function,) = caller.bump({"include/types.h": "", "include/sizes.h": "int lib_size(int count);"})["functions"]
    assert (function["change"], function["moved_to"]) == ("moved", "include/sizes.h")


def test_a_function_that_a_patch_keeps_is_not_lost(caller):
    caller.start({"include/types.h": caller.lines().replace("line", "//")})
    caller.add_patch("1.patch", {"include/types.h": caller.lines(n9="int lib_size(int);").replace("line", "//")})
    caller.write_manifest('used_by = ["server/*.cpp"]')
    assert not caller.bump({"x": "1"})["breaks"]


def test_bad_input_is_refused(user):
    assert_refused(user.prepare("bump", "enjine", "main"), "enjine", "engine")
    assert_refused(user.prepare("bump", "engine", "no-such-tag"), "no commit 'no-such-tag'")
    user.write_manifest('used_by = ["servr/*.cpp"]')
    assert_refused(user.prepare("bump", "engine", "main"), "servr/*.cpp", "matches no file")
    user.manifest.write_text("[sources.engine]\npath = 'upstream'")
    assert_refused(user.prepare("bump", "engine", "main"), "no pin")
