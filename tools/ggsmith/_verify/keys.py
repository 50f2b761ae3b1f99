"""Compares the keys that describe the model, by what they mean: converters leave out different defaults."""

import math
import re
from collections.abc import Mapping
from typing import Any

from .._convert.families.decoder import Decoder
from .._convert.families.gemma import GEMMA3, USUAL_PERIOD
from .findings import Findings

_WINDOW, _PATTERN, _ORIGINAL = (
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "rope.scaling.original_context_length",
)
_ABSENT_IS_NONE = ("expert_count", "expert_used_count", "final_logit_softcapping", "attention.scale")
_SHOWN_BY_TENSORS = ("vocab_size", "feed_forward_length", "expert_feed_forward_length")


def _meaning(metadata: Mapping[str, Any], decoder: Decoder) -> dict[str, Any]:
    prefix, sizes = f"{decoder.family.architecture}.", decoder.sizes
    given = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix) and value}
    keys: dict[str, Any] = dict.fromkeys((*_ABSENT_IS_NONE, _WINDOW))
    keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), sizes.width // sizes.heads)
    keys |= {"attention.head_count_kv": sizes.heads, "rope.dimension_count": sizes.head, "attention.causal": True}
    keys |= {"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4, "rope.scaling.attn_factor": 1}
    keys |= {"rope.scaling.factor": given.pop("rope.scale_linear", 1), _ORIGINAL: given.get("context_length")}
    keys |= {_PATTERN: USUAL_PERIOD if decoder.family is GEMMA3 else None} | given
    keys["attention.causal"] = metadata.get(f"{prefix}attention.causal", True)
    if (kind := keys.get("rope.scaling.type")) == "none":
        keys["rope.scaling.factor"] = 1
    keys["rope.scaling.type"] = None if kind in ("none", "linear", "longrope") else kind
    if decoder.metadata.get(f"{prefix}rope.scaling.type") not in ("yarn", "longrope"):
        keys[_ORIGINAL] = None
    if not isinstance(keys[_WINDOW], int) or keys[_WINDOW] >= sizes.context:
        keys[_WINDOW] = keys[_PATTERN] = None
    elif isinstance(period := keys[_PATTERN], int):
        keys[_PATTERN] = [(layer + 1) % period > 0 for layer in range(sizes.layers)]
    return keys


def _are_same(got: Any, want: Any) -> bool:
    if isinstance(got, list) and isinstance(want, list):
        return len(got) == len(want) and all(map(_are_same, got, want))
    are_numbers = isinstance(got, int | float) and isinstance(want, int | float)
    return math.isclose(got, want, rel_tol=2e-7) if are_numbers else bool(got == want)  # one rounding to 32 bits


def _shown(value: Any) -> str:
    return "absent" if value is None else f"{value:.8g}" if isinstance(value, float) else f"{value}"[:200]


def check_keys(metadata: Mapping[str, Any], decoder: Decoder, findings: Findings) -> None:
    name = decoder.family.architecture
    got, want = _meaning(metadata, decoder), _meaning(decoder.metadata, decoder)
    if want[_WINDOW] and not got[_WINDOW] and decoder.family is not GEMMA3:  # llama.cpp would not use it
        findings.notes.append(f"the file has no sliding window, so it is right only up to {want[_WINDOW]} tokens")
        del want[_WINDOW], want[_PATTERN], got[_WINDOW], got[_PATTERN]
    for key in want:
        if key not in _SHOWN_BY_TENSORS and not _are_same(got.get(key), want[key]):
            message = f"the key {name}.{key} is {_shown(got.get(key))}, and should be {_shown(want[key])}"
            findings.add(message, is_fault=key != "context_length")
    for key in sorted(got.keys() - want.keys() - set(_SHOWN_BY_TENSORS)):
        findings.notes.append(f"the key {name}.{key} was not compared with anything")


def _projector_meaning(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = {"clip.use_gelu": False, "clip.use_silu": False, "clip.minicpmv_query_num": 64} | dict(metadata)
    if isinstance(depth := keys.get("clip.vision.block_count"), int) and keys.get("clip.projector_type") == "mlp":
        del keys["clip.vision.block_count"]
        keys.setdefault("clip.vision.feature_layer", [depth - 1])
    if str(keys.get("clip.projector_type")).startswith("qwen"):  # whose pictures have any size
        keys.pop("clip.vision.image_size", None)
    return keys


def check_projector_keys(metadata: Mapping[str, Any], wanted: Mapping[str, Any], findings: Findings) -> None:
    """An absent key of the processor's has a default, which the pixel values then test."""
    got, want = _projector_meaning(metadata), _projector_meaning(wanted)
    for key, value in want.items():
        is_optional = key not in got and re.search(r"ggsmith|_pixels$|preproc|merge_type", key)
        if not (
            is_optional or re.search(r"has_|feed_forward_length|projection_dim", key) or _are_same(got.get(key), value)
        ):
            findings.add(f"the projector's key {key} is {_shown(got.get(key))}, and should be {_shown(value)}")
