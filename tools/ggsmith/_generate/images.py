"""Decodes pictures into upright RGB, as transformers does before a processor."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from .._binding.handles import Bitmap
from .._binding.header import HEADER
from .._errors import Error, naming_files

MAX_PIXELS = HEADER.constant("GS_MAX_PIXELS")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs a program
_STRIP_PIXELS = 1 << 20

# For each EXIF orientation: the turn that undoes it, whether the upright rows are the stored columns, and whether they
# are stored from the last to the first.
_ORIENTATIONS: dict[int, tuple[Image.Transpose | None, bool, bool]] = {
    1: (None, False, False),
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, False),
    3: (Image.Transpose.ROTATE_180, False, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, True, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, True, True),
}


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class UprightImage:
    """It is turned and converted in strips, since each such step would otherwise copy the whole picture."""

    def __init__(self, image: Image.Image, name: str, most_pixels: int) -> None:
        if not 0 < image.width * image.height <= most_pixels:
            raise Error(f"{name} has {image.width} x {image.height} pixels; the limit is {most_pixels:,}. Resize it.")
        if image.mode == "F":
            raise Error(f"{name} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
        image.load()  # which turns a TIFF by itself
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        self._image = image
        self._turn, self._is_sideways, self._is_reversed = _ORIENTATIONS.get(orientation, _ORIENTATIONS[1])
        self.width, self.height = reversed(image.size) if self._is_sideways else image.size

    def strips(self) -> Iterator[bytes]:
        """Whole rows of RGB, from the top."""
        rows = max(_STRIP_PIXELS // self.width, 1)
        for top in range(0, self.height, rows):
            first, end = top, min(top + rows, self.height)
            if self._is_reversed:
                first, end = self.height - end, self.height - first
            strip = self._image.crop((first, 0, end, self.width) if self._is_sideways else (0, first, self.width, end))
            yield _as_rgb(strip if self._turn is None else strip.transpose(self._turn)).tobytes()


@contextmanager
def open_image(source: Image.Image | BinaryIO, name: str, most_pixels: int = MAX_PIXELS) -> Iterator[UprightImage]:
    """A file is refused by its header, before it is decoded. Its pixels are freed on leaving."""
    Image.init()
    formats = [each for each in FORMATS if each in Image.OPEN]  # an older Pillow has no AVIF
    try:
        if isinstance(source, Image.Image):
            yield UprightImage(source, name, most_pixels)
            return
        with warnings.catch_warnings(action="ignore"), closing(Image.open(source, formats=formats)) as image:
            yield UprightImage(image, name, most_pixels)
    except (Error, MemoryError):
        raise
    except UnidentifiedImageError:
        raise Error(f"{name} is not an image. Give a file in one of these formats: {', '.join(formats)}.") from None
    except Image.DecompressionBombError:
        raise Error(f"{name} has too many pixels; the limit is {MAX_PIXELS:,}. Resize it.") from None
    except Exception as error:  # damaged bytes can make a decoder raise anything
        raise Error(f"{name} is damaged: {error}. Download or save it again.") from None


def _decode(source: Image.Image | BinaryIO, name: str) -> Bitmap:
    with open_image(source, name) as image, io.BytesIO() as rgb:
        rgb.writelines(image.strips())
        return Bitmap(image.width, image.height, rgb.getvalue())


def read_bitmap(source: str | os.PathLike[str] | Image.Image) -> Bitmap:
    if isinstance(source, Image.Image):
        return _decode(source, "an image")
    if not isinstance(source, str | os.PathLike):
        raise Error(f"an image is a {type(source).__name__}. Give a path or a Pillow image.")
    with naming_files(), Path(source).open("rb") as file:
        return _decode(file, os.fspath(source))


def read_image(source: str | os.PathLike[str] | Image.Image) -> Image.Image:
    bitmap = read_bitmap(source)
    return Image.frombytes("RGB", (bitmap.width, bitmap.height), bitmap.rgb)
