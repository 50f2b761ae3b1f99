"""Finds the instructions that a CPU lacks, function by function."""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import capstone
import iced_x86

from .._toolchain.cpus import X86
from .binary import Binary, Section, Span

_X86_FEATURES = {number: name for name, number in vars(iced_x86.CpuidFeature).items() if name.isupper()}

# Compilers use these for any CPU. An older one runs tzcnt as bsf and rdssp as a no-op, and xgetbv is how code asks.
_X86_HARMLESS = {getattr(iced_x86.Mnemonic, name) for name in ("TZCNT", "RDSSPD", "RDSSPQ", "XGETBV")}

# gcc's and clang's helpers for atomics on Arm, which ask before they use the newer instructions.
_SELF_CHECKING = re.compile(r"__aarch64_(cas|swp|ld(add|clr|eor|set))\d+_\w+")

_Hit = tuple[int, str, set[str]]  # an instruction's address and text, and the features that the CPU lacks for it


@dataclass(frozen=True)
class Finding:
    function: str
    address: int  # of its first such instruction
    instruction: str
    count: int
    features: list[str]


def _x86_hits(code: bytes, address: int, allowed: set[str]) -> Iterator[_Hit]:
    lacking: dict[int, set[str]] = {iced_x86.Code.INVALID: set()}
    for instruction in iced_x86.Decoder(64, code, ip=address):
        if instruction.code not in lacking:
            needs = [] if instruction.mnemonic in _X86_HARMLESS else instruction.cpuid_features()
            lacking[instruction.code] = {_X86_FEATURES[number] for number in needs} - allowed
        if lacking[instruction.code]:
            yield instruction.ip, str(instruction), lacking[instruction.code]


_ARM_DECODER = capstone.Cs(capstone.CS_ARCH_AARCH64, capstone.CS_MODE_ARM)
_ARM_DECODER.detail = True


@functools.lru_cache(maxsize=1 << 18)
def _decode_arm(word: bytes) -> tuple[str, list[str]]:
    """Capstone names each need as HasX, or as HasXorY when either will do."""
    for instruction in _ARM_DECODER.disasm(word, 0):
        groups = (instruction.group_name(group) or "" for group in instruction.groups)
        return f"{instruction.mnemonic} {instruction.op_str}", [name[3:] for name in groups if name.startswith("Has")]
    return "", []


def _arm_hits(code: bytes, address: int, allowed: set[str]) -> Iterator[_Hit]:
    for index, (word,) in enumerate(struct.iter_unpack("4s", code[: len(code) // 4 * 4])):
        text, needs = _decode_arm(word)
        if lacking := {need for need in needs if allowed.isdisjoint(need.split("or"))}:
            yield address + 4 * index, text, lacking


def _pieces(section: Section) -> Iterator[tuple[str, int, bytes]]:
    """Cuts the code at every known bound, so that padding or data cannot shift how the next function is decoded."""
    base, end = section.address, section.address + len(section.content)
    starts: dict[int, list[Span]] = {base: [], end: []}
    for span in section.spans:
        if base <= span.address < end:
            starts.setdefault(span.address, []).append(span)
            starts.setdefault(min(span.address + span.size, end), [])
    owner, owner_end, is_code = "", 0, True
    for first, last in pairwise(sorted(starts)):
        spans = starts[first]
        is_code = all(span.is_code for span in spans) if spans else is_code or first >= owner_end > 0
        if first >= owner_end:  # else this is a label inside a function
            names = [span.name for span in spans if span.name]
            owner = min(names, key=len, default=f"{'function' if spans else 'code'} at {first:#x}")
            owner_end = max((first + span.size for span in spans if span.size), default=0)
        if is_code:
            yield owner, first, section.content[first - base : last - base]


def findings(binary: Binary, allowed: set[str]) -> list[Finding]:
    hits_in = _x86_hits if binary.arch == X86 else _arm_hits
    by_function: dict[str, list[_Hit]] = {}
    for section in binary.code:
        for function, address, code in _pieces(section):
            if not _SELF_CHECKING.fullmatch(function) and (hits := list(hits_in(code, address, allowed))):
                by_function.setdefault(function, []).extend(hits)
    return [
        Finding(function, *hits[0][:2], len(hits), sorted({name for _, _, names in hits for name in names}))
        for function, hits in by_function.items()
    ]
