"""Picks tokens from logits."""

import secrets
from array import array
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from .._binding.arrays import Floats, SamplingOptions, new_floats, sample
from .._binding.handles import ModelHandle
from .._binding.header import HEADER
from .._errors import whole


class _UnsetInt(int):
    """It reads as llama.cpp's default, and gives way to a file's. An equal number that a caller chose does not."""


class _UnsetFloat(float):
    """The same."""


_DEFAULTS: dict[str, Any] = {
    name: _UnsetInt(value) if isinstance(value, int) else _UnsetFloat(value)
    for name, value in HEADER.defaults("gs_sampling").items()
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is picked. The stages run in this order.

    A setting that is left out is the one that the model's file recommends, or else llama.cpp's default.
    """

    repeat_penalty: float = _DEFAULTS["repeat_penalty"]  # 1 is off
    repeat_last_n: int = _DEFAULTS["repeat_last_n"]  # how far back the penalty looks; -1 is everything
    top_k: int = _DEFAULTS["top_k"]  # 0 is off
    top_p: float = _DEFAULTS["top_p"]  # 1 is off
    min_p: float = _DEFAULTS["min_p"]  # 0 is off
    temperature: float = _DEFAULTS["temperature"]  # 0 is greedy
    seed: int | None = None  # None is random


def completed(given: Sampling, model: ModelHandle, fallbacks: Sampling | None = None) -> Sampling:
    """What was left out comes from the model's file, and after that from `fallbacks`."""
    unset = (name for name, value in vars(given).items() if isinstance(value, _UnsetInt | _UnsetFloat))
    return replace(given, **model.sampling({name: getattr(fallbacks or given, name) for name in unset}))


def check_ranges(sampling: Sampling) -> None:
    """The engine knows them, and refuses as it picks."""
    Sampler(sampling, (), None).pick(new_floats(1))


def native_options(sampling: Sampling) -> SamplingOptions:
    whole("top-k", sampling.top_k)
    whole("repeat-last-n", sampling.repeat_last_n, -1)
    seed = secrets.randbits(63) if sampling.seed is None else whole("the seed", sampling.seed, 0, 2**64 - 1)
    return SamplingOptions(**asdict(sampling) | {"seed": seed})


class TokenFilter(Protocol):
    """Where one reply stands in what it is held to."""

    def fork(self) -> "TokenFilter": ...

    def restrict(self, logits: Floats) -> None: ...

    def accept(self, token: int) -> None: ...

    @property
    def is_complete(self) -> bool: ...


class Sampler:
    """Picks the tokens of one reply."""

    def __init__(self, sampling: Sampling, prompt_keys: Iterable[int], constraint: TokenFilter | None) -> None:
        self.constraint = constraint
        self._options = native_options(sampling)
        self._history = array("i", (key for key in prompt_keys if key >= 0))

    def pick(self, logits: Floats) -> int:
        """A grammar changes the logits."""
        if self.constraint:
            self.constraint.restrict(logits)
        token = sample(self._options, logits, self._history)
        if self.constraint:
            self.constraint.accept(token)
        self._history.append(token)
        return token
