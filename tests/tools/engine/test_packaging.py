"""The package installs and runs outside the checkout."""

import json
import shlex
import shutil
import sys
import sysconfig
import zipfile

import pytest

import ggsmith
from tests.support.commands import GGSMITH, SHARED_OPTIONS, copy_checkout, output_of


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("SCONSFLAGS", shlex.join(SHARED_OPTIONS))
    return copy_checkout(tmp_path / "sources")


def assert_installs_and_runs(requirement, sources, tiny, tiny_as, borrows_dependencies=False):
    home = sources.parent
    output_of(sys.executable, "-m", "venv", home / "venv")
    output_of(home / "venv/bin/pip", "install", *["--no-deps"] * borrows_dependencies, requirement)
    if borrows_dependencies:  # a .pth file does not start those in its folder, so the checkout stays out of reach
        (packages,) = home.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(sources)
    installed, flags = home / "venv/bin/ggsmith", ["--chat", "-p", "storms", "-n", 8, "--seed", 1]
    output_of(installed, "convert", tiny, "-o", "tiny.gguf", cwd=home)
    assert (home / "tiny.gguf").read_bytes() == tiny_as("q4_k_m").read_bytes()
    assert output_of(installed, "run", "-m", "tiny.gguf", *flags, cwd=home) == output_of(
        *GGSMITH, "run", "-m", tiny_as("q4_k_m"), *flags
    )
    assert "passes" in output_of(installed, "audit", "/bin/true", "--variant", "native")
    assert "pp512" in output_of(installed, "bench", "-m", "tiny.gguf", cwd=home)


@pytest.mark.slow
def test_a_wheel_from_pip_holds_only_our_package(sources, tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, sources)
    (wheel,) = tmp_path.glob("ggsmith-*-py3-none-linux_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"ggsmith"}
        assert "ggsmith/_engine/lib/libggsmith-cascadelake.so" in archive.namelist()
        records = {name.partition(".dist-info/")[2] for name in archive.namelist()}
        assert records >= {"licenses/LICENSE", "sboms/sbom.spdx.json"}


def test_the_released_wheel(builds, sources, tiny, tiny_as):
    builds.folder("linux-x86_64")
    (wheel,) = builds.dist().glob("ggsmith-*-py3-none-manylinux_2_17_x86_64.whl")
    assert_installs_and_runs(wheel, sources, tiny, tiny_as)
    info = json.loads(output_of(sources.parent / "venv/bin/ggsmith", "info", "--json"))
    assert info["variants"] == ggsmith.info()["variants"]


@pytest.mark.slow
def test_local_git_url(sources, tiny, tiny_as):
    for command in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        output_of("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=sources)
    assert_installs_and_runs(f"git+{sources.as_uri()}", sources, tiny, tiny_as, borrows_dependencies=True)
