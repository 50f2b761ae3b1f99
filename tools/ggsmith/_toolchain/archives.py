"""Archives whose bytes depend only on the files' names, contents and whether they are programs, and their checksums."""

import gzip
import hashlib
import io
import lzma
import os
import stat
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .errors import StepError
from .systems import System

CHECKSUMS = "SHA256SUMS"
ZIP_EPOCH = 315532800  # 1980, the earliest that a zip can hold


def timestamp() -> int:
    given = os.environ.get("SOURCE_DATE_EPOCH") or "0"
    if not (given.isdecimal() and int(given) < 2**32):
        raise StepError(f"SOURCE_DATE_EPOCH is {given!r}. Give seconds since 1970, or unset it.")
    return max(int(given), ZIP_EPOCH)


def _mode(path: Path) -> int:
    return 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644


def write_tar(output: Path, files: Mapping[str, Path | str]) -> None:
    """A string is the target of a link. The output's suffix, .gz or .xz, chooses the compression."""
    with (
        output.open("wb") as raw,
        lzma.open(raw, "wb") if output.suffix == ".xz" else gzip.GzipFile("", "wb", fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for name, path in sorted(files.items()):
            entry, content = tarfile.TarInfo(name), b""
            if isinstance(path, str):
                entry.type, entry.linkname, entry.mode = tarfile.SYMTYPE, path, 0o777
            else:
                entry.mode, content = _mode(path), path.read_bytes()
            entry.size, entry.mtime = len(content), timestamp()
            archive.addfile(entry, io.BytesIO(content))


def write_zip(output: Path, files: Mapping[str, Path]) -> None:
    with zipfile.ZipFile(output, "w") as archive:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name, time.gmtime(timestamp())[:6])
            entry.external_attr = (stat.S_IFREG | _mode(path)) << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)


def write(folder: Path, top: str, files: Mapping[str, Path], system: System, links: Collection[str] = ()) -> None:
    """In the system's usual format. The archive holds one folder, and has that folder's name. The files that are named
    in `links` stay links."""
    entries = {f"{top}/{name}": path for name, path in files.items()}
    if system.os == "windows":
        write_zip(folder / f"{top}.zip", entries)
    else:
        write_tar(folder / f"{top}.tar.gz", entries | {f"{top}/{name}": str(files[name].readlink()) for name in links})


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def publishing(dist: Path, *patterns: str) -> Iterator[Path]:
    """Gives a folder to write packages to. If all goes well they move to `dist`, and the checksums after them.
    Each target is a run of its own, so those also cover the files that match `patterns` there."""
    dist.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=dist, prefix=".partial-") as name:
        yield (folder := Path(name))
        written = sorted(folder.iterdir())
        earlier = (path for pattern in patterns for path in dist.glob(pattern) if path.is_file())
        packages = {path.name: path for path in (*earlier, *written)}
        (folder / CHECKSUMS).write_text("".join(f"{digest(packages[name])}  {name}\n" for name in sorted(packages)))
        for path in (*written, folder / CHECKSUMS):
            print(f"wrote {path.replace(dist / path.name)}")
