"""Which variants the tests run in which way."""

from ggsmith._toolchain import cpus

X86 = cpus.libraries(cpus.X86)
ARM = cpus.libraries(cpus.ARM)
ON_HARDWARE = cpus.running_here(cpus.X86)

# Both builds are slow to compile. SIMDe gets what nothing else can run here, and always the widest variant. The
# sanitizers get the variants that most CPUs choose.
THROUGH_SIMDE = [v.name for v in X86 if v is X86[-1] or not (v.emulated_as or v in ON_HARDWARE)]
SANITIZED = [v.name for v in ON_HARDWARE if v.name in ("haswell", "cascadelake")]


def name_of(variant):
    return variant.name


KERNEL_CHECKS = 1470  # that check-steps makes, so that none is lost unseen
