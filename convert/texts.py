"""Cuts a text into the chunks of tokens that a model is measured on, as llama.cpp's tools do."""

from pathlib import Path

from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .checkpoint.source import read_text

CHUNK_LENGTH = 512


def chunk_length(model: LoadedModel, wanted: int | None = None) -> int:
    return min(wanted or CHUNK_LENGTH, model.handle.trained_context)


def chunks_of(model: LoadedModel, path: Path, length: int, fewest_tokens: int) -> list[list[int]]:
    """Each starts with a BOS, if the model asks for one."""
    if "\0" in (text := read_text(path)):
        raise Error(f"{path} is not plain text, or is UTF-16. Save it as UTF-8.")
    ids = model.tokenize(text, parse_special=False)
    if len(ids) < (needed := fewest_tokens + -fewest_tokens % length):
        raise Error(f"{path} has {len(ids)} tokens, and at least {needed} are needed. Give a longer text.")
    start = [id_ for id_ in model.tokenize("")[:1] if id_ == ids[0]]
    return [start + ids[at + len(start) : at + length] for at in range(0, len(ids) - length + 1, length)]
