"""Which type each tensor gets in a file of a given type. The choices are llama-quantize's."""

import re
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from .._errors import Error
from .tensor import Tensor

# For rows that are not whole blocks of 256. What then is not whole blocks of 32 stays F16.
FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


@dataclass(frozen=True)
class ModelTraits:
    layers: int
    is_tied: bool
    has_grouped_heads: bool


@dataclass(frozen=True)
class Mix:
    file_type: LlamaFileType
    usual: Type
    output: Type
    sensitive: Type | None = None  # for attn_v and ffn_down in the outer eighths of the layers, and each third between

    def _wanted(self, name: str, model: ModelTraits) -> Type:
        if name == ("token_embd.weight" if model.is_tied else "output.weight"):
            return self.output
        if self.sensitive and (found := re.fullmatch(r"blk\.(\d+)\.(attn_v|ffn_down)\.weight", name)):
            layer, eighth = int(found[1]), model.layers // 8
            if layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2:
                return self.sensitive
            if found[2] == "attn_v" and model.layers == 80 and model.has_grouped_heads:
                return Type.Q5_K  # Llama 70B, where this tensor is small
        return self.usual

    def type_of(self, tensor: Tensor, model: ModelTraits) -> Type:
        if len(tensor.shape) == 1:
            return Type.F32
        wanted = self._wanted(tensor.name, model)
        choices = (wanted, FALLBACKS.get(wanted, Type.F16), Type.F16)
        return next(choice for choice in choices if tensor.shape[-1] % GGML_QUANT_SIZES[choice][0] == 0)


MIXES = {
    "f32": Mix(LlamaFileType.ALL_F32, Type.F32, Type.F32),
    "f16": Mix(LlamaFileType.MOSTLY_F16, Type.F16, Type.F16),
    "bf16": Mix(LlamaFileType.MOSTLY_BF16, Type.BF16, Type.BF16),
    "q8_0": Mix(LlamaFileType.MOSTLY_Q8_0, Type.Q8_0, Type.Q8_0),
    "q4_0": Mix(LlamaFileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q6_K),
    "q4_k_m": Mix(LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K, Type.Q6_K, sensitive=Type.Q6_K),
}


def check_type_name(name: str) -> str:
    """`auto` is the checkpoint's own 16-bit type, as in convert_hf_to_gguf.py."""
    if name.lower() not in (*MIXES, "auto"):
        raise Error(f"{name!r} is not a file type. Use one of: {', '.join(MIXES)}, auto.")
    return name.lower()
