"""Finds the instructions beyond an architecture's baseline, function by function."""

import functools
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import capstone
import iced_x86

from .._toolchain.cpus import NEON, X64, X86
from .binary import Binary, Section, Span

_X86_FEATURES = {number: name for name, number in vars(iced_x86.CpuidFeature).items() if name.isupper()}

# Compilers use these for any CPU. An older one runs tzcnt as bsf and rdssp as a no-op, and xgetbv is how code asks.
# The unwinder runs incssp only once rdssp has found a shadow stack.
_X86_HARMLESS = {
    getattr(iced_x86.Mnemonic, name) for name in ("TZCNT", "RDSSPD", "RDSSPQ", "INCSSPD", "INCSSPQ", "XGETBV")
}

# Parts of the compilers' own libraries that ask the CPU first: the sources of libstdc++'s std::random_device.
_SELF_CHECKING = re.compile(r"_ZNSt12_GLOBAL__N_1L?\d+__x86_rd(rand|seed)[\w.]*")

# One of an instruction's needs is the name of a feature, or on Arm `XorY` when either will do.
Needs = frozenset[str]
_Hit = tuple[int, object, Needs]  # an instruction's address, what prints as its text, and its needs

_X86_BASELINE, _ARM_BASELINE = X64.instructions, NEON.instructions


@dataclass
class Use:
    """A function's instructions that have the same needs."""

    function: str
    needs: Needs
    address: int  # of the first
    instruction: str
    count: int = 0


def unmet(needs: Iterable[str], features: set[str]) -> Needs:
    return frozenset(need for need in needs if features.isdisjoint(need.split("or")))


def _x86_needs(instruction: iced_x86.Instruction) -> Needs:
    numbers = [] if instruction.mnemonic in _X86_HARMLESS else instruction.cpuid_features()
    return unmet((_X86_FEATURES[number] for number in numbers), _X86_BASELINE)


_X86_NEEDS: dict[int, Needs] = {iced_x86.Code.INVALID: frozenset()}  # by the form of an instruction, as they are met


def _x86_hits(code: bytes, address: int) -> Iterator[_Hit]:
    for instruction in iced_x86.Decoder(64, code, ip=address):
        if (needs := _X86_NEEDS.get(instruction.code)) is None:
            needs = _X86_NEEDS[instruction.code] = _x86_needs(instruction)
        if needs:
            yield instruction.ip, instruction, needs


_ARM_DECODER = capstone.Cs(capstone.CS_ARCH_AARCH64, capstone.CS_MODE_ARM)
_ARM_DECODER.detail = True


@functools.lru_cache(maxsize=1 << 18)
def _decode_arm(word: bytes) -> tuple[str, Needs]:
    """Capstone names each need as HasX."""
    for instruction in _ARM_DECODER.disasm(word, 0):
        groups = (instruction.group_name(group) or "" for group in instruction.groups)
        needs = (name[3:] for name in groups if name.startswith("Has"))
        return f"{instruction.mnemonic} {instruction.op_str}", unmet(needs, _ARM_BASELINE)
    return "", frozenset()


def _is_outlined_atomic(before: bytes) -> bool:
    """gcc's and clang's helpers for atomics load a flag, and branch past the newer instruction if it is clear.
    zig's flag is always clear."""
    texts = [_decode_arm(before[at : at + 4])[0] for at in (0, 4)]
    return texts[0].startswith(("ldrb w16, [x16", "mov w16, wzr")) and texts[1].startswith("cbz w16,")


def _arm_hits(code: bytes, address: int) -> Iterator[_Hit]:
    for index, (word,) in enumerate(struct.iter_unpack("4s", code[: len(code) // 4 * 4])):
        text, needs = _decode_arm(word)
        if needs and not (needs == {"LSE"} and index >= 2 and _is_outlined_atomic(code[4 * index - 8 : 4 * index])):
            yield address + 4 * index, text, needs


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


def uses(binary: Binary) -> list[Use]:
    hits_in = _x86_hits if binary.arch == X86 else _arm_hits
    found: dict[tuple[str, Needs], Use] = {}
    for section in binary.code:
        for function, start, code in _pieces(section):
            if _SELF_CHECKING.fullmatch(function):
                continue
            for address, instruction, needs in hits_in(code, start):
                if (function, needs) not in found:
                    found[function, needs] = Use(function, needs, address, str(instruction))
                found[function, needs].count += 1
    return list(found.values())
