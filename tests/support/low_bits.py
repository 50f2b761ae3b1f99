"""The file types below four bits that publishers make with an importance matrix."""

import struct

import gguf
import numpy as np

LOW_BIT_MIXES = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s"),
    *("iq3_xxs", "iq3_xs", "iq3_s", "iq3_m"),
)


def save_even_imatrix(file, path):
    """In llama.cpp's older format. All columns of the layers' matrices count alike."""
    tensors = [each for each in gguf.GGUFReader(file).tensors if each.name.startswith("blk.") and len(each.shape) > 1]
    entries = []
    for tensor in (each for each in tensors if each.name.endswith(".weight")):
        name, ones = tensor.name.encode(), np.ones(int(tensor.n_elements) // int(tensor.shape[1]), np.float32)
        entries.append(struct.pack(f"<I{len(name)}sII", len(name), name, 1, len(ones)) + ones.tobytes())
    path.write_bytes(struct.pack("<I", len(entries)) + b"".join(entries))
    return path
