import re
import shutil

import pytest

from tests.support.commands import CHECKOUT, output_of, scons


@pytest.mark.parametrize(
    ("option", "cause"),
    [("variants=pentium", "x64, haswell"), ("varients=x64", "scons -h"), ("CC=no-such-cc", "Install gcc or clang")],
)
def test_a_bad_option_stops_the_build_with_the_remedy(option, cause):
    result = scons(option)
    assert result.returncode != 0
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_a_second_build_compiles_nothing(build):
    assert "compile" not in scons("werror=1").stdout


def test_lib_holds_exactly_the_variants_asked_for(build, tmp_path):
    shutil.copytree(build / "lib", tmp_path / "lib")
    assert scons(f"build_dir={tmp_path}", "variants=x64").returncode == 0
    assert [path.name for path in tmp_path.glob("lib/libggsmith-*")] == ["libggsmith-x64.so"]


def test_the_library_exports_exactly_what_its_header_declares(build):
    declared = set(re.findall(r"^GS_API .*?(gs_\w+)\(", (build / "include/ggsmith.h").read_text(), re.MULTILINE))
    assert set(output_of("nm", "-D", "--defined-only", "-j", build / "lib/libggsmith.so").split()) == declared


def test_the_manuals_c_example_builds_and_runs(build, smol_as, tmp_path):
    (source := tmp_path / "example.c").write_text(
        re.findall(r"```c\n(.*?)```", (CHECKOUT / "docs/api.md").read_text("utf-8"), re.DOTALL)[0]
    )
    flags = [
        "-std=c99",
        "-Wall",
        "-Wpedantic",
        "-Werror",
        f"-I{build}/include",
        f"-L{build}/lib",
        f"-Wl,-rpath,{build}/lib",
    ]
    output_of("cc", source, *flags, "-lggsmith", "-o", tmp_path / "example")
    assert output_of(tmp_path / "example", smol_as("f16")) == " Paris\n"
