"""Every token of a model at once, for the callers that need them all."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[bytes]
    controls: frozenset[int]  # markup or padding, not text to show
    ends: frozenset[int]  # the file's, and those with which its chat template closes a reply
    tokenize: Callable[[bytes], list[int]]  # of plain text
