"""The rows for other projects' builds, against gcc and this machine's kernel."""

import re
from pathlib import Path

import pytest

from ggsmith._toolchain import cpus, extensions
from tests.support.commands import CHECKOUT, output_of

X86 = [feature for feature in extensions.EVERY_FEATURE if feature not in cpus.FEATURES[cpus.ARM]]


@pytest.mark.parametrize("arch", [cpus.X86, cpus.ARM])
def test_the_launcher_can_ask_for_all_that_the_audit_allows(arch):
    for variant in cpus.named(arch).values():
        probed = {feature.decoder_name for feature in extensions.of(variant)}
        assert variant.instructions - probed == cpus.libraries(arch)[0].instructions, variant.name


def test_each_bit_is_the_one_that_gcc_knows():
    macros = output_of("gcc", "-dM", "-E", "-", input="#include <cpuid.h>")
    bits = {re.sub("_", "", name).lower(): int(n) for name, n in re.findall(r"bit_(\w+) \( ?1u? ?<< ?(\d+)", macros)}
    bits |= {"cx16": bits["cmpxchg16b"]}
    named = {re.sub(r"\W", "", feature.name): feature.probe[3] for feature in X86}
    assert named.keys() - bits.keys() <= {"rdtscp", "rdpru"}
    assert {name: bit for name, bit in named.items() if bits.get(name, bit) != bit} == {}


def test_each_probe_agrees_with_the_kernel(tmp_path):
    calls = (f'if (has({", ".join(map(str, each.probe))})) puts("{each.kernel_name}");' for each in X86)
    source = f'#include <stdio.h>\n#include "cpu_probe.h"\nint main(void) {{ {" ".join(calls)} }}'
    output_of("gcc", "-x", "c", "-", f"-I{CHECKOUT}/tools/ggsmith/_package", "-o", tmp_path / "probe", input=source)
    listed = {each.kernel_name for each in X86} & set(Path("/proc/cpuinfo").read_text().split())
    found = set(output_of(tmp_path / "probe").split())
    assert (
        listed <= found and found & {each.kernel_name for each in extensions._COMPILED} <= listed
    )  # it may hide others


def test_no_variants_flags_give_gcc_more_than_the_launcher_looks_for():
    for variant in cpus.named(cpus.X86).values():
        options = output_of("gcc", "-Q", "--help=target", *extensions.cpu_flags(variant, "gcc"))
        enabled = {feature for feature in X86 if re.search(rf"-m{re.escape(feature.name)}\s+\[enabled", options)}
        assert {each.name for each in enabled ^ set(extensions.compiled_for(variant))} <= {"xsave"}, variant.name
