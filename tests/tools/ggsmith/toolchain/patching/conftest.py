import json
import sys

import pytest

from tests.support.commands import CHECKOUT, run
from tests.support.repositories import Repository, write_files


class Packager:
    """Someone with an upstream repository, a pin and patches, who runs prepare.py from their own folder."""

    def __init__(self, folder):
        self.folder, self.manifest, self.staged = folder, folder / "sources.toml", folder / "build/staged/engine"
        self.upstream = Repository(folder / "upstream")
        self.patches = []

    @staticmethod
    def lines(**changes):
        """Forty lines. `n5="text"` replaces the fifth."""
        return "".join(changes.get(f"n{n}", f"line {n}") + "\n" for n in range(1, 41))

    def start(self, files):
        self.pin = self.upstream.commit(files)

    def add_patch(self, name, *steps, **options):
        write_files(self.folder, {f"patches/{name}": self.upstream.diff(*steps, **options)})
        self.patches.append(f"patches/{name}")
        return self.folder / "patches" / name

    def write_manifest(self, more=""):
        fields = f'git = "upstream"\nrev = "{self.pin}"\npatches = {json.dumps(self.patches)}\n{more}'
        self.manifest.write_text(f"[sources.engine]\n{fields}\n")

    def prepare(self, *arguments, **options):
        if not self.manifest.exists():
            self.write_manifest()
        command = [sys.executable, "-S", CHECKOUT / "prepare.py", "--manifest", "sources.toml", *arguments]
        result = run(*command, cwd=self.folder, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def bump(self, files, *flags):
        result = self.prepare("bump", "engine", self.upstream.commit(files), "--json", *flags)
        report = json.loads(result.stdout)
        assert result.returncode == report["breaks"]
        return report


@pytest.fixture
def user(tmp_path):
    packager = Packager(tmp_path)
    packager.start({name: packager.lines() for name in ("a.c", "src/b.c")} | {"notes.txt": "notes\n"})
    return packager
