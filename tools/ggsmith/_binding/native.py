"""The ctypes binding of ggsmith.h."""

import contextlib
import ctypes
import functools
import json
import os
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from .._errors import Error

VOCAB_SIZE, TRAINED_CONTEXT, BOS_TOKEN, EOS_TOKEN, ADDS_SPACE, WIDTH = 0, 1, 4, 5, 6, 7
ADD_SPECIAL, PARSE_SPECIAL, PARSE_ESCAPES = 1, 2, 4
TOKEN_CONTROL, TOKEN_END = 1, 2
MAX_THREADS, MAX_SEQUENCES, MAX_PIXELS = 1024, 256, 1 << 26


class ContextOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("length", c_int32),
        ("sequences", c_int32),
        ("threads", c_int32),
        ("placement", c_void_p),
        ("key_type", c_char_p),
        ("value_type", c_char_p),
    )


class PlacementOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("gpu_layers", c_int32), ("device", c_char_p), ("overrides", c_char_p))


class Input(ctypes.Structure):
    _fields_ = (("token", c_int32), ("sequence", c_int32), ("wants_logits", c_bool))


class Bitmap(ctypes.Structure):
    _fields_ = (("width", c_int32), ("height", c_int32), ("rgb", c_char_p))


class ImageShape(ctypes.Structure):
    NAMES = (
        "tokens",
        "columns",
        "rows",
        "tile_columns",
        "tile_rows",
        "overview_width",
        "overview_height",
        "tile_width",
        "tile_height",
    )
    _fields_ = tuple((name, c_int32) for name in NAMES)


class Prompt(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("text", c_char_p),
        ("length", c_size_t),
        ("flags", c_uint32),
        ("images", ctypes.POINTER(Bitmap)),
        ("image_count", c_size_t),
    )


class SamplingOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("repeat_penalty", c_float),
        ("repeat_last_n", c_int32),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("temperature", c_float),
        ("seed", c_uint64),
    )


# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gs_version": (c_char_p,),
    "gs_error": (c_char_p,),
    "gs_variant": (c_char_p,),
    "gs_default_threads": (c_int32,),
    "gs_describe_system": (c_void_p,),
    "gs_describe_file": (c_void_p, c_char_p),
    "gs_describe_plan": (c_void_p, c_void_p),
    "gs_free": (None, c_void_p),
    "gs_model_open": (c_void_p, c_char_p),
    "gs_model_close": (None, c_void_p),
    "gs_model_property": (c_int64, c_void_p, c_int32),
    "gs_model_string": (c_void_p, c_void_p, c_char_p, c_void_p),
    "gs_tokenize": (c_int64, c_void_p, c_char_p, c_size_t, c_uint32, c_void_p, c_size_t),
    "gs_token_bytes": (c_void_p, c_void_p, c_int32, c_void_p),
    "gs_token_flags": (c_uint32, c_void_p, c_int32),
    "gs_place": (c_void_p, c_void_p, c_void_p, c_void_p),
    "gs_placement_free": (None, c_void_p),
    "gs_context_create": (c_void_p, c_void_p, c_void_p),
    "gs_context_free": (None, c_void_p),
    "gs_context_length": (c_int32, c_void_p),
    "gs_context_device": (c_char_p, c_void_p),
    "gs_context_warning": (c_char_p, c_void_p),
    "gs_eval": (c_bool, c_void_p, c_void_p, c_size_t, c_void_p),
    "gs_truncate": (c_bool, c_void_p, c_int32, c_int32),
    "gs_projector_open": (c_void_p, c_void_p, c_char_p),
    "gs_projector_close": (None, c_void_p),
    "gs_measure_image": (c_bool, c_void_p, c_int32, c_int32, c_void_p),
    "gs_prepare_image": (c_bool, c_void_p, c_void_p, c_void_p),
    "gs_encode_image": (c_bool, c_void_p, c_void_p, c_void_p, c_void_p),
    "gs_tokenize_prompt": (c_int64, c_void_p, c_void_p, c_void_p, c_size_t),
    "gs_eval_prompt_part": (c_bool, c_void_p, c_void_p, c_int32, c_void_p, c_size_t, c_size_t, c_size_t, c_void_p),
    "gs_sample": (c_int32, c_void_p, c_void_p, c_int32, c_void_p, c_size_t),
    "gs_quantize_weighted": (c_bool, c_int32, c_void_p, c_size_t, c_int32, c_void_p, c_void_p, c_size_t),
    "gs_round_onto": (c_bool, c_int32, c_void_p, c_size_t, c_void_p),
}


def engine_folder() -> Path:
    """An installed package carries the engine. An editable one uses its checkout's build."""
    package = Path(__file__).resolve().parents[1]
    return package / "_engine" if (package / "_engine").is_dir() else package.parents[1] / "build"


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(engine_folder() / "lib/libggsmith.so"))
    except OSError as error:
        raise Error(f"{error}. Install ggsmith again, or run `scons` in its checkout.") from None
    # SYCL's runtime may need a newer C++ library than the system's, which NumPy would load first.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(engine_folder() / "lib/libggsmith-sycl.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def last_error() -> str:
    return os.fsdecode(library().gs_error())


_Result = TypeVar("_Result")


def checked(result: _Result | None) -> _Result:
    """Raises the library's message if a call returned NULL, false or -1."""
    if result is None or result is False or result == -1:
        raise Error(last_error())
    return result


def whole(what: str, value: int, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    """ctypes would wrap a number that does not fit, with no error."""
    if not lowest <= value <= highest:
        raise Error(f"{what} is {value}; it must be from {lowest} to {highest}.")
    return value


def thread_count(given: int | None) -> int:
    return whole("the number of threads", given or library().gs_default_threads(), 1, MAX_THREADS)


def take_json(address: int | None) -> dict[str, Any]:
    text = ctypes.string_at(checked(address))
    library().gs_free(address)
    return dict(json.loads(text))


def info() -> dict[str, Any]:
    """This CPU, the variants that are present and the chosen one, and the devices."""
    return take_json(library().gs_describe_system())


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A GGUF file's metadata and tensors, whether or not the engine can run it."""
    return take_json(library().gs_describe_file(os.fsencode(path)))
