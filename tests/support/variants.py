"""Which variants the tests run in which way."""

from tools.audit import cpus

X86 = cpus.libraries(cpus.X86)
ARM = cpus.libraries(cpus.ARM)
ON_HARDWARE = [variant for variant in X86 if set(variant.features) <= set(cpus.find("native", cpus.X86).features)]
THROUGH_SIMDE = [variant for variant in X86 if not variant.emulated_as]
SANITIZED = [v.name for v in ON_HARDWARE if v.name in ("x64", "sandybridge", "haswell", "cascadelake")]


def name_of(variant):
    return variant.name
