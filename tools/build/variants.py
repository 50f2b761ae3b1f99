"""The CPU variants. Compiler flags, the loader's run-time check and the emulator's CPU model all derive from here."""

from dataclasses import dataclass

AVX_STATE = 0b110  # XCR0: the OS saves the SSE and AVX registers


@dataclass(frozen=True)
class Feature:
    """An instruction set, named as in gcc's -m flags, and where CPUID reports it."""

    name: str
    leaf: int
    register: str
    bit: int
    saved_state: int = 0


FEATURES = (
    Feature("sse3", 1, "ECX", 0),
    Feature("ssse3", 1, "ECX", 9),
    Feature("sse4.1", 1, "ECX", 19),
    Feature("sse4.2", 1, "ECX", 20),
    Feature("popcnt", 1, "ECX", 23),
    Feature("avx", 1, "ECX", 28, AVX_STATE),
    Feature("f16c", 1, "ECX", 29, AVX_STATE),
    Feature("fma", 1, "ECX", 12, AVX_STATE),
    Feature("avx2", 7, "EBX", 5, AVX_STATE),
    Feature("bmi2", 7, "EBX", 8),
)


@dataclass(frozen=True)
class Variant:
    name: str
    emulated_as: str  # qemu's name for the oldest CPU that runs it
    extends: "Variant | None" = None
    adds: tuple[str, ...] = ()

    @property
    def features(self) -> tuple[str, ...]:
        return (self.extends.features if self.extends else ()) + self.adds

    @property
    def flags(self) -> list[str]:
        return ["-march=x86-64", *(f"-m{feature}" for feature in self.features)]


X64 = Variant("x64", emulated_as="Opteron_G1")
HASWELL = Variant(
    "haswell",
    emulated_as="Haswell",
    extends=X64,
    adds=("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "f16c", "fma", "avx2", "bmi2"),
)

VARIANTS = (X64, HASWELL)  # the loader prefers later ones
BASELINE = X64


def select(names: str) -> list[Variant]:
    """The variants that `all` or a comma-separated list stands for."""
    wanted = {name.strip() for name in names.split(",")}
    known = [variant.name for variant in VARIANTS]
    if unknown := wanted - {"all", *known}:
        raise ValueError(f"{min(unknown)!r} is not a variant. Use all, or any of: {', '.join(known)}.")
    return [variant for variant in VARIANTS if wanted & {"all", variant.name}]


def loader_table() -> str:
    """The header that native/runtime/variants.c includes."""
    bits = {feature.name: 1 << index for index, feature in enumerate(FEATURES)}
    features = (f'{{"{f.name}", {f.leaf}, {f.register}, {f.bit}, {f.saved_state}}}' for f in FEATURES)
    variants = (f'{{"{v.name}", {sum(bits[name] for name in v.features):#x}}}' for v in VARIANTS)
    return (
        f"#define GS_FEATURE_ROWS {', '.join(features)}\n"
        f"#define GS_VARIANT_ROWS {', '.join(variants)}\n"
        f'#define GS_VARIANT_NAMES "{", ".join(v.name for v in VARIANTS)}"\n'
    )
