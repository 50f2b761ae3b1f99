"""Chat templates, from wherever transformers may have saved them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ..._errors import Error
from ..._generate.replies.response_templates import RESPONSE_TEMPLATE_KEY
from ..checkpoint.config import Config, optional_config
from ..checkpoint.source import Folder, expecting_layout, read_text
from ..gguf.writer import Metadata

_Found = dict[str, tuple[Path, str]]  # by name: the file, and the template


def _in_json(source: Folder, name: str) -> _Found:
    holder = optional_config(source, name)
    with expecting_layout(holder.path):
        found = holder.get("chat_template", {})
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
        named = {"default": found} if isinstance(found, str) else found
        for name, text in named.items():
            (name + text).encode()  # JSON can spell lone surrogates, which are not text
        return {name: (holder.path, text) for name, text in named.items()}


def _in_first_holder(source: Folder, holders: list[str]) -> _Found:
    """An empty template counts only if no later file has one."""
    empty: _Found = {}
    for found in (_in_json(source, name) for name in holders):
        if any(text for _, text in found.values()):
            return found
        empty = empty or found
    return empty


def _in_files(source: Folder) -> _Found:
    others = (name for name in source.names_in("additional_chat_templates") if name.endswith(".jinja"))
    names = {PurePosixPath(name).stem: name for name in others} | {"default": "chat_template.jinja"}
    return {key: (path, read_text(path)) for key, name in names.items() if (path := source.find(name))}


def _checked(found: _Found) -> dict[str, str]:
    from ..._generate.chat import ChatTemplate

    for name, (path, text) in found.items():
        try:
            ChatTemplate(text, [])
        except ValueError as fault:
            which = "the chat template" if name == "default" else f"the chat template {name!r}"
            raise Error(f"{path}: {which} {fault}. Correct it, or remove it to convert without it.") from None
    return {name: text for name, (_, text) in found.items()}


def find_templates(sources: Iterable[Folder], sees_images: bool) -> dict[str, str]:
    """By name, from the first source that has any. With pictures, the processor's is the one that counts."""
    holders = (
        ["chat_template.json", "processor_config.json", "tokenizer_config.json"]
        if sees_images
        else ["tokenizer_config.json", "chat_template.json"]
    )
    for source in sources:
        if found := _in_files(source) or _in_first_holder(source, holders):
            return _checked(found)
    return {}


def describe_replies(settings: Config) -> Metadata:
    """A tokenizer's response_template says how to read a reply."""
    given = settings.get("response_template")
    return {RESPONSE_TEMPLATE_KEY: json.dumps(given)} if isinstance(given, dict) else {}


def describe_templates(templates: dict[str, str], variables: dict[str, str]) -> Metadata:
    """`variables` are those that a GGUF file's reader would get wrong. A template that uses one first sets it."""

    def self_contained(template: str) -> str:
        settings = ""
        for name, value in variables.items():
            if re.search(rf"\b{name}\b", template):
                settings += "{% set " + name + " = " + json.dumps(value, ensure_ascii=False) + " %}{{ '' }}"
        return settings + template

    named = {re.sub(r"\W", "_", name, flags=re.ASCII): self_contained(text) for name, text in templates.items()}
    keys: Metadata = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | {"tokenizer.chat_templates": list(named)} if named else keys
