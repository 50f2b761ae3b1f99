"""The manual's C example, as a user's program."""

import re

from .commands import CHECKOUT

STRICT = ["-std=c99", "-Wall", "-Wpedantic", "-Werror"]


def write_example(folder):
    (source := folder / "example.c").write_text(
        re.findall(r"```c\n(.*?)```", (CHECKOUT / "docs/api.md").read_text("utf-8"), re.DOTALL)[0]
    )
    return source
