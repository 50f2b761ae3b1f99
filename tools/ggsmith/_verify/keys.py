"""Compares the keys that describe the model, by what they mean: converters leave out different defaults."""

import math
from collections.abc import Mapping
from typing import Any

from .._convert.families.common.windows import PATTERN_KEY, WINDOW_KEY
from .._convert.source_model import Checkpoint
from .findings import Findings

_SHOWN_BY_TENSORS = ("vocab_size", "feed_forward_length", "expert_feed_forward_length")
_SHOWN_BY_PROJECTOR_TENSORS = ("clip.vision.feed_forward_length", "clip.vision.projection_dim")


def _are_same(got: Any, want: Any) -> bool:
    if isinstance(got, list) and isinstance(want, list):
        return len(got) == len(want) and all(map(_are_same, got, want))
    if isinstance(got, int) and isinstance(want, int):
        return got == want
    are_numbers = isinstance(got, int | float) and isinstance(want, int | float)
    return math.isclose(got, want, rel_tol=2e-7) if are_numbers else bool(got == want)  # one rounding to 32 bits


def _shown(value: Any) -> str:
    return "absent" if value is None else f"{value:.8g}" if isinstance(value, float) else f"{value}"[:200]


def check_keys(metadata: Mapping[str, Any], checkpoint: Checkpoint, findings: Findings) -> None:
    decoder = checkpoint.decoder
    name = decoder.family.architecture
    got, want = decoder.meaning_of(metadata), decoder.meaning_of(decoder.metadata_with(checkpoint.weights))
    if want[WINDOW_KEY] and not got[WINDOW_KEY] and not decoder.family.llama_cpp_has_window:
        findings.notes.append(f"the file has no sliding window, so it is right only up to {want[WINDOW_KEY]} tokens")
        del want[WINDOW_KEY], want[PATTERN_KEY], got[WINDOW_KEY], got[PATTERN_KEY]
    for key in want:
        if key not in _SHOWN_BY_TENSORS and not _are_same(got.get(key), want[key]):
            message = f"the key {name}.{key} is {_shown(got.get(key))}, and should be {_shown(want[key])}"
            findings.add(message, is_fault=key != "context_length")
    for key in sorted(got.keys() - want.keys() - set(_SHOWN_BY_TENSORS)):
        findings.notes.append(f"the key {name}.{key} was not compared with anything")


def check_projector_keys(metadata: Mapping[str, Any], checkpoint: Checkpoint, findings: Findings) -> None:
    """An absent key of the processor's has a default, which the pixel values then test."""
    family = checkpoint.vision
    assert family
    got, want = family.meaning_of(metadata), family.meaning_of(checkpoint.projector.metadata)
    for key, value in want.items():
        if key in _SHOWN_BY_PROJECTOR_TENSORS or key.startswith("clip.has_"):
            continue
        if key not in got and family.may_lack(key):
            continue
        if not _are_same(got.get(key), value):
            findings.add(f"the projector's key {key} is {_shown(got.get(key))}, and should be {_shown(value)}")
