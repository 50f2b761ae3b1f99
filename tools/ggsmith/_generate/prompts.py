"""Prompts with pictures, and the markers that say where those go."""

import hashlib
import os
import re
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._binding.handles import IMAGE_TOKEN, Bitmap, MarkedText, ProjectorHandle
from .._binding.header import HEADER
from .._errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | Image"

MARKER = HEADER.string("GS_MEDIA_MARKER")
_ANY_MARKER = re.compile(rf"{MARKER}|\[img-(\d{{1,9}})\]")


def bitmap_of(source: ImageSource) -> Bitmap:
    from .images import read_image

    image = read_image(source)
    return Bitmap(image.width, image.height, image.tobytes())


def has_markers(text: str) -> bool:
    return bool(_ANY_MARKER.search(text))


def cut_at_markers(text: str, images: Sequence[ImageSource]) -> tuple[list[str], list[ImageSource]]:
    """The texts around the markers, and each marker's image. Legacy numbers count from the lowest, and may repeat."""
    marker = _ANY_MARKER if images else re.compile(f"{MARKER}()")
    found = marker.split(text)
    texts, numbers = found[::2], found[1::2]
    labels = list(map(int, numbers)) if all(numbers) else list(range(len(numbers)))
    distinct = sorted(set(labels))
    if len(distinct) != len(images):
        raise Error(
            f"the prompt has {len(distinct)} image markers, but the number of images is {len(images)}. "
            f"Write {MARKER} once for each."
        )
    return texts, [images[distinct.index(label)] for label in labels]


def _key_of(bitmap: Bitmap) -> int:
    """A number below 0 that stands for these pixels."""
    digest = hashlib.sha256(b"%d %d " % (bitmap.width, bitmap.height))
    digest.update(bitmap.rgb)
    return -1 - int.from_bytes(digest.digest())


class ImagePrompt:
    """A text and its decoded pictures, tokenized by a projector."""

    def __init__(self, text: MarkedText, projector: ProjectorHandle) -> None:
        self.text = text
        self.ids = projector.tokenize(text)
        self._projector = weakref.ref(projector)
        picture_keys: list[int] = []
        for bitmap in text.bitmaps:
            tokens = projector.measure_image(bitmap.width, bitmap.height)["tokens"]
            picture_keys += [_key_of(bitmap)] * tokens
        remaining = iter(picture_keys)
        # Unlike ids, keys tell pictures apart, so a cache can be matched against them.
        self.keys = [next(remaining) if id_ == IMAGE_TOKEN else id_ for id_ in self.ids]

    def __len__(self) -> int:
        return len(self.ids)

    def fits(self, projector: ProjectorHandle) -> bool:
        """Another projector than its own must give it as many tokens."""
        return self._projector() is projector or projector.count_tokens(self.text) == len(self)


Tokens: TypeAlias = list[int] | ImagePrompt


def keys_of(prompt: Tokens) -> list[int]:
    return prompt.keys if isinstance(prompt, ImagePrompt) else prompt
