"""Which type each tensor gets in a file of a given type. The choices are llama-quantize's."""

import re
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from .._errors import Error
from .text.sizes import Sizes
from .weights.tensor import Weights

# For rows that are not whole blocks of 256. What then is not whole blocks of 32 stays F16.
FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
ALWAYS_F32 = ("ffn_gate_inp.weight", "position_embd.weight")


@dataclass(frozen=True)
class Mix:
    file_type: LlamaFileType
    usual: Type
    output: Type
    sensitive: Type | None = None  # for attn_v and ffn_down in the outer eighths of the layers, and each third between

    def _in_layer(self, layer: int, part: str, sizes: Sizes) -> Type:
        if sizes.experts == 8 and GGML_QUANT_SIZES[self.usual][0] > 1:  # Mixtral, where attention is a small share
            if part in ("attn_k", "attn_v"):
                return Type.Q8_0
            if part == "attn_output" and self.sensitive:
                return Type.Q5_K
        if self.sensitive and part in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"):
            eighth = sizes.layers // 8
            if layer < eighth or layer >= 7 * sizes.layers // 8 or (layer - eighth) % 3 == 2:
                return self.sensitive
            if part == "attn_v" and sizes.layers == 80 and sizes.kv_heads < sizes.heads:  # 70B, where it is small
                return Type.Q5_K
        return self.usual

    def type_of(self, name: str, tensors: Weights, sizes: Sizes) -> Type:
        shape, wanted = tensors[name].shape, self.usual
        if len(shape) == 1 or name.endswith(ALWAYS_F32):
            return Type.F32
        if name == ("output.weight" if "output.weight" in tensors else "token_embd.weight"):
            wanted = self.output
        elif found := re.fullmatch(r"blk\.(\d+)\.(\w+)\.weight", name):
            wanted = self._in_layer(int(found[1]), found[2], sizes)
        choices = (wanted, FALLBACKS.get(wanted, Type.F16), Type.F16)
        return next(choice for choice in choices if shape[-1] % GGML_QUANT_SIZES[choice][0] == 0)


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
