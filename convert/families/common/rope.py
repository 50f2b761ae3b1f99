"""RoPE settings, in the layouts of transformers 4 and 5."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...checkpoint.config import Config
from ...checkpoint.tensor import Array, Weights, computed
from ...gguf.writer import Metadata
from .sizes import MAX_CONTEXT, Sizes

PLAIN_ROPE_TYPES = ("default", "linear", "yarn")  # for a family in which llama.cpp reads no rope_freqs
Scaling = tuple[Metadata, dict[str, Array]]  # keys under rope.scaling, and vectors that divide the frequencies

_YARN_RAMP: dict[str, Any] = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}  # the default, and llama.cpp's only one


@dataclass(frozen=True)
class _Rope:
    settings: Config
    base: float
    pairs: int
    context: int
    original: int  # the context before scaling
    takes_divisors: bool  # whether llama.cpp reads rope_freqs in this family
    has_beta_keys: bool  # whether to write the ends of another ramp as keys

    def factor(self) -> float:
        return self.settings.real("factor", self.context / self.original)


def _blend(kept: Array, factor: float) -> dict[str, Array]:
    return {"rope_freqs": 1 / (kept + (1 - kept) / factor)}


def _llama3(rope: _Rope) -> Scaling:
    """Pairs that turn often in the original context keep their speed, slow ones get `factor`, the rest a blend."""
    factor, low, high = map(rope.settings.real, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise rope.settings.refusal("high_freq_factor", f"Set it to at least low_freq_factor, {low:g}.")
    turns = rope.original * rope.base ** -(np.arange(rope.pairs) / rope.pairs) / (2 * np.pi)
    return {}, _blend(np.clip((turns - low) / max(high - low, 1e-30), 0, 1), factor)


def _yarn_kept(rope: _Rope, beta_fast: float, beta_slow: float, truncate: bool) -> Array:
    """The ramp runs between the pairs that turn `beta_fast` and `beta_slow` times in the original context."""

    def pair_that_turns(times: float) -> float:
        return rope.pairs * math.log(rope.original / (2 * math.pi * times), rope.base)

    first, last = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * rope.pairs - 1)
    return np.asarray(1 - np.clip((np.arange(rope.pairs) - first) / (last - first or 0.001), 0, 1))


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: _Rope) -> Scaling:
    settings, factor = rope.settings, rope.factor()
    if rope.base <= 1:
        raise settings.refusal("rope_theta", "Set it to more than 1.")

    magnitude = partial(yarn_magnitude, factor)
    has_weights = settings.get("mscale") and settings.get("mscale_all_dim")
    usual = (
        magnitude(settings.real("mscale")) / magnitude(settings.real("mscale_all_dim")) if has_weights else magnitude()
    )
    wanted = settings.real("attention_factor", usual)
    fast = settings.real("beta_fast") if settings.get("beta_fast") else _YARN_RAMP["beta_fast"]
    slow = settings.real("beta_slow") if settings.get("beta_slow") else _YARN_RAMP["beta_slow"]
    kept = _yarn_kept(rope, fast, slow, truncate := settings.flag("truncate", True))
    is_usual = np.array_equal(kept, _yarn_kept(rope, **_YARN_RAMP))
    if is_usual or (rope.has_beta_keys and truncate):
        keys: Metadata = {"type": "yarn", "factor": factor, "original_context_length": rope.original}
        if not is_usual:
            keys |= {"yarn_beta_fast": float(fast), "yarn_beta_slow": float(slow)}
        if wanted != magnitude():
            keys["attn_factor"] = wanted / magnitude()
        return keys, {}
    if rope.takes_divisors:
        return {"attn_factor": wanted}, _blend(kept, factor)
    unusual = [name for name, usual in _YARN_RAMP.items() if settings.get(name, usual) != usual]
    name = unusual[-1 if rope.has_beta_keys else 0]
    raise settings.refusal(name, "GGUF cannot express that in this family. Use a model with YaRN's default.")


def _longrope(rope: _Rope) -> Scaling:
    usual = math.sqrt(1 + math.log(max(rope.factor(), 1), max(rope.original, 2)))
    keys: Metadata = {"type": "longrope", "original_context_length": rope.original}
    divisors = {
        "rope_factors_long": np.array(rope.settings.reals("long_factor", rope.pairs)),
        "rope_factors_short": np.array(rope.settings.reals("short_factor", rope.pairs)),
    }
    return keys | {"attn_factor": rope.settings.real("attention_factor", usual)}, divisors


_SCALINGS: dict[str, Callable[[_Rope], Scaling]] = {
    "default": lambda rope: ({}, {}),
    "linear": lambda rope: ({"type": "linear", "factor": rope.settings.real("factor")}, {}),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_settings(config: Config) -> Config:
    """One section, with what the older layout keeps beside it."""
    own = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters").fields
    beside = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    winning = {"original_max_position_embeddings": config.get("original_max_position_embeddings")}
    given = (item for fields in (beside, own, winning) for item in fields.items() if item[1] is not None)
    return Config(config.path, dict(given))


def layer_rope_settings(config: Config, layer_type: str, usual_base: Any) -> Config:
    """For a family whose rope_parameters go by the type of layer. The older rope_scaling is for the full ones."""
    fields = {"rope_theta": usual_base} | config.section("rope_parameters").section(layer_type).fields
    return Config(
        config.path, fields | (config.section("rope_scaling").fields if layer_type == "full_attention" else {})
    )


def kind_field(settings: Config) -> str:
    return "rope_type" if settings.get("rope_type") is not None else "type"


def describe_rope(
    sizes: Sizes,
    kinds: Collection[str] = tuple(_SCALINGS),
    settings: Config | None = None,
    may_be_partial: bool = False,
    has_beta_keys: bool = False,
) -> tuple[Metadata, Weights]:
    """`kinds` are the scalings that llama.cpp has for the family."""
    settings = settings or rope_settings(sizes.config)
    share = settings.real("partial_rotary_factor", 1, highest=1)
    if share != 1 and not may_be_partial:
        if settings.get(kind_field(settings), "default") != "default":  # transformers fails on such a model
            raise settings.refusal("partial_rotary_factor", "Use a model that rotates whole heads.")
        share = 1  # plain RoPE in these families does not read it
    rotated = int(sizes.head * share)
    if rotated % 2 or not rotated:
        raise sizes.config.refusal("head_dim", f"{rotated} values of a head cannot be rotated; make it an even number.")
    if (kind := settings.get(kind_field(settings), "default")) not in kinds:
        raise settings.refusal(
            kind_field(settings), f"Use a model with RoPE of one of these types: {', '.join(kinds)}."
        )
    original = settings.count("original_max_position_embeddings", MAX_CONTEXT, sizes.context)
    rope = _Rope(
        settings, settings.real("rope_theta"), rotated // 2, sizes.context, original, "llama3" in kinds, has_beta_keys
    )
    scaling, divisors = _SCALINGS[kind](rope)
    keys: Metadata = {"rope.dimension_count": rotated, "rope.freq_base": rope.base}
    tensors = {
        f"{name}.weight": computed("the RoPE scaling", settings.path, values) for name, values in divisors.items()
    }
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}, tensors
