"""Cuts a text into the chunks of tokens that a model is measured on, as llama.cpp's tools do.

A text may be far longer than the chunks that are wanted, so it is read and tokenized a section at a time.
"""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .._binding.handles import GENERATES
from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .chats import chat_ids, holds_chats
from .checkpoint.source import refuse_lfs_pointer

CHUNK_LENGTH = 512
SECTION_CHARACTERS = 1 << 14
LONGEST_SECTION = 1 << 20  # only a text with neither words nor lines is cut inside a token
WHOLE_TEXT_BYTES = 1 << 20  # up to here, chunks are spread by their count of tokens; beyond, by their place in the file
MOST_BYTES_PER_TOKEN = 16  # on average, so that chunks which start this far apart do not overlap

# The last place that no token spans: before the space between two words, or between two lines.
_UP_TO_A_BOUNDARY = re.compile(r".*(?:\w(?= \w)|\S\n(?=\w))", re.DOTALL)
_INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))


def chunk_length(model: LoadedModel, wanted: int | None = None) -> int:
    return min(wanted or CHUNK_LENGTH, model.handle.length_limit)


def _sections(path: Path, offset: int) -> Iterator[str]:
    if path.is_file():  # a pipe can be read only once
        refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if offset:
            file.seek(offset)
            file.seek(-len(file.read(4).lstrip(_INSIDE_A_CHARACTER)), io.SEEK_CUR)
        text, pending = io.TextIOWrapper(file, "utf-8-sig"), ""
        try:
            while more := text.read(max(SECTION_CHARACTERS, len(pending))):
                if "\0" in more:
                    raise Error(f"{path} is not plain text, or is UTF-16. Save it as UTF-8.")
                pending += more
                if boundary := _UP_TO_A_BOUNDARY.match(pending):
                    yield boundary[0]
                    pending = pending[boundary.end() :]
                elif len(pending) >= LONGEST_SECTION:
                    yield pending
                    pending = ""
        except UnicodeDecodeError as error:
            raise Error(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
        yield pending


def lines_of(path: Path) -> Iterator[str]:
    """Those that are not blank."""
    pending = ""
    for section in _sections(path, 0):
        *lines, pending = (pending + section).split("\n")
        yield from filter(str.strip, lines)
    yield from filter(str.strip, [pending])


def _closed(model: LoadedModel, chunks: list[list[int]]) -> list[list[int]]:
    """An embedder takes each chunk as a whole text, which ends with any token that the model asks for."""
    end = model.tokenize("")[len(_start_token(model)) :] if model.handle.purpose != GENERATES else []
    return [chunk[: len(chunk) - len(end)] + end for chunk in chunks]


def _start_token(model: LoadedModel) -> list[int]:
    """A BOS, if the model asks for one. Gemma 4 needs it too where it leaves that to its chat template."""
    if model.handle.string("tokenizer.ggml.model") == b"gemma4" and model.handle.bos_token is not None:
        return [model.handle.bos_token]
    return [id_ for id_ in model.tokenize("")[:1] if id_ == model.tokenize("a")[0]]


def _token_ids(model: LoadedModel, path: Path, parse_special: bool, offset: int = 0) -> Iterator[int]:
    """Those of the whole text. A newline before each later section takes the space that a tokenizer may add."""
    if holds_chats(path):
        yield from chat_ids(model, path, offset, _start_token(model), parse_special)
        return

    def tokenize(text: str) -> list[int]:
        return model.tokenize(text, add_special=False, parse_special=parse_special)

    sections, skipped = _sections(path, offset), len(tokenize("\n"))
    yield from _start_token(model) + tokenize(next(sections))
    for section in sections:
        yield from tokenize(f"\n{section}")[skipped:]


def first_chunks(
    model: LoadedModel,
    path: Path,
    length: int,
    fewest_tokens: int,
    most: int | None = None,
    parse_special: bool = False,
) -> list[list[int]]:
    needed = fewest_tokens + -fewest_tokens % length
    ids = list(islice(_token_ids(model, path, parse_special), max(needed, most * length) if most else None))
    if len(ids) < needed:
        raise Error(f"{path} has {len(ids)} tokens, and at least {needed} are needed. Give a longer text.")
    start = _start_token(model)
    chunks = [start + ids[at + len(start) : at + length] for at in range(0, len(ids) - length + 1, length)]
    return _closed(model, chunks[:most])


def spread(chunks: list[list[int]], count: int) -> list[list[int]]:
    return [chunks[i * len(chunks) // count] for i in range(count)] if count < len(chunks) else chunks


def spread_chunks(
    model: LoadedModel, path: Path, length: int, fewest_tokens: int, most: int, parse_special: bool = False
) -> list[list[int]]:
    """From all over the text."""
    size = path.stat().st_size
    if size <= max(WHOLE_TEXT_BYTES, most * length * MOST_BYTES_PER_TOKEN):
        return spread(first_chunks(model, path, length, fewest_tokens, None, parse_special), most)
    chunks = [list(islice(_token_ids(model, path, parse_special, i * size // most), length)) for i in range(most)]
    full = _closed(model, [chunk for chunk in chunks if len(chunk) == length])
    return full or first_chunks(model, path, length, fewest_tokens, most, parse_special)
