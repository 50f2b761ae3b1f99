"""Reads what the audit needs from an ELF, PE, COFF or Mach-O file, through LIEF."""

import io
import re
import struct
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lief

from .._toolchain.cpus import ARM, X86
from . import gpu_code

lief.logging.disable()

_LLVM_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")  # bare, and in Apple's wrapper
_COFF_MACHINES = {b"\x64\x86": X86, b"\x64\xaa": ARM}
_ACCELERATORS = {190, 224, 247}  # ELF's machine numbers of CUDA, AMD's GPUs and eBPF
_LEVELS = {lief.ELF.X86ISA.ISA.V2: 2, lief.ELF.X86ISA.ISA.V3: 3, lief.ELF.X86ISA.ISA.V4: 4}

_WITH_UNWINDING = lief.PE.ParserConfig()  # whose tables give the bounds of functions
_WITH_UNWINDING.parse_exceptions = True

HEAD_BYTES = 1024  # enough to tell a file's format


class UnreadableError(Exception):
    """The message names the file, the cause and the remedy."""


class NoCodeError(UnreadableError):
    """The file is sound, but holds nothing that a CPU would run."""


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
    versions: dict[str, str] = field(default_factory=dict)  # the newest that it needs of GLIBC, GLIBCXX and CXXABI
    gpu_code: list[str] = field(default_factory=list)
    level: int | None = None  # of x86-64, from 2 to 4, if a note demands one
    inherits_run_paths: bool = True  # from what loads it, and hands on its own. Only DT_RUNPATH does neither
    is_windows: bool = False

    @property
    def glibc(self) -> str | None:
        return self.versions.get("GLIBC")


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


def _versions(file: lief.ELF.Binary) -> dict[str, str]:
    names = [_text(each.name) for need in file.symbols_version_requirement for each in need.get_auxiliary_symbols()]
    names += ["GLIBC_2.36"] * ("GLIBC_ABI_DT_RELR" in names)
    pattern = r"(GLIBC|GLIBCXX|CXXABI)_([0-9]{1,9}(?:\.[0-9]{1,9})*)"
    needs = [(found[1], found[2]) for name in names if (found := re.fullmatch(pattern, name))]
    return dict(sorted(needs, key=lambda need: version_number(need[1])))  # the last of each stays


def _level(file: lief.ELF.Binary) -> int | None:
    """glibc refuses to load a file whose note demands more than the CPU has, whatever its instructions are."""
    notes = (note for note in file.notes if isinstance(note, lief.ELF.NoteGnuProperty))
    entries = (
        entry
        for note in notes
        for each in note.properties
        if isinstance(each, lief.ELF.X86ISA)
        for entry in each.values
    )
    needed = lief.ELF.X86ISA.FLAG.NEEDED
    return max((_LEVELS[isa] for flag, isa in entries if flag == needed and isa in _LEVELS), default=None)


def _elf(file: lief.ELF.Binary) -> Binary:
    arch = {lief.ELF.ARCH.X86_64: X86, lief.ELF.ARCH.AARCH64: ARM}.get(file.header.machine_type)
    lists = [entry.runpath for entry in file.dynamic_entries if isinstance(entry, lief.ELF.DynamicEntryRunPath)]
    inherits = not lists
    lists += [entry.rpath for entry in file.dynamic_entries if isinstance(entry, lief.ELF.DynamicEntryRpath)]
    run_paths = [path for paths in lists for path in _text(paths).split(":")]
    local = lief.ELF.Symbol.BINDING.LOCAL
    exports = [_text(symbol.name) for symbol in file.dynamic_symbols if symbol.shndx and symbol.binding != local]
    gpus = gpu_code.architectures((_text(section.name), section.content) for section in file.sections)
    needed = list(map(_text, file.libraries))
    return Binary(arch, _elf_code(file), needed, exports, run_paths, _versions(file), gpus, _level(file), inherits)


def _pe(file: lief.PE.Binary) -> Binary:
    table = file.get_export()
    exports = [Span(entry.address, 0, _text(entry.name)) for entry in (table.entries if table else [])]
    spans = exports + [Span(function.address, function.size) for function in file.exception_functions]
    code = [
        Section(section.virtual_address, bytes(section.content)[: section.virtual_size], spans)
        for section in file.sections
        if section.has_characteristic(lief.PE.Section.CHARACTERISTICS.MEM_EXECUTE)
    ]
    machines = lief.PE.Header.MACHINE_TYPES
    arch = {machines.AMD64: X86, machines.ARM64: ARM}.get(file.header.machine)
    return Binary(arch, code, list(map(_text, file.libraries)), [span.name for span in exports], is_windows=True)


def _coff(file: lief.COFF.Binary, arch: str) -> Binary:
    """An object file for Windows. Its sections count from 1, and each starts at address 0."""
    symbols: dict[int, list[Span]] = {}
    for symbol in file.symbols:
        if not (name := _text(symbol.name)).startswith("."):  # else it is a section's own
            symbols.setdefault(symbol.section_idx, []).append(Span(symbol.value, 0, name))
    code = [
        Section(0, bytes(section.content), symbols.get(number, []))
        for number, section in enumerate(file.sections, 1)
        if section.has_characteristic(lief.PE.Section.CHARACTERISTICS.MEM_EXECUTE)
    ]
    return Binary(arch, code, [], [], is_windows=True)


def _mach_o(file: lief.MachO.Binary) -> Binary:
    symbols = [Span(symbol.value, 0, _text(symbol.name).removeprefix("_")) for symbol in file.exported_symbols]
    defined = [Span(s.value, 0, _text(s.name).removeprefix("_")) for s in file.symbols if s.raw_type & 0xEE == 0x0E]
    spans = symbols + [span for span in defined if not span.name.startswith("ltmp")]  # the assembler's own labels
    tables = list(file.data_in_code.entries) if file.data_in_code else []  # such as those of a `switch`
    spans += [Span(file.imagebase + table.offset, table.length, is_code=False) for table in tables]
    code = [Section(s.virtual_address, bytes(s.content), spans) for s in file.sections if s.name == "__text"]
    cpus = lief.MachO.Header.CPU_TYPE
    return Binary(
        {cpus.X86_64: X86, cpus.ARM64: ARM}.get(file.header.cpu_type),
        code,
        [_text(each.name) for each in file.libraries if each.command != lief.MachO.LoadCommand.TYPE.ID_DYLIB],
        [span.name for span in symbols if not re.fullmatch(r"_mh_\w+_header|__dso_handle", span.name)],  # the linker's
        [_text(command.path) for command in file.rpaths],
    )


def _extent(file: lief.Binary) -> int:
    """How many bytes the headers say that there are. LIEF would make do with fewer, and the rest would go unseen."""
    if isinstance(file, lief.ELF.Binary):
        headers = file.header.section_header_offset + file.header.numberof_sections * file.header.section_header_size
        return max([headers, *(segment.file_offset + segment.physical_size for segment in file.segments)])
    return max((section.offset + section.size for section in file.sections if section.offset), default=0)


def _is_coff(head: bytes) -> bool:
    """It has no magic number, but starts with its machine, and has no optional header."""
    return head[:2] in _COFF_MACHINES and head[16:18] == bytes(2)


def is_binary(head: bytes) -> bool:
    """By the file's first HEAD_BYTES."""
    if head.startswith(b"MZ") and len(head) >= 64:  # as a text may too
        (header,) = struct.unpack_from("<I", head, 60)
        return head[header : header + 4] == b"PE\0\0"
    return head.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", *_LLVM_BITCODE)) or _is_coff(head)


def _refuse_bytecode(name: str) -> UnreadableError:
    return UnreadableError(
        f"{name} holds LTO bytecode, whose instructions are chosen when it is linked. "
        "Audit what is linked from it, or compile it with -ffat-lto-objects."
    )


def _parse(name: str, content: bytes) -> Binary:
    if content.startswith(_LLVM_BITCODE):
        raise _refuse_bytecode(name)
    if _is_coff(content) and (coff := lief.COFF.parse(io.BytesIO(content))):
        return _coff(coff, _COFF_MACHINES[content[:2]])
    file = lief.PE.parse(content, _WITH_UNWINDING) if content.startswith(b"MZ") else lief.parse(io.BytesIO(content))
    if not isinstance(file, lief.ELF.Binary | lief.PE.Binary | lief.MachO.Binary):
        raise UnreadableError(f"{name} is damaged: its headers cannot be read. Copy or build it again.")
    if len(content) < _extent(file):
        raise UnreadableError(
            f"{name} is truncated: it has {len(content)} of {_extent(file)} bytes. Copy or build it again."
        )
    if not isinstance(file, lief.ELF.Binary):
        return _pe(file) if isinstance(file, lief.PE.Binary) else _mach_o(file)
    if int.from_bytes(content[18:20], "little") in _ACCELERATORS:
        raise NoCodeError(f"{name} holds no code for a CPU. Give the program that loads it.")
    if file.header.file_type == lief.ELF.Header.FILE_TYPE.REL and file.has_symtab_symbol("__gnu_lto_slim"):
        raise _refuse_bytecode(name)
    if (text := file.get_section(".text")) and text.type == lief.ELF.Section.TYPE.NOBITS:
        raise NoCodeError(f"{name} holds no code, only debugging symbols. Give the program itself.")
    return _elf(file)


def parse(name: str, content: bytes) -> Binary:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of each constant that LIEF does not know
        return _parse(name, content)


def read(path: Path) -> Binary:
    return parse(str(path), path.read_bytes())
