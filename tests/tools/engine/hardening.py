import re

from tests.support.commands import output_of


def assert_hardened(tree):
    binaries = [*tree.glob("bin/*"), *tree.glob("lib/*.so")]
    assert len(binaries) >= 4
    for binary in binaries:
        facts = output_of("readelf", "--wide", "--segments", "--dynamic", "--notes", "--dyn-syms", binary)
        signs = ["type is DYN", "GNU_RELRO", "BIND_NOW", r"GNU_STACK.* RW ", "Build ID", "__stack_chk_fail"]
        signs += ["printf_chk"] * (binary.name == "libggsmith.so")
        assert [sign for sign in signs if not re.search(sign, facts)] == [], binary
