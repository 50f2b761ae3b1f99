"""Separate debug files. Each is a second link of the same objects, not stripped, with the first one's build id.
So they need no objcopy, which would have to be the target's."""

import struct
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from ..ggsmith._toolchain.errors import StepError

_NOTE = struct.pack("<III4s", 4, 20, 3, b"GNU")  # the sizes of its name and of a SHA-1, NT_GNU_BUILD_ID, and the name
_ELF_HEADER = struct.Struct("<32xQ16xH6x")  # where the segments' headers are, and how many
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # type, offset, address, size in the file
_LOAD = 1


def build_id(binary: Path) -> str:
    _, note, rest = binary.read_bytes().partition(_NOTE)
    if not note:
        raise StepError(f"{binary} has no SHA-1 build id. Leave --build-id out of LDFLAGS, or give debug_files=0.")
    return rest[:20].hex()


def _loaded(binary: Path) -> list[tuple[int, bytes]]:
    """What is in memory when it runs, but for the file's header."""
    content = binary.read_bytes()
    first, count = _ELF_HEADER.unpack_from(content)
    segments = _SEGMENT.iter_unpack(content[first : first + count * _SEGMENT.size])
    return [
        (address, content[max(offset, _ELF_HEADER.size) : offset + size])
        for kind, offset, address, size in segments
        if kind == _LOAD
    ]


def script(inputs: Sequence[Path]) -> str:
    """For zig's linker: it drops what describes zig's own start-up code, which names the folders of some machine."""
    ours = " ".join(f"*/{path.name}*" for path in inputs)
    return f"SECTIONS {{ /DISCARD/ : {{ *(EXCLUDE_FILE({ours}) .debug_*) }} }} INSERT AFTER .text;\n"


def link(stripped: Path, output: Path, command: Callable[..., list[str]]) -> "subprocess.CompletedProcess[bytes]":
    result = subprocess.run(command(f"-Wl,--build-id=0x{build_id(stripped)}"))
    if not result.returncode and _loaded(output) != _loaded(stripped):
        raise StepError(f"{output} does not have the code of {stripped}. Look in LDFLAGS, or give debug_files=0.")
    return result
