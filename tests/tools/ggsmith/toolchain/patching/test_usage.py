"""bump's verdict on the user's code."""

import json
from pathlib import Path

import pytest
import SCons

from tests.support.commands import GGSMITH, assert_refused, find_tool, run
from tests.support.repositories import snapshot, write_files

API = """\
#include "types.h"
#define LIB_MAX 8
enum lib_mode { LIB_FAST, LIB_SLOW };
struct lib_model *lib_open(const char *path, int flags);
void lib_close(struct lib_model *model);
int lib_unused(void);
"""
TYPES = "struct lib_model { int layers; };\n"
MAIN = """\
#include <string.h>
#include <lib.h>
#include "log.h"
#include "own.h"
int main(void) {
    struct lib_model *model = lib_open("lib_unused()", 0);
    own(model->layers);
    own(LIB_SLOW);
    own(LIB_MAX);
    lib_close(model);
    return log_line("done");
}
"""
FILES = {
    "include/lib.h": API,
    "core/include/types.h": TYPES,
    "common/log.h": "int log_line(const char *text);\n",
    "backends/other/log.h": "int other_log(void);\n",
    "common/string.h": "#error only for systems that lack it\n",
}


@pytest.fixture
def caller(user):
    user.start(FILES)
    write_files(user.folder, {"server/main.c": MAIN, "utilities/own.h": "void own(int value);\n"})
    user.write_manifest('used_by = ["server/*"]')
    return user


def lines(report):
    return sorted({error["line"] for error in report["errors"]})


def reasons(report):
    return "\n".join(f"{gap['file']}: {gap['reason']}" for gap in report["unchecked"])


def test_each_break_is_found_with_its_commit(caller):
    api, culprits = API, {}
    for line, old, new in [(8, ", LIB_SLOW", ""), (9, "LIB_MAX", "LIB_MOST"), (10, "lib_close", "lib_free")]:
        caller.upstream.commit({"notes.txt": f"before {line}"})
        culprits[line] = caller.upstream.commit({"include/lib.h": (api := api.replace(old, new))})
    culprits[7] = caller.upstream.commit({"core/include/types.h": TYPES.replace("layers", "depth")})
    culprits[6] = caller.upstream.commit({"include/lib.h": api.replace("int flags", "int flags, int more")})

    report = caller.bump({"notes.txt": "last"}, "--write")
    assert {error["line"]: error["commit"]["id"] for error in report["errors"]} == culprits
    assert {error["file"] for error in report["errors"]} == {"server/main.c"}
    assert {each["name"]: each["change"] for each in report["functions"]} == {
        "lib_close": "removed",
        "lib_open": "changed",
    }
    assert report["complete"] and not report["written"]


def test_what_compiles_is_no_break(caller):
    api = API.replace("int flags", "long mode, ...").replace("lib_unused(void)", "lib_unused(int)")
    api = api.replace("void lib_close", "__attribute__((deprecated)) void lib_close")
    files = {"include/lib.h": api, "common/log.h": "#define log_line(text) 0\n", "tests/own.h": "#error theirs\n"}
    report = caller.bump(files | {"core/include/types.h": None, "base/types.h": TYPES})
    assert not report["breaks"] and report["complete"]
    assert [(warning["line"], "deprecated" in warning["message"]) for warning in report["warnings"]] == [(10, True)]


def test_a_header_that_is_gone_is_not_replaced_by_a_namesake_and_hides_no_other_break(caller):
    files = {"common/log.h": None, "common/logging.h": FILES["common/log.h"], "include/lib.h": API + "#undef LIB_MAX\n"}
    report = caller.bump(files)
    assert report["headers"] == [{"header": "log.h", "moved_to": "common/logging.h", "included_by": ["server/main.c"]}]
    assert lines(report) == [3, 9]


@pytest.mark.slow
def test_a_header_in_another_folder_leaves_the_verdict_open(caller):
    caller.upstream.commit({"common/log.h": None, "tools/log.h": FILES["common/log.h"]})
    result = caller.prepare("bump", "engine", "main")
    assert result.returncode == 0 and "common/log.h is now tools/log.h" in result.stdout
    assert "1 of your files could not be checked in full" in result.stdout and "Nothing breaks" not in result.stdout


def test_a_file_that_never_compiled_is_checked_as_far_as_it_goes(caller):
    more = '#include "api.pb.h"\nint handle(struct message m) { return m.size + PB_MAX; }\n'
    write_files(caller.folder, {"server/main.c": MAIN + more, "server/main.go": ""})
    report = caller.bump({"include/lib.h": API.replace("LIB_SLOW", "LIB_EXACT")})
    assert lines(report) == [8] and not report["complete"]
    assert "server/main.c: it compiles at neither pin" in reasons(report) and "api.pb.h" in reasons(report)
    assert "server/main.go: it is not a C or C++" in reasons(report)


def test_code_that_was_already_adapted_to_the_new_pin_passes_in_full(caller):
    write_files(caller.folder, {"server/main.c": '#include "exact.h"\n' + MAIN.replace("LIB_SLOW", "LIB_EXACT")})
    report = caller.bump({"include/lib.h": API.replace(", LIB_SLOW", ""), "include/exact.h": "enum { LIB_EXACT };\n"})
    assert not report["breaks"] and report["complete"]


@pytest.mark.slow
def test_a_header_that_upstream_starts_to_generate_is_no_break(caller):
    template = "#cmakedefine LIB_GPU\n#define LIB_MAX @LIB_MAX@\n"
    api = API.replace("#define LIB_MAX 8", '#include "config.h"')
    report = caller.bump({"include/lib.h": api, "cmake/config.h.in": template})
    assert not report["breaks"] and not report["complete"] and "the build generates config.h" in reasons(report)


def test_a_checkout_beside_the_users_code_is_not_read_in_place_of_the_pin(caller):
    write_files(caller.folder, {"server/main.c": MAIN.replace("<lib.h>", '"../upstream/include/lib.h"')})
    assert lines(caller.bump({"include/lib.h": API.replace("LIB_SLOW", "LIB_EXACT")})) == [8]


def test_settings_choose_a_header_and_a_side_of_an_if(caller):
    code = '#include "log.h"\n#ifdef WITH_LOG\nint f(void) { return other_log(); }\n#endif\n'
    write_files(caller.folder, {"server/main.c": code})
    caller.write_manifest('used_by = ["server/*"]\ncheck_includes = ["backends/other"]\ncheck_flags = ["-DWITH_LOG"]')
    assert lines(caller.bump({"backends/other/log.h": "int renamed(void);\n"})) == [3]
    caller.write_manifest('used_by = ["server/*"]\ncheck_flags = ["--no-such-flag"]')
    assert_refused(caller.prepare("bump", "engine", "main"), "--no-such-flag", "check_flags")
    assert_refused(caller.prepare("bump", "engine", "main", env={"CC": "no-such-cc"}), "no-such-cc")


@pytest.mark.slow
def test_an_include_flag_wins_over_a_guess_but_does_not_lead_to_a_checkout(caller):
    write_files(caller.folder, {"generated/log.h": "int log_line(char *);\n"})
    caller.write_manifest('used_by = ["server/*"]\ncheck_flags = ["-I", "generated", "-Iupstream/include"]')
    report = caller.bump({"common/log.h": "", "include/lib.h": API.replace("LIB_SLOW", "LIB_EXACT")})
    assert lines(report) == [8] and report["complete"]


def test_overlays_and_patches_are_compiled_in_their_places(caller):
    padding = "\n" * 9
    caller.start({"src/lib.c": f'#include "lib.h"\n{padding}int version = VERSION;\n'})
    patched = {"src/lib.c": f'#include "lib.h"\nint mine = LIB_SLOW;\n{padding}int version = VERSION;\n'}
    caller.add_patch("1.patch", patched | {"common/log.h": FILES["common/log.h"] + "int log_mine(void);\n"})
    code = '#include "../../common/log.h"\n#include "lib.h"\nint f(void) { return log_mine() + LIB_MAX; }\n'
    write_files(caller.folder, {"server/main.c": code, "server/CMakeLists.txt": ""})
    caller.write_manifest('overlay = { server = "examples/server" }')
    before = snapshot(caller.folder / "server")

    theirs = {"src/lib.c": f'#include "lib.h"\n{padding}int version = VERSION;\nint commit = COMMIT;\n'}
    report = caller.bump(theirs | {"include/lib.h": API.replace("LIB_MAX", "LIB_MOST").replace(", LIB_SLOW", "")})
    assert [(error["file"], error["line"]) for error in report["errors"]] == [("server/main.c", 3), ("src/lib.c", 2)]
    assert "COMMIT" in reasons(report) and snapshot(caller.folder / "server") == before


@pytest.mark.slow
def test_the_commit_is_found_in_a_merged_branch_and_on_the_way_back(caller):
    git = caller.upstream.git
    git("switch", "--create", "topic")
    culprit = caller.upstream.commit({"include/lib.h": API.replace("LIB_SLOW", "LIB_EXACT")})
    caller.upstream.commit({"topic.txt": "1"})
    git("switch", "main")
    caller.upstream.commit({"main.txt": "1"})
    git("merge", "topic", "--message", "Merge")
    assert [error["commit"]["id"] for error in caller.bump({})["errors"]] == [culprit]

    write_files(caller.folder, {"server/main.c": MAIN.replace("LIB_SLOW", "LIB_EXACT")})
    first, caller.pin = caller.pin, git("rev-parse", "topic").strip()
    caller.write_manifest('used_by = ["server/*"]')
    assert f"New errors without {culprit[:12]} Change some files\n" in caller.prepare("bump", "engine", first).stdout


CXX_API = """\
#pragma once
#include <cstddef>
namespace lib {
struct Params { int threads = 1; };
enum class Mode { fast, slow };
struct Model { int run(Params params, int steps = 1); };
}
namespace util { int count(); }
template <class T> int size_of(T value) { return value.size; }
"""
SERVER = """\
#include "lib.hpp"
struct Mine { int size; };
template <class T> concept Any = true;
int serve(lib::Model model, lib::Params params) {
    params.threads = 2;
    model.run(params);
    (void)lib::Mode::slow;
    util::count();
    return size_of(Mine{});
}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("cc", "cxx"), [("gcc", "g++"), ("clang", "clang++")])
def test_cxx(user, monkeypatch, cc, cxx):
    monkeypatch.setenv("CC", str(find_tool(cc)))
    monkeypatch.setenv("CXX", str(find_tool(cxx)))
    user.start({"include/lib.hpp": CXX_API, "CMakeLists.txt": "set(CMAKE_CXX_STANDARD 11)"})
    write_files(user.folder, {"my server é/main.cpp": SERVER, "my server é/lone.h": "namespace mine {}\n"})
    user.write_manifest('used_by = ["my server é/*"]')

    harmless = CXX_API.replace("steps = 1", "steps = 1, bool more = false").replace("util {", "tools {")
    report = user.bump({"include/lib.hpp": harmless + "namespace util = tools;\n"})
    assert not report["breaks"] and report["complete"]
    assert [each["standard"] for each in report["checked"]] == ["gnu++20", "gnu++17"]

    api, culprits = CXX_API, {}
    changes = [("threads", "cores"), ("steps = 1", "steps"), ("slow", "exact"), ("util", "tools"), (".size", ".length")]
    for line, (old, new) in enumerate(changes, 5):
        culprits[line] = user.upstream.commit({"include/lib.hpp": (api := api.replace(old, new))})
    errors = user.bump({})["errors"]
    assert {error["line"]: error["commit"]["id"] for error in errors} == culprits
    assert [error["file"] for error in errors if error["line"] == 9] == ["include/lib.hpp"]


@pytest.mark.slow
def test_the_standard_follows_upstream_and_names_that_an_error_hides_are_listed(user):
    find_tool("g++")
    user.start(
        {
            "lib.h": "int lib_run();\nint lib_stop();\n#define FLUSH fflush(0)\n",
            "CMakeLists.txt": "set(CMAKE_CXX_STANDARD 17)",
        }
    )
    hidden = '#include "lib.h"\n#include "api.pb.h"\n#include <stdio.h>\nint g() { return fflush(0); }\n'
    hidden += "class Mine final : public api::Service { int f() { return lib_stop(); } };\n"
    write_files(user.folder, {"a.cpp": '#include "lib.h"\nint f() { return lib_run(); }\n', "b.cpp": hidden})
    user.write_manifest('used_by = ["*.cpp"]')
    report = user.bump(
        {"lib.h": "consteval int lib_run() { return 1; }\n", "CMakeLists.txt": "set(CMAKE_CXX_STANDARD 20)"}
    )
    assert not report["breaks"] and "C++20" in reasons(report)
    assert "b.cpp: it mentions names that the new pin's headers no longer have: lib_stop" in reasons(report)


@pytest.mark.slow
def test_only_a_build_finds_a_function_that_lost_its_body(user, monkeypatch):
    find_tool("make")
    makefile = "server: server/main.c lib.c\n\t$(CC) $(CFLAGS) -I. $^ $(LDFLAGS) -o $@.bin\n.PHONY: server\n"
    user.start({"Makefile": makefile, "lib.h": "int lib_run(void);\n", "lib.c": "int lib_run(void) { return 0; }\n"})
    write_files(user.folder, {"server/main.c": '#include "lib.h"\nint main(void) { return lib_run(); }\n'})
    recipe = '[build]\nsource = "engine"\nsystem = "make"\nprograms = ["server.bin"]'
    user.write_manifest(f'overlay = {{ server = "server" }}\n{recipe}')
    monkeypatch.setenv("PYTHONPATH", str(Path(SCons.__file__).parents[1]))  # prepare.py runs without site-packages
    assert user.bump({"x": "1"}, "--build")["build"] == {"error": None}
    report = user.bump({"lib.c": "int other;\n"})
    assert not report["breaks"] and "--build builds one variant" in reasons(report)
    report = user.bump({}, "--build", "--write")
    assert report["breaks"] and "lib_run" in report["build"]["error"] and not report["written"]
    assert not (user.folder / "build").exists()


@pytest.mark.slow
def test_the_installed_commands_do_the_same(caller):
    new = caller.upstream.commit({"include/lib.h": API.replace("LIB_SLOW", "LIB_EXACT")})
    expected = caller.prepare("bump", "engine", "main", "--json")
    result = run(*GGSMITH, "bump", "engine", "main", "--manifest", "sources.toml", "--json", cwd=caller.folder)
    assert (result.returncode, json.loads(result.stdout)) == (1, json.loads(expected.stdout))

    manifest = caller.manifest.rename(caller.folder / "ggsmith.toml")
    assert_refused(run(*GGSMITH, "bump", "engine", "main", "--build", cwd=caller.folder), "ggsmith.toml", "no [build]")
    assert run(*GGSMITH, "bump", "engine", "main", "--write", "--refresh", cwd=caller.folder).returncode == 1
    assert caller.pin in manifest.read_text()
    assert run(*GGSMITH, "bump", "engine", "main", "--force", cwd=caller.folder).returncode == 0
    assert new in manifest.read_text()
    assert run(*GGSMITH, "prepare", "--manifest", manifest, "--output", "out", cwd=caller.folder).returncode == 0
    assert "LIB_EXACT" in (caller.folder / "out/engine/include/lib.h").read_text()
