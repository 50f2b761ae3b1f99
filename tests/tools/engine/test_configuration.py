"""What a build folder remembers, and which binary each source file goes into."""

import json

import pytest

from ggsmith._toolchain.systems import SYSTEMS
from tests.support.commands import assert_refused, built, copy_checkout, output_of, scons
from tests.support.repositories import Repository, write_files
from tools.engine import layout
from tools.engine.configuration import Configuration
from tools.engine.options import Options


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def options_of(words="", is_release=False, **environment):
        configuration = Configuration(dict(word.split("=") for word in words.split()), environment, is_release)
        configuration.remember()
        return configuration.options

    return options_of


def test_options_stay_and_are_shown_until_they_are_replaced_or_forgotten(configure, capsys):
    configure("patches=x debug=1 static=0 verbose=1 PREFIX=/opt", DESTDIR="stage")
    assert capsys.readouterr().out == ""
    assert configure("variants=x64") == Options(patches="x", debug=True, variants="x64")
    assert capsys.readouterr().out == "build remembers patches=x debug=1. Give fresh=1 to forget them.\n"
    assert configure("patches= debug=0") == Options(variants="x64")
    assert configure("build_dir=other") == Options(build_dir="other")
    assert (configure("fresh=1"), configure()) == (Options(fresh=True), Options())


def test_a_typed_option_outlasts_the_environments(configure):
    configure("CFLAGS=-O2", CC="clang")
    assert configure(CFLAGS="-O0") == Options(CC=("clang",), CFLAGS=("-O2",))
    assert configure(CC="gcc").CC == ("gcc",)


def test_a_release_has_its_own_folder_and_says_what_it_leaves_out(configure, capsys):
    configure("patches=x")
    released = configure("target=linux-aarch64", is_release=True)
    assert not released.patches and "warning: build has patches=x, but the release" in capsys.readouterr().err
    assert released.debug_files and configure("target=linux-aarch64") == released


def test_a_refused_option_is_not_remembered_and_damaged_memory_is_refused(tmp_path):
    assert_refused(scons(f"build_dir={tmp_path}", "remember=1", "variants=pentium"), "pentium")
    assert not (tmp_path / "options.json").exists()
    (tmp_path / "options.json").write_text("[")
    assert_refused(scons(f"build_dir={tmp_path}", "remember=1"), "options.json", "fresh=1")
    built(f"build_dir={tmp_path}", "remember=1", "fresh=1", tmp_path / "generated/variant_table.h")
    assert json.loads((tmp_path / "options.json").read_text())["command line"]["werror"] == "1"


def test_the_tests_builds_neither_use_nor_change_what_a_folder_remembers(tmp_path):
    folder, table = f"build_dir={tmp_path}", tmp_path / "generated/variant_table.h"
    built(folder, "remember=1", "variants=sse42", table)
    narrow = table.read_text()
    assert "remembers" not in built(folder, table) and table.read_text() != narrow
    assert "variants=sse42" in built(folder, "remember=1", table) and table.read_text() == narrow


MAIN = "int main(void) {}"


def test_every_source_file_goes_somewhere(tmp_path):
    files = dict.fromkeys(["top.c", "new/deep/reference.c", "base/posix/a.c", "base/windows/a.c", "new/part.c"], "")
    files |= {"cpu/more/a.c": '#include "new/part.c"', "apps/shared.c": "", "apps/server/http.c": "", "apps/x/y.c": ""}
    write_files(tmp_path, files | {"apps/server/main.c": MAIN, "new/tool.c": MAIN.replace(" ", "\n", 1)})

    def names(paths):
        return " ".join(str(path.relative_to(tmp_path)) for path in paths)

    found = layout.read(tmp_path, SYSTEMS[0])
    assert (names(found.library), names(found.kernels)) == ("base/posix/a.c new/deep/reference.c top.c", "cpu/more/a.c")
    assert {name: names(paths) for name, paths in found.programs.items()} == {
        "server": "apps/server/main.c apps/server/http.c apps/shared.c apps/x/y.c",
        "tool": "new/tool.c apps/shared.c apps/x/y.c",
    }


@pytest.mark.parametrize("name", ["apps/server.cpp", "cuda/more.cu", "gpu/a.c", "new/run.c"])
def test_one_that_cannot_stops_the_build(tmp_path, name):
    write_files(tmp_path, {"apps/run.c": MAIN, name: MAIN})
    with pytest.raises(SystemExit, match=name):
        layout.read(tmp_path, SYSTEMS[0])


def adding(path, files):
    hunks = (f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{line}\n" for name, line in files.items())
    path.write_text("Adds files\n\n" + "".join(hunks))
    return path


@pytest.mark.slow
def test_install_installs_the_program_and_the_function_that_a_patch_added(build, tmp_path):
    files = {
        "native/extra/answer.c": '__attribute__((visibility("default"))) int gs_answer(void) { return 42; }',
        "native/apps/ask.c": "int main(void) { int gs_answer(void); return gs_answer() - 42; }",
    }
    folder, patch = f"build_dir={tmp_path}/out", adding(tmp_path / "a.patch", files)
    built(folder, "remember=1", "variants=x64", f"patches={patch}")
    result = scons(folder, "remember=1", "install", f"PREFIX={tmp_path}/prefix")
    assert f"variants=x64 patches={patch}" in result.stdout and "compile" not in result.stdout
    assert output_of(tmp_path / "prefix/bin/ggsmith-ask") == ""
    built(folder, "remember=1", "patches=")
    assert not (tmp_path / "out/bin/ggsmith-ask").exists()


@pytest.mark.slow
def test_a_pinned_checkout_is_in_the_bill_and_a_file_outside_its_engine_gets_a_warning(tmp_path):
    pin = Repository(copy_checkout(tmp_path / "upstream")).commit({})
    adding(tmp_path / "a.patch", {"examples/mine.c": MAIN})
    (tmp_path / "m.toml").write_text(f'[sources.engine]\ngit = "upstream"\nrev = "{pin}"\npatches = ["a.patch"]')
    result = scons("sbom", f"build_dir={tmp_path}/out", f"manifest={tmp_path}/m.toml")
    assert "adds examples/mine.c, which is not compiled" in result.stderr
    packages = json.loads((tmp_path / "out/sbom.spdx.json").read_text())["packages"]
    assert {"engine": pin, "a.patch": None}.items() <= {p["name"]: p.get("versionInfo") for p in packages}.items()


@pytest.mark.slow
def test_gcc_writes_debug_files_too(tmp_path):
    debug = tmp_path / "debug/x64/libggsmith-x64.so.debug"
    built(f"build_dir={tmp_path}", "variants=x64", "debug_files=1", "CFLAGS=-O0", debug)
    assert ".debug_line" in output_of("readelf", "-SW", debug)
    assert ".debug_line" not in output_of("readelf", "-SW", tmp_path / "x64/libggsmith-x64.so")
