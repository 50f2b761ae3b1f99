"""The package installs and runs outside the checkout."""

import shutil
import sys
import zipfile

import pytest

from tests.support.commands import CHECKOUT, GGSMITH, find_tool, output_of


@pytest.fixture
def sources(tmp_path):
    """The checkout's files, without anything that was built."""
    names = output_of(find_tool("git"), "ls-files", "-coz", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in (name for name in names if (CHECKOUT / name).is_file()):
        (tmp_path / "sources" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, tmp_path / "sources" / name)
    return tmp_path / "sources"


def assert_installs_and_runs(requirement, sources, tiny, tiny_as):
    home = sources.parent
    output_of(sys.executable, "-m", "venv", home / "venv")
    output_of(home / "venv/bin/pip", "install", requirement)
    shutil.rmtree(sources)
    installed, flags = home / "venv/bin/ggsmith", ["--chat", "-p", "storms", "-n", 8, "--seed", 1]
    output_of(installed, "convert", tiny, "-o", "tiny.gguf", cwd=home)
    assert (home / "tiny.gguf").read_bytes() == tiny_as("q4_k_m").read_bytes()
    assert output_of(installed, "run", "-m", "tiny.gguf", *flags, cwd=home) == output_of(
        *GGSMITH, "run", "-m", tiny_as("q4_k_m"), *flags
    )
    assert "pp512" in output_of(installed, "bench", "-m", "tiny.gguf", cwd=home)


def test_wheel(sources, tiny, tiny_as, tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, sources)
    (wheel,) = tmp_path.glob("ggsmith-*-py3-none-linux_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"ggsmith"}
    assert_installs_and_runs(wheel, sources, tiny, tiny_as)


def test_local_git_url(sources, tiny, tiny_as):
    for command in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        output_of("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=sources)
    assert_installs_and_runs(f"git+{sources.as_uri()}", sources, tiny, tiny_as)
