import ctypes
import secrets
from dataclasses import asdict, dataclass

from . import _native


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is picked. The stages run in this order, with llama.cpp's defaults."""

    repeat_penalty: float = 1.0  # 1 is off
    repeat_last_n: int = 64  # how far back the penalty looks; -1 is everything
    top_k: int = 40  # 0 is off
    top_p: float = 0.95  # 1 is off
    min_p: float = 0.05  # 0 is off
    temperature: float = 0.8  # 0 is greedy
    seed: int | None = None  # None is random


def native_options(sampling: Sampling) -> _native.SamplingOptions:
    _native.whole("top-k", sampling.top_k)
    _native.whole("repeat-last-n", sampling.repeat_last_n, -1)
    seed = secrets.randbits(63) if sampling.seed is None else _native.whole("the seed", sampling.seed, 0, 2**64 - 1)
    return _native.SamplingOptions(ctypes.sizeof(_native.SamplingOptions), **asdict(sampling) | {"seed": seed})
