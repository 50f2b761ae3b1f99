"""Copies a GGUF file with changes to its metadata. Everything else keeps its bytes."""

import json
import logging
import re
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from ..._errors import Error
from ..._generate.chat import ChatTemplate
from ..checkpoint.source import read_text
from ..options import FilePath
from ..output import check_output, output_path, whole_files
from .key_files import GivenKeys, KeyFile, path_of
from .reader import Entry, GgufFile
from .writer import aligned, bytes_of, description, entry, header_of

COPIED_AT_ONCE = 8 << 20
TEMPLATE_KEY, ALIGNMENT_KEY = "tokenizer.chat_template", "general.alignment"

_STRING, _BOOL, _FLOAT = GGUFValueType.STRING, GGUFValueType.BOOL, GGUFValueType.FLOAT32
_FLOATS = (GGUFValueType.FLOAT32, GGUFValueType.FLOAT64)
_LISTS = ("general.tags", "general.languages")
_PREFIXES = {"str": _STRING, "bool": _BOOL, "float": _FLOAT, "int": GGUFValueType.UINT32}  # as in --override-kv
# llama.cpp refuses a key of another type than it expects, and these values' looks would mislead.
_TYPES_BY_NAME = {
    r"^general\.sampling\.(top_k|penalty_last_n|mirostat)$": GGUFValueType.INT32,
    r"^general\.sampling\.(?!sequence)": _FLOAT,
    r"^general\.(?!file_type|quantization_version|.*\.count$)|^tokenizer\.chat_template\b": _STRING,
    r"^clip\..*\.projector\.\w+_factor$": GGUFValueType.UINT32,
    r"(freq_base(_swa)?|epsilon|factor|scale|softcapping|beta_fast|beta_slow|multiplier|alpha|alibi_bias)$": _FLOAT,
    r"(\.clamp_kqv|\.swiglu_clamp_\w+|\.image_mean|\.image_std|\.scores|\.temp|_p)$|^xielu\.": _FLOAT,
}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


def _type_of_new(key: str, value: Any) -> GGUFValueType:
    for pattern, type_ in _TYPES_BY_NAME.items():
        if re.search(pattern, key):
            return type_
    if isinstance(value, list):
        if any(type(item) is float for item in value):
            return _FLOAT
        return GGUFValueType.get_type(value[0]) if value and isinstance(value[0], str | int) else _STRING
    if type(value) is int:
        return GGUFValueType.INT32 if value < 0 else GGUFValueType.UINT32
    return {bool: _BOOL, float: _FLOAT}.get(type(value), _STRING)


def _fits(value: Any, type_: GGUFValueType) -> bool:
    if type_ in _FLOATS:
        return type(value) in (int, float) and abs(value) < float("inf")
    return type(value) is {_STRING: str, _BOOL: bool}.get(type_, int)


def _encoded(key: str, value: Any, type_: GGUFValueType, is_list: bool) -> bytes | None:
    """None if the value is not of that type."""
    try:
        if isinstance(value, list) == is_list and all(_fits(item, type_) for item in (value if is_list else [value])):
            return entry(key, value, type_)
    except (struct.error, OverflowError, UnicodeError):
        pass
    return None


def _wanted(type_: GGUFValueType, is_list: bool) -> str:
    return f"a JSON list of {type_.name}" if is_list else type_.name


def entry_from_json(origin: str, key: str, value: Any, old: Entry | None = None) -> bytes:
    """It has the old entry's type, or else the one that llama.cpp expects."""
    is_list = key in _LISTS or (isinstance(value, list) and not key.startswith("general."))
    type_, is_list = (old.type, old.is_list) if old else (_type_of_new(key, value), is_list)
    if not (encoded := _encoded(key, value, type_, is_list)):
        raise Error(f"{origin}: {key} takes {_wanted(type_, is_list)}, and {value!r:.80} is not that. Correct it.")
    return encoded


def _new_entry(path: Path, key: str, text: str, old: Entry | None) -> bytes:
    prefix, colon, rest = text.partition(":")
    if colon and prefix in _PREFIXES:
        text, type_, is_list = rest, _PREFIXES[prefix], False
        if prefix == "int" and old and old.type not in (_STRING, _BOOL, *_FLOATS):
            type_ = old.type
        elif prefix == "int" and text.startswith("-"):
            type_ = GGUFValueType.INT32
    elif old:
        type_, is_list = old.type, old.is_list
    else:
        type_, is_list = _type_of_new(key, _parsed(text)), isinstance(_parsed(text), list)
    value = text if type_ == _STRING and not is_list else _parsed(text)
    if encoded := _encoded(key, value, type_, is_list):
        return encoded
    raise Error(
        f"{path}: {key} takes {_wanted(type_, is_list)}, and {text!r:.80} is not that. "
        "Correct the value, or give another type with int:, float:, bool: or str: before it."
    )


def _template_from(path: Path) -> str:
    template = read_text(path)
    if not template.strip() or isinstance(_parsed(template), dict):
        raise Error(f"{path} is empty or is JSON. Give the Jinja template itself.")
    try:
        ChatTemplate(template, [])
    except ValueError as fault:
        raise Error(f"{path}: the chat template {fault}. Correct it.") from None
    return template


def edited_entries(
    file: GgufFile, settings: Sequence[str], removed: Sequence[str], keys: GivenKeys | None = None
) -> dict[str, bytes]:
    """`settings` win over `keys`."""
    old = file.entries()
    entries, named = {key: each.encoded for key, each in old.items()}, [*removed]
    for key in removed:
        if not entries.pop(key, None):
            raise Error(f"{file.path} has no key {key} to remove. `ggsmith inspect` lists its keys.")
    key_file = KeyFile.read(keys)
    changes = key_file.changes_to(entries)
    for key, value in changes.items():
        if value is None:
            entries.pop(key, None)
        elif key not in removed:
            entries[key] = entry_from_json(key_file.origin, key, value, old.get(key))
    for key, equals, text in (setting.partition("=") for setting in settings):
        if not (key and equals):
            raise Error(f"--set {key}{equals}{text} lacks a key or a value. Write KEY=VALUE.")
        if key in named:
            raise Error(f"{key} is changed twice. Give it once.")
        named.append(key)
        entries[key] = _new_entry(file.path, key, text, old.get(key))
    if ALIGNMENT_KEY in (*named, *changes):
        raise Error(f"{file.path}: {ALIGNMENT_KEY} says where the tensors are, and cannot be changed. Leave it out.")
    for key in entries:
        if key not in old and key != TEMPLATE_KEY and not (key in changes and key.startswith("general.")):
            logging.getLogger("ggsmith").warning(f"{file.path} has no key {key}, so it is added.")
    return entries


def edit(
    source: Path,
    given: FilePath | None,
    settings: Sequence[str],
    removed: Sequence[str],
    template: Path | None,
    force: bool,
    keys: GivenKeys | None = None,
) -> Path:
    """Each of `settings` is KEY=VALUE. With no output given, the new file takes the source's place once it is whole."""
    if not (settings or removed or template or keys):
        raise Error("there is nothing to change. Give --set, --remove, --metadata or --chat-template.")
    file, in_place = GgufFile(source), given is None
    output = source if in_place else output_path(given, source.name, file.type_name)
    if not in_place:
        if output.exists() and output.samefile(source):
            raise Error(f"{output} is one of the inputs. Choose another output, or pass --in-place instead.")
        check_output(output, force, filter(None, [template, path_of(keys)]))
    if template:
        settings = [*settings, f"{TEMPLATE_KEY}=str:{_template_from(template)}"]
    alignment, tensors = file.metadata.get(ALIGNMENT_KEY, GGUF_DEFAULT_ALIGNMENT), file.tensors.values()
    start = min((tensor.start for tensor in tensors), default=0)
    size = max((tensor.start + bytes_of(tensor.type, tensor.size) for tensor in tensors), default=0) - start
    descriptions = [description(t.name, t.shape, t.type, t.start - start) for t in tensors]
    header = header_of(list(edited_entries(file, settings, removed, keys).values()), descriptions, alignment)
    with (
        whole_files({output: len(header) + aligned(size, alignment)}, force or in_place) as (partial,),
        source.open("rb") as old,
        partial.open("r+b") as new,
    ):
        new.write(header)
        old.seek(start)
        for done in range(0, size, COPIED_AT_ONCE):
            new.write(old.read(min(size - done, COPIED_AT_ONCE)))
        if in_place:
            shutil.copymode(source, partial)
    return output
