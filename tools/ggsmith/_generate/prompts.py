"""Prompts with pictures, and the markers that say where those go."""

import ctypes
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._binding import native as _native
from .._errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | Image"

MARKER = "<__media__>"
_ANY_MARKER = re.compile(rf"{MARKER}|\[img-(\d{{1,9}})\]")


def _pixels_of(source: ImageSource) -> tuple[int, int, bytes]:
    from .images import read_image

    image = read_image(source)
    return image.width, image.height, image.tobytes()


def bitmap_of(source: ImageSource) -> _native.Bitmap:
    return _native.Bitmap(*_pixels_of(source))


def has_markers(text: str) -> bool:
    return bool(_ANY_MARKER.search(text))


def cut_at_markers(text: str, images: Sequence[ImageSource]) -> tuple[list[str], list[ImageSource]]:
    """The texts around the markers, and each marker's image. Legacy numbers count from the lowest, and may repeat."""
    found = (_ANY_MARKER if images else re.compile(f"{MARKER}()")).split(text)
    texts, numbers = found[::2], found[1::2]
    labels = list(map(int, numbers)) if all(numbers) else list(range(len(numbers)))
    if len(distinct := sorted(set(labels))) != len(images):
        raise Error(
            f"the prompt has {len(distinct)} image markers, but the number of images is {len(images)}. "
            f"Write {MARKER} once for each."
        )
    return texts, [images[distinct.index(label)] for label in labels]


class Prompt:
    """Text and decoded pictures, from `Model.prompt` or `Model.chat_prompt`."""

    ids: list[int]  # with -1 for each token of a picture
    _keys: list[int]  # the same, but with a number below 0 that stands for the picture's pixels

    def __init__(self, text: bytes, flags: int, images: Sequence[ImageSource]) -> None:
        self._digests: list[int] = []
        self._bitmaps = (_native.Bitmap * len(images))()
        for i, image in enumerate(images):
            self._bitmaps[i] = _native.Bitmap(*(pixels := _pixels_of(image)))
            digest = hashlib.sha256(b"%d %d " % pixels[:2])
            digest.update(pixels[2])
            self._digests.append(~int.from_bytes(digest.digest()))
        self._native = _native.Prompt(ctypes.sizeof(_native.Prompt), text, len(text), flags, self._bitmaps, len(images))

    def _set_ids(self, ids: list[int], count_tokens: Callable[[int, int], int]) -> None:
        pictured = (
            digest
            for digest, bitmap in zip(self._digests, self._bitmaps, strict=True)
            for _ in range(count_tokens(bitmap.width, bitmap.height))
        )
        self.ids, self._keys = ids, [id_ if id_ >= 0 else next(pictured) for id_ in ids]

    def __len__(self) -> int:
        return len(self.ids)


def keys_of(prompt: list[int] | Prompt) -> list[int]:
    return prompt._keys if isinstance(prompt, Prompt) else prompt
