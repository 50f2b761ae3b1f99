"""Integers of up to 8 bits, packed into 32-bit words with no gaps."""

import numpy as np

from ..tensor import Array, Stored, groups_in


def unpack(words: Array, bits: int) -> Array:
    """Each row is a stream of values, lowest bit first. Eight of them fill `bits` bytes. Zeros follow the last."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if missing := -stream.shape[1] % bits:
        stream = np.pad(stream, ((0, 0), (0, missing)))
    octets = np.zeros((len(words), stream.shape[1] // bits, 8), np.uint8)
    octets[..., :bits] = stream.reshape(len(words), -1, bits)
    values = (octets.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8)
    return np.asarray(values & ((1 << bits) - 1)).reshape(len(words), -1)


def words_for(count: int, bits: int) -> int:
    return groups_in(count * bits, 32)


def unpack_down(words: Stored, bits: int, first: int, count: int) -> Array:
    """Some rows of a matrix that is packed across its rows. `first` is a multiple of 32."""
    return unpack(words.read(words_for(first, bits), words_for(count, bits)).T, bits).T[:count]
