"""The folder that LocalAI installs."""

import sys
from pathlib import Path

import pytest

from tests.support.commands import built, scons
from tests.support.localai import backend


def test_the_moved_folder_serves_and_converts_with_a_bare_python(builds, tiny, tiny_as, tmp_path):
    built("localai", f"build_dir={builds.folder('linux-x86_64')}", f"dist_dir={tmp_path}/dist")
    (written,) = (tmp_path / "dist").iterdir()
    folder = written.rename(tmp_path / "back ends")
    (folder / "python/bin").mkdir(parents=True)
    (folder / "python/bin/python{}.{}".format(*sys.version_info)).symlink_to(Path(sys.executable).resolve())
    with backend([folder / "run.sh", "--addr", "127.0.0.1:0"], env={"PATH": "/usr/bin:/bin"}, cwd=folder) as running:
        job = running.call("StartQuantization", model=str(tiny), output_dir=str(tmp_path))
        *_, last = running.call("QuantizationProgress", job_id=job.job_id)
        assert Path(last.output_file).read_bytes() == tiny_as("q4_k_m").read_bytes()
        running.load(last.output_file)
        assert running.say(Prompt="a", Grammar='root ::= "storm"') == "storm"
        maps = Path(f"/proc/{running.process.pid}/maps").read_text()
        assert all(str(folder) in line for line in maps.splitlines() if "ggsmith" in line or "grpc" in line)


@pytest.mark.slow
def test_it_is_only_for_linux(tmp_path):
    result = scons("localai", "target=windows-x86_64", f"build_dir={tmp_path}")
    assert result.returncode and "is for Linux, not for windows-x86_64" in result.stderr
