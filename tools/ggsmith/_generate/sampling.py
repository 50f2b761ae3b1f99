import ctypes
import secrets
from array import array
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from .._binding import native as _native

if TYPE_CHECKING:
    from .grammar import Constraint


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


class Sampler:
    """Picks the tokens of one reply."""

    def __init__(self, sampling: Sampling, prompt_keys: Iterable[int], constraint: "Constraint | None") -> None:
        self._options, self.constraint = native_options(sampling), constraint
        self._history = array("i", (key for key in prompt_keys if key >= 0))

    def pick(self, logits: Any) -> int:
        """The logits are a buffer of floats, which a grammar changes."""
        if self.constraint:
            self.constraint.restrict(logits)
        row = (ctypes.c_float * len(logits)).from_buffer(logits)
        token: int = _native.checked(
            _native.library().gs_sample(ctypes.byref(self._options), row, len(row), *self._history.buffer_info())
        )
        if self.constraint:
            self.constraint.accept(token)
        self._history.append(token)
        return token
