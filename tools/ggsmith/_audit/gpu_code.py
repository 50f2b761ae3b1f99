"""Names the GPU architectures that a binary holds code for."""

import struct
from collections.abc import Iterable, Iterator

_SYCL_SECTION = "__CLANG_OFFLOAD_BUNDLE__sycl-"

# A fat binary is this header and then its entries. A section holds several, with padding between them.
_FAT_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)
_FAT_HEADER = struct.Struct("<6xHQ")  # its own size, and that of the entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, its own size, that of the code, architecture, flags
_KINDS = {1: "compute", 2: "sm"}  # PTX, which a driver compiles for any later chip, and machine code
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


def _in_fat_binaries(content: bytes) -> Iterator[tuple[str, int, str]]:
    at = 0
    while 0 <= (at := content.find(_FAT_MAGIC, at)) <= len(content) - _FAT_HEADER.size:
        size, entries = _FAT_HEADER.unpack_from(content, at)
        end, at = min(at + size + entries, len(content)), at + max(size, _FAT_HEADER.size)
        while at + _ENTRY.size <= end:
            kind, size, code, arch, flags = _ENTRY.unpack_from(content, at)
            if kind in _KINDS:
                yield _KINDS[kind], arch, "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit)
            at = min(at + max(size + code, _ENTRY.size), end)


def architectures(sections: Iterable[tuple[str, memoryview]]) -> list[str]:
    """CUDA's machine code in rising order, then its PTX, then SYCL's targets."""
    cuda, sycl = set[tuple[str, int, str]](), set[str]()
    for name, content in sections:
        if name in (".nv_fatbin", "__nv_relfatbin"):
            cuda.update(_in_fat_binaries(bytes(content)))
        elif name.startswith(_SYCL_SECTION):
            sycl.add(name.removeprefix(_SYCL_SECTION).removesuffix("-unknown-unknown"))
    ordered = sorted(cuda, key=lambda each: (each[0] != "sm", each))
    return [*(f"{kind}_{arch}{suffix}" for kind, arch, suffix in ordered), *sorted(sycl)]
