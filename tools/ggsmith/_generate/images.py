"""Decodes pictures into upright RGB, as transformers does before a processor."""

import os
import warnings
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageOps, UnidentifiedImageError

from .._binding.header import HEADER
from .._errors import Error, naming_files

MAX_PIXELS = HEADER.constant("GS_MAX_PIXELS")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs a program


def _as_rgb(image: Image.Image, name: str, most_pixels: int) -> Image.Image:
    if not 0 < image.width * image.height <= most_pixels:
        raise Error(f"{name} has {image.width} x {image.height} pixels; the limit is {most_pixels:,}. Resize it.")
    if image.mode == "F":
        raise Error(f"{name} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: str | os.PathLike[str] | Image.Image) -> Image.Image:
    if isinstance(source, Image.Image):
        return decode_image(source, "an image")
    if not isinstance(source, str | os.PathLike):
        raise Error(f"an image is a {type(source).__name__}. Give a path or a Pillow image.")
    with naming_files(), Path(source).open("rb") as file:
        return decode_image(file, os.fspath(source))


def decode_image(source: Image.Image | BinaryIO, name: str, most_pixels: int = MAX_PIXELS) -> Image.Image:
    """A file is refused by its header, before it is decoded."""
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source, name, most_pixels)
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=FORMATS) as image:
            return _as_rgb(image, name, most_pixels)
    except Error:
        raise
    except UnidentifiedImageError:
        raise Error(f"{name} is not an image. Give a file in one of these formats: {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise Error(f"{name} has too many pixels; the limit is {MAX_PIXELS:,}. Resize it.") from None
    except Exception as error:  # damaged bytes can make a decoder raise anything
        raise Error(f"{name} is damaged: {error}. Download or save it again.") from None
