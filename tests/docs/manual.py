"""The commands that the manual prints."""

import re
from dataclasses import dataclass

from tests.support.commands import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Command:
    page: str
    line: str  # with its comment

    def __str__(self):
        return f"{self.page}: {self.line}"


def commands_in(page):
    """A line that is indented goes on from the one before."""
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    lines = re.sub(r"\s*\\?\n +", " ", "".join(blocks)).splitlines()
    return [Command(page.name, line) for line in lines if line]


COMMANDS = [command for page in PAGES for command in commands_in(page)]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", text))
