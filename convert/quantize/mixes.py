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
# Those that are of no use without the columns' importance. Of the codebook types, that leaves IQ3_S.
NEED_IMPORTANCE = (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS)
WITH_CODEBOOK = (*NEED_IMPORTANCE, Type.IQ3_S)
QUANTIZED = (  # that we write, from the smallest up
    *(Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.Q2_K, Type.IQ3_XXS, Type.IQ3_S),
    *(Type.Q3_K, Type.IQ4_XS, Type.MXFP4, Type.NVFP4, Type.IQ4_NL, Type.Q4_0, Type.Q4_K),
    *(Type.Q4_1, Type.Q5_0, Type.Q5_K, Type.Q5_1, Type.Q6_K, Type.Q8_0),
)
PER_LAYER_TABLE = "per_layer_token_embd.weight"
EMBEDDINGS = ("token_embd.weight", PER_LAYER_TABLE)
# For rows that are not whole blocks of 256. What then is not whole blocks of 32 stays F16.
_FALLBACKS = dict.fromkeys((*WITH_CODEBOOK, Type.IQ4_XS, Type.NVFP4), Type.IQ4_NL)
_FALLBACKS |= {Type.Q2_K: Type.Q4_0, Type.Q3_K: Type.Q4_0}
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
    "attn_q": re.compile(r"attn_q\.weight"),
    "attn_output": re.compile(r"attn_output\.weight"),
    "ffn_up": re.compile(r"ffn_up"),
    "ffn_gate": re.compile(r"ffn_gate"),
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
    index: int = 0  # among the model's matrices of this part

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
        has_several = part.startswith("ffn_") and self.experts > 1  # in a layer
        ordered = sorted(names, key=lambda name: (_layer_of(name), name))
        layers = len(names) if part == "attn_v" else self.layers
        return {
            name: replace(self, layer=_layer_of(name) if has_several else index, layers=layers, index=index)
            for index, name in enumerate(ordered)
        }

    @property
    def is_grouped(self) -> bool:
        return self.heads_per_kv_head >= 4

    @property
    def is_early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def is_inner(self) -> bool:
        return self.layers // 8 <= self.layer < 7 * self.layers // 8

    @property
    def is_favoured(self) -> bool:
        """The outer eighths of the layers, and each third between."""
        return not self.is_inner or (self.layer - self.layers // 8) % 3 == 2


Rule = Callable[[Place], Type | None]  # None leaves the usual type


def _raised(type_: Type, where: Callable[[Place], bool] = lambda place: True, otherwise: Type | None = None) -> Rule:
    return lambda place: type_ if where(place) else otherwise


@dataclass(frozen=True)
class Mix:
    file_type: LlamaFileType
    usual: Type
    rules: Mapping[str, Rule] = field(default_factory=dict)
    output: Type = Type.Q6_K
    embedding: Type | None = None  # unless it is the output matrix too
    has_own_rules_only: bool = False

    def _in_layer(self, part: str, place: Place) -> Type:
        wanted = (self.rules[part](place) if part in self.rules else None) or self.usual
        if self.has_own_rules_only:
            return wanted
        if place.experts == 8 and part in ("attn_k", "attn_v"):  # Mixtral, where attention is a small share
            return Type.Q8_0
        if place.experts == 8 and part == "attn_output":
            is_small = self.usual in (*WITH_CODEBOOK, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.IQ4_NL, Type.IQ4_XS)
            is_exempt = self.file_type in (LlamaFileType.MOSTLY_Q3_K_L, LlamaFileType.MOSTLY_Q2_K_S)
            return Type.Q5_K if is_small and not is_exempt else self.usual
        if part == "attn_v" and place.is_70b and wanted in (Type.Q3_K, Type.Q4_K):  # where it is a small share
            return Type.Q5_K
        return wanted

    def types_of(self, matrices: Mapping[str, int], model: Place) -> dict[str, Type]:
        """From the length of each matrix's rows, but before any fallback for it."""
        types = dict.fromkeys(matrices, self.usual)
        if self.usual in FLOATS:
            return types
        if self.usual == Type.MXFP4:  # which is only for experts
            return {name: self.usual if _EXPERTS.search(name) else Type.Q8_0 for name in matrices}
        for part in _PARTS:
            places = model.of_each(part, [name for name in matrices if _part_of(name) == part])
            types |= {name: self._in_layer(part, place) for name, place in places.items()}
        types |= {name: self.embedding for name in EMBEDDINGS if name in types and self.embedding}
        outputs = ("output.weight",) if "output.weight" in matrices else EMBEDDINGS
        if self.usual != Type.Q8_0:  # Q6_K falls back to Q8_0, as any output matrix must
            types |= {
                name: self.output if fits(self.output, matrices[name]) else Type.Q6_K
                for name in outputs
                if name in types
            }
        return types


def _mix(name: str, usual: str, **rules: Rule) -> tuple[str, Mix]:
    file_type = LlamaFileType.ALL_F32 if name == "f32" else LlamaFileType[f"MOSTLY_{name.upper()}"]
    return name, Mix(file_type, Type[usual], rules)


def _below_three_bits(name: str, usual: str, more: Type, attn_output: Type | None = None) -> tuple[str, Mix]:
    """`more` is for the embedding, and for the parts that gain most from more bits."""
    _, mix = _mix(
        name,
        usual,
        attn_v=_raised(Type.Q4_K, lambda place: place.is_grouped or place.experts >= 4, more),
        attn_k=_raised(Type.Q4_K, lambda place: place.experts == 8),
        attn_output=_raised(Type.Q5_K, lambda place: place.experts == 8, attn_output),
        ffn_down=_raised(more, lambda place: place.index < place.layers // 8),
    )
    return name, replace(mix, output=Type.Q5_K, embedding=more, has_own_rules_only=True)


_GROUPED_VALUES = _raised(Type.Q4_K, lambda place: place.is_grouped)
_IQ3_XXS = Mix(
    LlamaFileType.MOSTLY_IQ3_XXS,
    Type.IQ3_XXS,
    {
        **dict.fromkeys(("attn_q", "attn_k"), _raised(Type.IQ2_S)),
        "attn_v": lambda place: _GROUPED_VALUES(place) or (None if place.has_importance else Type.IQ3_S),
        "attn_output": _raised(Type.IQ3_S),
        "ffn_down": lambda place: None if place.has_importance else Type.Q4_K if place.is_early else Type.Q3_K,
    },
    output=Type.Q5_K,
    embedding=Type.IQ3_S,
)
_MEDIUM = dict.fromkeys(("attn_v", "ffn_down"), _raised(Type.Q6_K, lambda place: place.is_favoured))
_WITH_TABLE = {
    "attn_v": _raised(Type.Q5_K, lambda place: place.is_grouped),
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
        _mix("nvfp4", "NVFP4"),  # llama-quantize has no such mix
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
            attn_v=_raised(Type.Q4_K, lambda place: place.is_grouped, Type.Q3_K),
            attn_output=_raised(Type.Q3_K),
            ffn_down=_raised(Type.Q3_K),
        ),
        _mix("q2_k_s", "Q2_K", attn_v=_GROUPED_VALUES, ffn_down=_raised(Type.Q4_K, lambda place: place.is_early)),
        _mix("iq3_s", "IQ3_S", attn_v=_GROUPED_VALUES),
        _mix(
            "iq3_m",
            "IQ3_S",
            **dict.fromkeys(("attn_v", "attn_output"), _raised(Type.Q4_K)),
            ffn_down=_raised(Type.Q4_K, lambda place: place.is_early or (place.experts == 8 and place.is_favoured)),
        ),
        _mix(
            "iq3_xs",
            "IQ3_S",
            attn_v=_GROUPED_VALUES,
            **dict.fromkeys(("attn_q", "attn_k"), _raised(Type.IQ3_XXS)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), _raised(Type.IQ3_XXS, lambda place: place.is_inner)),
        ),
        ("iq3_xxs", _IQ3_XXS),
        _below_three_bits("iq2_m", "IQ2_S", Type.IQ3_S, attn_output=Type.IQ3_S),
        _below_three_bits("iq2_xs", "IQ2_XS", Type.Q2_K),
        _below_three_bits("iq2_s", "IQ2_XS", Type.IQ3_S, attn_output=Type.IQ3_S),
        _below_three_bits("iq2_xxs", "IQ2_XXS", Type.Q2_K),
        _below_three_bits("iq1_m", "IQ1_M", Type.Q2_K, attn_output=Type.IQ2_XXS),
        _below_three_bits("iq1_s", "IQ1_S", Type.Q2_K, attn_output=Type.IQ2_XXS),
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
