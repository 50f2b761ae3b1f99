"""Prompts with pictures, and the markers that say where those go."""

import bisect
import hashlib
import os
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from .._binding.handles import IMAGE_TOKEN, Bitmap, MarkedText, ProjectorHandle
from .._binding.header import HEADER
from .._errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | Image"
_Image = TypeVar("_Image")

MARKER = HEADER.string("GS_MEDIA_MARKER")
_ANY_MARKER = re.compile(rf"{MARKER}|\[img-(\d{{1,9}})\]")


def bitmap_of(source: ImageSource) -> Bitmap:
    from .images import read_bitmap

    return read_bitmap(source)


def has_markers(text: str) -> bool:
    return bool(_ANY_MARKER.search(text))


def cut_at_markers(text: str, images: Iterable[_Image]) -> tuple[list[str], list[_Image]]:
    """The texts around the markers, and each marker's image. Legacy numbers count from the lowest, and may repeat."""
    is_alone = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    images = [images] if is_alone else list(images)  # type: ignore[list-item]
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


def key_of(width: int, height: int, strips: Iterable[bytes]) -> int:
    """A number below 0 that stands for these pixels."""
    digest = hashlib.sha256(b"%d %d " % (width, height))
    for strip in strips:
        digest.update(strip)
    return -1 - int.from_bytes(digest.digest())


@dataclass(frozen=True)
class Picture:
    """All that a prompt needs to know of an image, and the way to its pixels."""

    width: int
    height: int
    key: int
    decode: Callable[[], Bitmap]


def picture_of(source: "ImageSource | Picture") -> Picture:
    if isinstance(source, Picture):
        return source
    bitmap = bitmap_of(source)
    return Picture(bitmap.width, bitmap.height, key_of(bitmap.width, bitmap.height, [bitmap.rgb]), lambda: bitmap)


class ImagePrompt:
    """A text with a marker for each picture, tokenized by a projector. Making it decodes no Picture."""

    def __init__(self, text: bytes, flags: int, pictures: Sequence[Picture], projector: ProjectorHandle) -> None:
        self.text = MarkedText(text, flags, [(picture.width, picture.height) for picture in pictures])
        self.pictures = pictures
        self.ids = projector.tokenize(self.text)
        self._projector = weakref.ref(projector)
        # Unlike ids, keys tell pictures apart, so a cache can be matched against them.
        self.keys = list(self.ids)
        self._places: list[list[int]] = []  # of each picture's tokens
        remaining = (at for at, id_ in enumerate(self.ids) if id_ == IMAGE_TOKEN)
        for picture in pictures:
            tokens = projector.measure_image(picture.width, picture.height)["tokens"]
            self._places.append([next(remaining) for _ in range(tokens)])
            for at in self._places[-1]:
                self.keys[at] = picture.key

    def picture_run(self, first: int) -> tuple[Picture, range]:
        """The picture that has the token at `first`, and its own numbers for the tokens that go on from there."""
        number = next(number for number, places in enumerate(self._places) if places[-1] >= first)
        places = self._places[number]
        start = end = bisect.bisect_left(places, first)
        while end < len(places) and places[end] == first + end - start:
            end += 1
        return self.pictures[number], range(start, end)

    def __len__(self) -> int:
        return len(self.ids)

    def fits(self, projector: ProjectorHandle) -> bool:
        """Another projector than its own must give it as many tokens."""
        return self._projector() is projector or projector.count_tokens(self.text) == len(self)


Tokens: TypeAlias = list[int] | ImagePrompt


def keys_of(prompt: Tokens) -> list[int]:
    return prompt.keys if isinstance(prompt, ImagePrompt) else prompt
