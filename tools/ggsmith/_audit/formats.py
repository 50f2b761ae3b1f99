"""Reads the members of tar, zip and ar archives and of universal Mach-O files, in memory. Nothing is unpacked to disk,
so a member's path or link can do no harm, and a budget bounds what a small archive may grow to."""

import bz2
import gzip
import io
import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, Self

import zstandard

MOST_GROWTH, FREE_BYTES = 200, 64 << 20  # an archive may unpack to so many times its size, and so many bytes more
LARGEST_MEMBER = 4 << 30
_LONGEST_LINK = 4096

AR_MAGIC, THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"
_AR_HEADER = struct.Struct("16s32x10s2s")  # name, size, end mark
_AR_INDEXES = ("/", "/SYM64/", "/<ECSYMBOLS>/")
_SLICE = struct.Struct(">I4xII4x")  # of a universal file: CPU, offset, size
_SLICE_NAMES = {0x01000007: "x86_64", 0x0100000C: "arm64"}

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}

# What the libraries raise for a damaged archive. zipfile's RuntimeError is for a password or an unknown feature.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError),
    *(EOFError, OSError, RuntimeError, ValueError, IndexError, OverflowError, struct.error),
)


class TooLargeError(Exception):
    """The message gives the limit."""


class Budget:
    """The bytes that an archive, with those inside it, may still unpack to."""

    def __init__(self, packed_size: int) -> None:
        self._left = MOST_GROWTH * packed_size + FREE_BYTES

    def spend(self, size: int) -> None:
        if size > LARGEST_MEMBER:
            raise TooLargeError(f"has a member of more than {LARGEST_MEMBER >> 30} GiB")
        self._left -= size
        if self._left < 0:
            raise TooLargeError(f"unpacks to more than {MOST_GROWTH} times its size")


@dataclass(frozen=True)
class Entry:
    """A file, whose stream is good until the next entry is asked for; or a link. A thin archive's has neither."""

    path: str
    size: int = 0
    stream: IO[bytes] | None = None
    link: str | None = None  # from the entry's folder, or after a slash from the archive's top


class _Metered(io.RawIOBase):
    """Spends the budget on all that is decompressed, be it only a header or a member that is passed over."""

    def __init__(self, stream: IO[bytes], budget: Budget) -> None:
        self._stream, self._budget = stream, budget

    def read(self, size: int = -1) -> bytes:
        content = self._stream.read(size)
        self._budget.spend(len(content))
        return content


class _StrictHeader(tarfile.TarInfo):
    """tarfile would take a damaged header for the archive's end, and the rest would go unseen."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"tar: {error}") from None


def _tar_entries(file: IO[bytes], budget: Budget) -> Iterator[Entry]:
    head = file.read(8)
    file.seek(0)
    stream = next((opener(file) for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), file)
    metered: Any = _Metered(stream, budget)
    with tarfile.open(fileobj=metered, mode="r|", tarinfo=_StrictHeader, ignore_zeros=True) as archive:
        for member in archive:
            if member.issym() or member.islnk():
                yield Entry(member.name, link="/" * member.islnk() + member.linkname)
            elif member.isfile():
                yield Entry(member.name, member.size, archive.extractfile(member))


def _zip_entries(file: IO[bytes], budget: Budget) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds no other
                raise ValueError(f"{member.filename} is compressed by another method than deflate")
            with archive.open(member) as stream:
                if stat.S_ISLNK(member.external_attr >> 16):
                    yield Entry(member.filename, link=stream.read(_LONGEST_LINK).decode(errors="replace"))
                elif not member.is_dir():
                    yield Entry(member.filename, member.file_size, stream)


def _read_exactly(file: IO[bytes], size: int, budget: Budget) -> bytes:
    if not 0 <= size <= LARGEST_MEMBER:
        raise ValueError("a member has an impossible size")
    budget.spend(size)
    if len(content := file.read(size)) < size:
        raise EOFError("it ends within a member")
    return content


def _ar_entries(file: IO[bytes], budget: Budget) -> Iterator[Entry]:
    """A long name is an offset into the member `//`, or in BSD's form the first bytes of the content."""
    is_thin, long_names = file.read(len(AR_MAGIC)) == THIN_MAGIC, b""
    while header := file.read(_AR_HEADER.size):
        field, size, mark = _AR_HEADER.unpack(header)
        if mark != b"`\n":
            raise ValueError("a member has no header")
        name = field.decode(errors="replace").rstrip()
        is_elsewhere = is_thin and name not in (*_AR_INDEXES, "//")
        content = b"" if is_elsewhere else _read_exactly(file, int(size), budget)
        file.read(len(content) % 2)
        if name == "//":
            long_names = content.replace(b"\0", b"\n")
            continue
        if name.startswith("#1/"):
            name, content = content[: int(name[3:])].rstrip(b"\0").decode(errors="replace"), content[int(name[3:]) :]
        elif name[:1] == "/" and name[1:].isdecimal():
            name = long_names[int(name[1:]) :][:_LONGEST_LINK].partition(b"\n")[0].decode(errors="replace")
        if name not in _AR_INDEXES and not name.startswith("__.SYMDEF"):
            yield Entry(name.removesuffix("/"), len(content), None if is_elsewhere else io.BytesIO(content))


def _slices(file: IO[bytes], budget: Budget) -> Iterator[Entry]:
    count = int.from_bytes(file.read(8)[4:])
    for cpu, offset, size in _SLICE.iter_unpack(_read_exactly(file, count * _SLICE.size, budget)):
        file.seek(offset)
        yield Entry(_SLICE_NAMES.get(cpu, f"{cpu:#x}"), size, io.BytesIO(_read_exactly(file, size, budget)))


READERS = {"tar": _tar_entries, "zip": _zip_entries, "ar": _ar_entries, "universal": _slices}


def format_of(head: bytes) -> str | None:
    """A key of READERS, by a file's first bytes."""
    if head.startswith((AR_MAGIC, THIN_MAGIC)):
        return "ar"
    if head.startswith(b"\xca\xfe\xba\xbe") and int.from_bytes(head[4:8]) < 45:  # a Java class has its version there
        return "universal"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "zip"
    return "tar" if head.startswith(tuple(_DECOMPRESSORS)) or head[257:262] == b"ustar" else None
