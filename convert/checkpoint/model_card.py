"""What a checkpoint's README.md says of it. A card changes no answer, so a broken one only gets a warning."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ..._errors import Error
from .source import Folder, checked_path

LONGEST_FRONT_MATTER = 1 << 20
# YAML's aliases can repeat a value without end, so what is taken from a card is cut to these.
LONGEST_TEXT, MOST_ITEMS = 4096, 2048

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_NULLS = ("null", "Null", "NULL", "~")


def text_of(value: object) -> str:
    """Empty for a value that is none, or is not text."""
    is_text = isinstance(value, str) and value not in _NULLS
    return str(value)[:LONGEST_TEXT].replace("\0", "").strip().encode(errors="replace").decode() if is_text else ""


@dataclass(frozen=True)
class ModelCard:
    fields: dict[str, Any] = field(default_factory=dict)  # all scalars are text, so `no` stays a language
    title: str = ""  # the first heading

    def items(self, *names: str) -> list[Any]:
        """Those of all these fields. A single value counts as a list of one."""
        values = (self.fields.get(name) for name in names)
        return [
            item for value in values for item in (value[:MOST_ITEMS] if isinstance(value, list) else [value]) if item
        ]

    def texts(self, *names: str) -> list[str]:
        return list(dict.fromkeys(filter(None, map(text_of, self.items(*names)))))

    def text(self, *names: str) -> str:
        """Of the first of these fields that has any."""
        return text_of(next(filter(None, (",".join(self.texts(name)) for name in names)), ""))


def _parsed(text: str) -> ModelCard:
    front = _FRONT_MATTER.match(text)
    if front and len(front[1]) > LONGEST_FRONT_MATTER:
        raise ValueError(f"it has more than {LONGEST_FRONT_MATTER} characters")
    fields = yaml.load(front[1].replace("\t", "  "), yaml.BaseLoader) if front else None
    if fields and not isinstance(fields, dict):
        raise ValueError("it is not a mapping")
    heading = re.search(r"^# (.*)", text[front.end() if front else 0 :], re.MULTILINE)
    return ModelCard(fields or {}, text_of(heading and heading[1]))


def read_model_card(source: Folder) -> ModelCard:
    try:
        path = source.find("README.md")
        if "README.md" in source.assumed_absent:
            raise Error("it is not in the cache, and the hub could not say whether it exists")
        return _parsed(checked_path(path).read_text("utf-8-sig", "replace")) if path else ModelCard()
    except (Error, OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        logging.getLogger("ggsmith").warning(
            f"{source.location}: the metadata in README.md cannot be read, so no licence or other key comes from it: "
            f"{cause:.200}. Provide a sound one, or give the keys with --metadata."
        )
        return ModelCard()
