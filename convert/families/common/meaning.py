"""What a file's keys mean. Converters leave out different defaults, and spell some settings in two ways."""

from collections.abc import Mapping
from typing import Any

from .family import Family
from .sizes import Sizes
from .windows import PATTERN_KEY, WINDOW_KEY, all_but_every

MTP_KEY = "nextn_predict_layers"
_ORIGINAL_CONTEXT_KEY = "rope.scaling.original_context_length"


def _assumed_everywhere(sizes: Sizes) -> dict[str, Any]:
    """None stands for a feature that is off."""
    return {
        "expert_count": None,
        "expert_used_count": None,
        "final_logit_softcapping": None,
        "attention.scale": None,
        WINDOW_KEY: None,
        PATTERN_KEY: None,
        "attention.key_length": sizes.width // sizes.heads,
        "attention.value_length": sizes.width // sizes.heads,
        "attention.head_count_kv": sizes.heads,
        "attention.causal": True,
        "rope.dimension_count": sizes.head,
        "rope.freq_base": 1e4,
        "rope.freq_base_swa": 1e4,
        "rope.scaling.attn_factor": 1,
        "rope.scaling.yarn_beta_fast": 32,
        "rope.scaling.yarn_beta_slow": 1,
    }


def _settle_rope_scaling(keys: dict[str, Any], uses_original_context: bool) -> None:
    older_factor = keys.pop("rope.scale_linear", 1)
    keys.setdefault("rope.scaling.factor", older_factor)
    kind = keys.get("rope.scaling.type")
    if kind == "none":
        keys["rope.scaling.factor"] = 1
    keys["rope.scaling.type"] = None if kind in ("none", "linear", "longrope") else kind  # those show in other ways
    keys.setdefault(_ORIGINAL_CONTEXT_KEY, keys.get("context_length"))
    if not uses_original_context:
        keys[_ORIGINAL_CONTEXT_KEY] = None


def _settle_window(keys: dict[str, Any], sizes: Sizes) -> None:
    window, pattern = keys[WINDOW_KEY], keys[PATTERN_KEY]
    if not isinstance(window, int) or window >= sizes.context:
        keys[WINDOW_KEY] = keys[PATTERN_KEY] = None
    elif isinstance(pattern, int):
        keys[PATTERN_KEY] = all_but_every(pattern, sizes.layers)


def _settle_mtp(keys: dict[str, Any]) -> None:
    """A file may have the layers for multi-token prediction or not. Its tensors show whether it has as many."""
    layers, extra = keys.get("block_count"), keys.pop(MTP_KEY, 0)
    if isinstance(layers, int) and isinstance(extra, int):
        keys["block_count"] = layers - extra
        for key in ("attention.head_count_kv", "feed_forward_length"):
            if isinstance(keys.get(key), list):
                keys[key] = keys[key][: layers - extra]


def meaning_of(metadata: Mapping[str, Any], family: Family, sizes: Sizes, ours: Mapping[str, Any]) -> dict[str, Any]:
    """The model's keys without the architecture in front, with the absent ones filled in, and in one spelling.
    `ours` is the metadata that we write for the same model."""
    prefix = f"{family.architecture}."
    keys = _assumed_everywhere(sizes) | family.assumed(sizes)
    given = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key, value in given.items():
        is_switch = isinstance(keys.get(key), bool)
        if value or is_switch:  # a number that is 0 counts as absent
            keys[key] = value
    _settle_rope_scaling(keys, ours.get(f"{prefix}rope.scaling.type") in ("yarn", "longrope"))
    _settle_window(keys, sizes)
    _settle_mtp(keys)
    family.settle(keys, sizes)
    return keys
