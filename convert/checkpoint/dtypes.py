"""The types of stored values, by their names in safetensors and in torch."""

import ml_dtypes
import numpy as np

_NAMES = (  # safetensors', torch's and numpy's, and that of torch's storage class
    ("F64", "float64", "Double"),
    ("F32", "float32", "Float"),
    ("F16", "float16", "Half"),
    ("BF16", "bfloat16", "BFloat16"),
    ("F8_E4M3", "float8_e4m3fn", None),
    ("F8_E5M2", "float8_e5m2", None),
    ("F8_E8M0", "float8_e8m0fnu", None),
    ("I64", "int64", "Long"),
    ("I32", "int32", "Int"),
    ("I16", "int16", "Short"),
    ("I8", "int8", "Char"),
    ("U8", "uint8", "Byte"),
    ("BOOL", "bool", "Bool"),
)

IN_SAFETENSORS = {short: np.dtype(getattr(ml_dtypes, name, name)) for short, name, _ in _NAMES}
IN_TORCH = {name: IN_SAFETENSORS[short] for short, name, _ in _NAMES}
IN_TORCH |= {f"{storage}Storage": IN_SAFETENSORS[short] for short, _, storage in _NAMES if storage}
FP8 = (IN_SAFETENSORS["F8_E4M3"], IN_SAFETENSORS["F8_E5M2"])
