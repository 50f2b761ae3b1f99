"""Which type each tensor gets in a file of a given type. The choices are llama-quantize's."""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from ..._errors import Error

FLOATS = (Type.F32, Type.F16, Type.BF16)
QUANTIZED = (  # from the smallest up
    *(Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.MXFP4, Type.IQ4_NL, Type.Q4_0, Type.Q4_K),
    *(Type.Q4_1, Type.Q5_0, Type.Q5_K, Type.Q5_1, Type.Q6_K, Type.Q8_0),
)
PER_LAYER_TABLE = "per_layer_token_embd.weight"
# For rows that are not whole blocks of 256. What then is not whole blocks of 32 stays F16.
_FALLBACKS = {Type.Q2_K: Type.Q4_0, Type.Q3_K: Type.Q4_0, Type.IQ4_XS: Type.IQ4_NL}
_FALLBACKS |= {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
# Weights of two or more dimensions that stay as they are: they are small, or an engine takes them only as floats.
_KEPT = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|altup|laurel|per_layer_model_proj"
    r"|(^|\.)position_embd\.|^token_types\.|^cls\.|attn_rel_b\.weight|ssm_conv1d|shortconv\.conv\.weight"
    r"|ple_conv1d|indexer\.[qk]_proj\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
)
_EXPERTS = re.compile(r"_(ch)?exps\.")
# The parts of a layer that a mix may have a rule for. A joined matrix counts as the values that it holds.
_PARTS = {
    "attn_v": re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight"),
    "attn_k": re.compile(r"attn_k\.weight"),
    "attn_output": re.compile(r"attn_output\.weight"),
    "ffn_down": re.compile(r"ffn_down"),
}


def output_matrix(names: Container[str]) -> str:
    """A model without its own uses the embedding."""
    return "output.weight" if "output.weight" in names else "token_embd.weight"


def is_matrix(name: str, shape: Sequence[int]) -> bool:
    """Whether a file's type applies to this tensor, in any architecture."""
    return name.endswith("weight") and math.prod(shape[:-1]) > 1 and not _KEPT.search(name)


def _part_of(name: str) -> str | None:
    return next((part for part, pattern in _PARTS.items() if pattern.search(name)), None)


def _layer_of(name: str) -> int:
    found = re.match(r"blk\.(\d+)\.", name)
    return int(found[1]) if found else -1


def fits(type_: Type, row_size: int) -> bool:
    return row_size % GGML_QUANT_SIZES[type_][0] == 0


def fitted(type_: Type, row_size: int) -> Type:
    return next(choice for choice in (type_, _FALLBACKS.get(type_, Type.F16), Type.F16) if fits(choice, row_size))


@dataclass(frozen=True)
class Place:
    """What a mix knows of a matrix's layer and model."""

    layer: int  # of `layers`. In a hybrid, both may count only the layers that have such a matrix
    layers: int
    is_70b: bool
    heads_per_kv_head: int
    experts: int
    has_importance: bool

    @classmethod
    def of_model(cls, metadata: Mapping[str, Any], has_importance: bool) -> Self:
        def count(key: str, default: int) -> int:
            value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
            value = value[0] if value and isinstance(value, list) else value  # one for each layer
            return value if isinstance(value, int) and value > 0 else default

        heads = count("attention.head_count", 1)
        group = heads // count("attention.head_count_kv", heads)
        layers = count("block_count", 1)
        return cls(0, layers, layers == 80 and group > 1, group, count("expert_count", 0), has_importance)

    def of_each(self, part: str, names: Sequence[str]) -> dict[str, Self]:
        """The places of all of a model's matrices of one part."""
        if part == "ffn_down" and self.experts > 1:  # a layer may then have several
            return {name: replace(self, layer=_layer_of(name)) for name in names}
        ordered = sorted(names, key=lambda name: (_layer_of(name), name))
        layers = len(names) if part == "attn_v" else self.layers
        return {name: replace(self, layer=index, layers=layers) for index, name in enumerate(ordered)}

    @property
    def is_early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def is_favoured(self) -> bool:
        """The outer eighths of the layers, and each third between."""
        return self.is_early or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2


Rule = Callable[[Place], Type | None]  # None leaves the usual type


def _raised(type_: Type, where: Callable[[Place], bool] = lambda place: True, otherwise: Type | None = None) -> Rule:
    return lambda place: type_ if where(place) else otherwise


@dataclass(frozen=True)
class Mix:
    file_type: LlamaFileType
    usual: Type
    rules: Mapping[str, Rule] = field(default_factory=dict)

    def _in_layer(self, part: str, place: Place) -> Type:
        if place.experts == 8 and part in ("attn_k", "attn_v"):  # Mixtral, where attention is a small share
            return Type.Q8_0
        if place.experts == 8 and part == "attn_output":
            is_small = self.usual in (Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.IQ4_NL, Type.IQ4_XS)
            return Type.Q5_K if is_small and self.file_type != LlamaFileType.MOSTLY_Q3_K_L else self.usual
        wanted = (self.rules[part](place) if part in self.rules else None) or self.usual
        if part == "attn_v" and place.is_70b and wanted in (Type.Q3_K, Type.Q4_K):  # where it is a small share
            return Type.Q5_K
        return wanted

    def types_of(self, matrices: Sequence[str], model: Place) -> dict[str, Type]:
        """Before any fallback for the rows' length."""
        types = dict.fromkeys(matrices, self.usual)
        if self.usual in FLOATS:
            return types
        if self.usual == Type.MXFP4:  # which is only for experts
            return {name: self.usual if _EXPERTS.search(name) else Type.Q8_0 for name in matrices}
        for part in _PARTS:
            places = model.of_each(part, [name for name in matrices if _part_of(name) == part])
            types |= {name: self._in_layer(part, place) for name, place in places.items()}
        if self.usual != Type.Q8_0 and (output := output_matrix(matrices)) in types:
            types[output] = Type.Q6_K
            if output == "token_embd.weight" and PER_LAYER_TABLE in types:  # it goes with the embedding
                types[PER_LAYER_TABLE] = Type.Q6_K
        return types


def _mix(name: str, usual: str, **rules: Rule) -> tuple[str, Mix]:
    file_type = LlamaFileType.ALL_F32 if name == "f32" else LlamaFileType[f"MOSTLY_{name.upper()}"]
    return name, Mix(file_type, Type[usual], rules)


_MEDIUM = dict.fromkeys(("attn_v", "ffn_down"), _raised(Type.Q6_K, lambda place: place.is_favoured))
_WITH_TABLE = {
    "attn_v": _raised(Type.Q5_K, lambda place: place.heads_per_kv_head >= 4),
    "ffn_down": _raised(Type.Q5_K, lambda place: place.is_early and not place.has_importance),
}

MIXES = dict(
    [
        *(_mix(name, name.upper()) for name in ("f32", "f16", "bf16", "q8_0", "q6_k", "q5_1", "q4_1")),
        _mix("q5_k_m", "Q5_K", **_MEDIUM),
        _mix("q5_k_s", "Q5_K"),
        _mix("q5_0", "Q5_0", ffn_down=_raised(Type.Q5_1, lambda place: place.is_early and place.has_importance)),
        _mix("q4_k_m", "Q4_K", **_MEDIUM),
        _mix(
            "q4_k_s",
            "Q4_K",
            attn_v=_raised(Type.Q5_K, lambda place: place.layer < 4),
            ffn_down=_raised(Type.Q5_K, lambda place: place.is_early),
        ),
        _mix("q4_0", "Q4_0", ffn_down=_raised(Type.Q4_1, lambda place: place.is_early and place.has_importance)),
        _mix("iq4_nl", "IQ4_NL", **_WITH_TABLE),
        _mix("iq4_xs", "IQ4_XS", **_WITH_TABLE),
        _mix("mxfp4_moe", "MXFP4"),
        _mix("q3_k_l", "Q3_K", **dict.fromkeys(("attn_v", "attn_output", "ffn_down"), _raised(Type.Q5_K))),
        _mix(
            "q3_k_m",
            "Q3_K",
            attn_v=_raised(Type.Q5_K, lambda place: place.layer < 2, Type.Q4_K),
            attn_output=_raised(Type.Q4_K),
            ffn_down=_raised(Type.Q5_K, lambda place: place.layer < place.layers // 16, Type.Q4_K),
        ),
        _mix("q3_k_s", "Q3_K"),
        _mix(
            "q2_k",
            "Q2_K",
            attn_v=_raised(Type.Q4_K, lambda place: place.heads_per_kv_head >= 4, Type.Q3_K),
            attn_output=_raised(Type.Q3_K),
            ffn_down=_raised(Type.Q3_K),
        ),
    ]
)
_OTHER_NAMES = {f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)}
_OTHER_NAMES |= {str(int(mix.file_type)): name for name, mix in MIXES.items()}


def is_type_name(name: str) -> bool:
    return name.lower() in (*MIXES, *_OTHER_NAMES, "copy")


def check_type_name(name: str, special: str = "auto") -> str:
    """`auto` is the checkpoint's own 16-bit type, as in convert_hf_to_gguf.py."""
    if (usual := _OTHER_NAMES.get(name.lower(), name.lower())) not in (*MIXES, special):
        raise Error(f"{name!r} is not a file type that ggsmith writes. Use one of: {', '.join(MIXES)}, {special}.")
    return usual


def tensor_type(name: str) -> Type:
    known = {type_.name.lower(): type_ for type_ in (*FLOATS, *QUANTIZED)}
    if name.lower() not in known:
        raise Error(f"{name!r} is not a tensor type that ggsmith writes. Use one of: {', '.join(known)}.")
    return known[name.lower()]
