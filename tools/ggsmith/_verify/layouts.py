"""Other converters may join the matrices that share an input. The source's are then joined in the same way."""

from .._convert.checkpoint.rearrange import join_rows, reshaped, split_rows, stacked
from .._convert.checkpoint.tensor import Tensor, Weights
from .._convert.gguf.reader import GgufFile

_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def _joined(parts: list[Tensor]) -> Tensor:
    """Stacks are joined matrix by matrix."""
    if len(parts[0].shape) < 3:
        return join_rows(parts)
    matrices = (split_rows(part, part.shape[0]) for part in parts)
    return stacked([join_rows(each) for each in zip(*matrices, strict=True)])


def in_layout_of(file: GgufFile, tensors: Weights) -> Weights:
    tensors = dict(tensors)
    for name, stored in file.tensors.items():
        owner, _, ending = name.rpartition(".")
        layer, _, kind = owner.rpartition(".")
        names = [f"{layer}.{part}.{ending}" for part in _PARTS.get(kind, ())]
        if name in tensors:
            if stored.shape == (1, *tensors[name].shape):  # a vector, as a matrix of one row
                tensors[name] = reshaped(tensors[name], stored.shape)
        elif names and all(each in tensors for each in names):
            tensors[name] = _joined([tensors.pop(each) for each in names])
    return tensors
