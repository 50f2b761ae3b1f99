"""What the build derives from the table of variants: which to build, their flags, and the loader's table."""

from . import cpus
from .cpus import ARM, Variant
from .errors import stop
from .systems import System


def select(names: list[str], arch: str) -> list[Variant]:
    """The libraries that serve these names. `native` becomes a named one here, before any cache sees it."""
    try:
        wanted = {cpus.find(name, arch).library for name in names or [""] if name != "all"}
    except ValueError as error:
        stop(f"{error} `all` builds every one, and `native` this machine's.")
    return [variant for variant in cpus.libraries(arch) if variant in wanted or "all" in names]


def stand_in(variant: Variant) -> Variant:
    """With SIMDe, the CPU that a variant really needs."""
    return variant if variant.emulated_as else cpus.HASWELL


def cpu_flags(variant: Variant, family: str) -> list[str]:
    """They name the whole CPU, so that no default of the compiler adds to it."""
    names = [feature.name for feature in variant.features]
    if family == "zig":
        base = "generic" if variant.arch == ARM else "x86_64"
        return ["+".join([f"-mcpu={base}", *(name.replace(".", "_") for name in names)])]
    if variant.arch == ARM:  # gcc has the dot product only on top of Armv8.2, which brings the other three
        extensions = [name for name in names if name not in ("crc", "lse", "rdm")]
        return ["+".join(["-march=armv8.2-a" if names else "-march=armv8-a", *extensions]), "-mno-outline-atomics"]
    return ["-march=x86-64", *(f"-m{name}" for name in names)]


def loader_table(system: System, built: list[Variant], simde: bool) -> str:
    """The header that native/runtime/variants.c and processor.c include."""
    features, libraries, names = cpus.FEATURES[system.arch], cpus.libraries(system.arch), cpus.named(system.arch)

    def needs(variant: Variant) -> int:
        return sum(1 << features.index(feature) for feature in (stand_in(variant) if simde else variant).features)

    macros = {
        "GS_EACH_FEATURE(X)": [f'X("{f.name}", {", ".join(map(str, f.probe))})' for f in features],
        "GS_EACH_VARIANT(X)": [f"X({variant.name}, {needs(variant):#x})" for variant in libraries],
        "GS_EACH_BUILT_VARIANT(X)": [f"X({variant.name}, {libraries.index(variant)})" for variant in built],
        "GS_NAME_ROWS": [f'{{"{name}", {libraries.index(variant.library)}}},' for name, variant in names.items()],
        "GS_NAME_LIST": [f'"{", ".join(names)}"'],
        "GS_LIBRARY_SUFFIX": [f'"{system.library_suffix}"'],
    }
    return "".join(f"#define {name} {' '.join(rows)}\n" for name, rows in macros.items())
