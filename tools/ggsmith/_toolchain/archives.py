"""Archives whose bytes depend only on the files' names, contents and whether they are programs."""

import gzip
import io
import os
import stat
import tarfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

from .errors import StepError

ZIP_EPOCH = 315532800  # 1980, the earliest that a zip can hold


def timestamp() -> int:
    given = os.environ.get("SOURCE_DATE_EPOCH") or "0"
    if not (given.isdecimal() and int(given) < 2**32):
        raise StepError(f"SOURCE_DATE_EPOCH is {given!r}. Give seconds since 1970, or unset it.")
    return max(int(given), ZIP_EPOCH)


def _mode(path: Path) -> int:
    return 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644


def write_tar(output: Path, files: Mapping[str, Path]) -> None:
    with (
        output.open("wb") as raw,
        gzip.GzipFile("", "wb", fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for name, path in sorted(files.items()):
            entry, content = tarfile.TarInfo(name), path.read_bytes()
            entry.size, entry.mode, entry.mtime = len(content), _mode(path), timestamp()
            archive.addfile(entry, io.BytesIO(content))


def write_zip(output: Path, files: Mapping[str, Path]) -> None:
    with zipfile.ZipFile(output, "w") as archive:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name, time.gmtime(timestamp())[:6])
            entry.external_attr = (stat.S_IFREG | _mode(path)) << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
