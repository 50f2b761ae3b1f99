"""A request's pictures. They are checked when it arrives, and then wait as the files that they came as."""

import base64
import io
import re
from contextlib import closing

from PIL import Image

from .._binding.handles import Bitmap
from .._errors import Error
from .._generate.images import MAX_PIXELS, open_image
from .._generate.prompts import Picture, key_of
from .bodies import ImageUrl
from .spool import Spool

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_LOW_DETAIL = (512, 512)


def _file_of(url: str, name: str) -> bytes:
    start = _DATA_URL.match(url)
    if not start:
        raise Error(f"{name} is not a data URL, and the server fetches nothing. Send data:image/png;base64,...")
    try:
        return base64.b64decode("".join(url[start.end() :].split()), validate=True)
    except ValueError as error:
        raise Error(f"{name} is not valid base64: {error}. Encode it again.") from None


def _bitmap_of(file: bytes, name: str) -> Bitmap:
    """By way of a spool, so that Pillow's pixels are freed before ours take memory."""
    with closing(Spool()) as rgb:
        with open_image(io.BytesIO(file), name) as image:
            for strip in image.strips():
                rgb.add(strip)
        return Bitmap(image.width, image.height, rgb.read(range(rgb.size)))


def _image_of(file: bytes, name: str, most_pixels: int) -> Image.Image:
    """Likewise."""
    with closing(Spool()) as rgb:
        with open_image(io.BytesIO(file), name, most_pixels) as image:
            strips = list(map(rgb.add, image.strips()))
        whole, row = Image.new("RGB", (image.width, image.height)), 3 * image.width
        for strip in strips:
            whole.paste(
                Image.frombytes("RGB", (image.width, len(strip) // row), rgb.read(strip)), (0, strip.start // row)
            )
        return whole


class Pictures:
    """Only the decoding thread may add one, or decode one."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._pixels_left = MAX_PIXELS

    def _shrunk(self, file: bytes, name: str) -> bytes:
        image = _image_of(file, name, self._pixels_left)
        self._pixels_left -= image.width * image.height
        image.thumbnail(_LOW_DETAIL)
        image.save(small := io.BytesIO(), "PPM")
        return small.getvalue()

    def add(self, given: ImageUrl, name: str) -> Picture:
        file, is_low = _file_of(given.url, name), given.detail == "low"
        if is_low:
            file = self._shrunk(file, name)
        with open_image(io.BytesIO(file), name, MAX_PIXELS if is_low else self._pixels_left) as image:
            key = key_of(image.width, image.height, image.strips())
        if not is_low:
            self._pixels_left -= image.width * image.height
        part = self._spool.add(file)
        return Picture(image.width, image.height, key, lambda: _bitmap_of(self._spool.read(part), name))
