"""Reads what the audit needs from an ELF, PE or Mach-O file, through LIEF."""

import re
import stat
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lief

from .._toolchain.cpus import ARM, X86
from . import gpu_code

lief.logging.disable()


class UnreadableError(Exception):
    """The message names the file, the cause and the remedy."""


@dataclass(frozen=True)
class Span:
    """A function, or data among the code. A size of 0 reaches to the next span."""

    address: int
    size: int
    name: str = ""
    is_code: bool = True


@dataclass(frozen=True)
class Section:
    address: int
    content: bytes
    spans: list[Span]  # may include those of other sections


@dataclass(frozen=True)
class Binary:
    arch: str | None
    code: list[Section]
    needed: list[str]
    exports: list[str]
    run_paths: list[str] = field(default_factory=list)
    glibc: str | None = None
    gpu_code: list[str] = field(default_factory=list)


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="replace")


def _elf_span(symbol: lief.ELF.Symbol) -> Span | None:
    name, kinds = _text(symbol.name), lief.ELF.Symbol.TYPE
    if re.fullmatch(r"\$[dx](\..*)?", name):  # Arm's marks for where data and code start
        return Span(symbol.value, 0, is_code=name[1] == "x")
    if name and symbol.type in (kinds.FUNC, kinds.GNU_IFUNC, kinds.OBJECT, kinds.NOTYPE):
        return Span(symbol.value, symbol.size, name, is_code=symbol.type != kinds.OBJECT)
    return None


def _elf_code(file: lief.ELF.Binary) -> list[Section]:
    """A stripped file still has the bounds of its functions, in the tables for unwinding."""
    is_object = file.header.file_type == lief.ELF.Header.FILE_TYPE.REL  # where each section starts at address 0
    symbols: dict[int, list[Span]] = {}
    for symbol in file.symbols:
        if symbol.shndx and (span := _elf_span(symbol)):
            symbols.setdefault(symbol.shndx, []).append(span)
    unwound = [] if is_object else [Span(function.address, function.size) for function in file.functions]
    sections = [
        Section(section.virtual_address, bytes(section.content), [*unwound, *symbols.get(index, [])])
        for index, section in enumerate(file.sections)
        if section.has(lief.ELF.Section.FLAGS.EXECINSTR) and section.type != lief.ELF.Section.TYPE.NOBITS
    ]
    if len(file.sections) > 1:
        return sections
    # With no section headers, a segment may hold constants too, so only what lies between functions counts.
    spans = [*unwound, *(span for group in symbols.values() for span in group)]
    for segment in file.segments:
        if segment.type == lief.ELF.Segment.TYPE.LOAD and segment.has(lief.ELF.Segment.FLAGS.X):
            base, content = segment.virtual_address, bytes(segment.content)
            inside = [s for s in unwound if s.size and 0 <= s.address - base < len(content)] or [
                Span(base, len(content))
            ]
            first, end = min(s.address for s in inside), max(s.address + s.size for s in inside)
            sections.append(Section(first, content[first - base : end - base], spans))
    return sections


def _glibc(file: lief.ELF.Binary) -> str | None:
    names = (_text(each.name) for need in file.symbols_version_requirement for each in need.get_auxiliary_symbols())
    versions = ("2.36" if name == "GLIBC_ABI_DT_RELR" else name.removeprefix("GLIBC_") for name in names)
    return max((version for version in versions if re.fullmatch(r"[\d.]+", version)), key=version_number, default=None)


def _elf(file: lief.ELF.Binary) -> Binary:
    arch = {lief.ELF.ARCH.X86_64: X86, lief.ELF.ARCH.AARCH64: ARM}.get(file.header.machine_type)
    lists = [entry.runpath for entry in file.dynamic_entries if isinstance(entry, lief.ELF.DynamicEntryRunPath)]
    lists += [entry.rpath for entry in file.dynamic_entries if isinstance(entry, lief.ELF.DynamicEntryRpath)]
    run_paths = [path for paths in lists for path in _text(paths).split(":")]
    local = lief.ELF.Symbol.BINDING.LOCAL
    exports = [_text(symbol.name) for symbol in file.dynamic_symbols if symbol.shndx and symbol.binding != local]
    gpus = gpu_code.architectures((_text(section.name), section.content) for section in file.sections)
    return Binary(arch, _elf_code(file), list(map(_text, file.libraries)), exports, run_paths, _glibc(file), gpus)


def _pe(file: lief.PE.Binary) -> Binary:
    table = file.get_export()
    exports = [Span(entry.address, 0, _text(entry.name)) for entry in (table.entries if table else [])]
    code = [
        Section(section.virtual_address, bytes(section.content)[: section.virtual_size], exports)
        for section in file.sections
        if section.has_characteristic(lief.PE.Section.CHARACTERISTICS.MEM_EXECUTE)
    ]
    arch = X86 if file.header.machine == lief.PE.Header.MACHINE_TYPES.AMD64 else None
    return Binary(arch, code, list(map(_text, file.libraries)), [span.name for span in exports])


def _mach_o(file: lief.MachO.Binary) -> Binary:
    symbols = [Span(symbol.value, 0, _text(symbol.name).removeprefix("_")) for symbol in file.exported_symbols]
    code = [Section(s.virtual_address, bytes(s.content), symbols) for s in file.sections if s.name == "__text"]
    return Binary(
        ARM if file.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64 else None,
        code,
        [each.name for each in file.libraries if each.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB],
        [span.name for span in symbols if not re.fullmatch(r"_mh_\w+_header|__dso_handle", span.name)],  # the linker's
        [command.path for command in file.rpaths],
    )


def _extent(file: lief.Binary) -> int:
    """How many bytes the headers say that there are. LIEF would make do with fewer, and the rest would go unseen."""
    if isinstance(file, lief.ELF.Binary):
        headers = file.header.section_header_offset + file.header.numberof_sections * file.header.section_header_size
        return max([headers, *(segment.file_offset + segment.physical_size for segment in file.segments)])
    return max((section.offset + section.size for section in file.sections if section.offset), default=0)


def _parse(path: Path) -> Binary:
    with path.open("rb") as stream:
        file = lief.parse(stream)
    if not isinstance(file, lief.ELF.Binary | lief.PE.Binary | lief.MachO.Binary):
        raise UnreadableError(f"{path} is not an ELF, PE or Mach-O file. If it is an archive, unpack it first.")
    if (size := path.stat().st_size) < _extent(file):
        raise UnreadableError(f"{path} is truncated: it has {size} of {_extent(file)} bytes. Copy or build it again.")
    if isinstance(file, lief.ELF.Binary):
        return _elf(file)
    return _pe(file) if isinstance(file, lief.PE.Binary) else _mach_o(file)


def read(path: Path) -> Binary:
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableError(f"{path} is not a regular file. Give a program, a shared library or an object file.")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of each constant that LIEF does not know
        binary = _parse(path)
    if not binary.code:
        raise UnreadableError(f"{path} holds no code. If it is a file of debugging symbols, give the program itself.")
    return binary
