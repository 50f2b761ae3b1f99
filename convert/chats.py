"""Conversations to measure a model on: a JSONL file as fine-tuning takes it, with one on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .checkpoint.source import refuse_lfs_pointer

LONGEST_LINE = 1 << 24
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_REMEDY = 'Write one object on each line, as {"messages": [{"role": "user", "content": "Hi"}]}.'


def holds_chats(path: Path) -> bool:
    """By its name, or else by its first line. That of a pipe can be read only once."""
    if (is_named_so := path.suffix.lower() in (".jsonl", ".ndjson")) or not path.is_file():
        return is_named_so
    with path.open("rb") as file:
        try:
            row = json.loads(file.readline(LONGEST_LINE))
        except (ValueError, RecursionError):
            return False
    return isinstance(row, dict) and isinstance(_turns(row), list)


def _message(given: Any) -> dict[str, Any]:
    """A dataset's rows all have the same fields, so those that one lacks are null."""
    if not isinstance(given, dict):
        raise Error(f"a message is not an object. {_REMEDY}")
    if isinstance(role := given.get("from"), str):
        return {"role": _SHAREGPT_ROLES.get(role, role), "content": given.get("value")}
    if "role" not in given:
        raise Error(f"a message has no role. {_REMEDY}")
    return {name: value for name, value in given.items() if value is not None and name != "weight"}


def _turns(row: dict[str, Any]) -> Any:
    """OpenAI's layout, ShareGPT's, or TRL's prompt and completion."""
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, list) and isinstance(completion, list):
        return prompt + completion
    return row.get("messages") or row.get("conversations")


def _plain_text(row: dict[str, Any]) -> str:
    return "".join(row[name] for name in ("text", "prompt", "completion") if isinstance(row.get(name), str))


def _ids_of(model: LoadedModel, line: bytes, parse_special: bool) -> list[int]:
    if len(line) >= LONGEST_LINE:
        raise Error(f"it has more than {LONGEST_LINE:,} bytes. {_REMEDY}")
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise Error(f"it is not JSON in UTF-8 ({error}). {_REMEDY}") from None
    turns = _turns(row) if isinstance(row, dict) else row
    if not turns and isinstance(row, dict) and (text := _plain_text(row)):
        return model.tokenize(text, add_special=False, parse_special=parse_special)
    if not (turns and isinstance(turns, list)):
        raise Error(f"it has no messages. {_REMEDY}")
    ids = model.chat_prompt(list(map(_message, turns)), options={"add_generation_prompt": False})
    assert isinstance(ids, list)  # the model has no projector, and so has refused pictures
    return ids


def chat_ids(model: LoadedModel, path: Path, offset: int, start: list[int], parse_special: bool) -> Iterator[int]:
    """Those of the lines after `offset`, one after the other. Each begins with `start`, once."""
    if path.is_file():
        refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if offset:
            file.seek(offset - 1)
            offset += len(file.readline(LONGEST_LINE)) - 1
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
            try:
                ids = _ids_of(model, line, parse_special) if line.strip() else []
            except Error as error:
                raise Error(f"{path}, line {number}{f' after byte {offset}' if offset else ''}: {error}") from None
            yield from start + ids if ids and ids[: len(start)] != start else ids
