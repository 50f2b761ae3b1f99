"""Decodes pictures into upright RGB, as transformers does before a processor."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageOps, UnidentifiedImageError

from ._errors import Error, naming_files

if TYPE_CHECKING:
    from ._prompts import ImageSource

MAX_PIXELS = 1 << 26  # GS_MAX_PIXELS
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs a program


def _as_rgb(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise Error(f"{name} has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}. Resize it.")
    if image.mode == "F":
        raise Error(f"{name} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: "ImageSource") -> Image.Image:
    """A file is refused by its header, before it is decoded."""
    if not isinstance(source, Image.Image | str | os.PathLike):
        raise Error(f"an image is a {type(source).__name__}. Give a path or a Pillow image.")
    name = "an image" if isinstance(source, Image.Image) else os.fspath(source)
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source, name)
        with naming_files():
            file = Path(source).open("rb")  # noqa: SIM115 - only the opening's errors are the file system's
        with file, warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as image:
            return _as_rgb(image, name)
    except Error:
        raise
    except UnidentifiedImageError:
        raise Error(f"{name} is not an image. Give a file in one of these formats: {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise Error(f"{name} has too many pixels; the limit is {MAX_PIXELS:,}. Resize it.") from None
    except Exception as error:  # damaged bytes can make a decoder raise anything
        raise Error(f"{name} is damaged: {error}. Download or save it again.") from None
