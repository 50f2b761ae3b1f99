"""Other converters may join the matrices that share an input. The source's are then joined in the same way."""

from .._convert.checkpoint.rearrange import join_rows, reshaped, row_range, split_rows, stacked, transposed
from .._convert.checkpoint.tensor import Tensor, Weights
from .._convert.gguf.reader import GgufFile

_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def _joined(parts: list[Tensor]) -> Tensor:
    """Stacks are joined matrix by matrix."""
    if len(parts[0].shape) < 3:
        return join_rows(parts)
    matrices = (split_rows(part, part.shape[0]) for part in parts)
    return stacked([join_rows(each) for each in zip(*matrices, strict=True)])


def _unused_keys_and_values(file: GgufFile, tensors: Weights) -> Weights:
    """Other converters keep them in a layer that reads another's cache. Nothing reads them, so any values will do."""
    unused = Weights()
    for layer in (name.removesuffix("attn_q.weight") for name in tensors if name.endswith("attn_q.weight")):
        if f"{layer}attn_k.weight" in tensors:
            continue
        names = (f"{layer}attn_{part}.weight" for part in ("k", "v", "k_norm"))
        unused |= {name: file.tensors[name] for name in names if name in file.tensors}
        queries, fused = tensors[f"{layer}attn_q.weight"], file.tensors.get(f"{layer}attn_qkv.weight")
        if fused and fused.rows > queries.rows and fused.row_size == queries.row_size:
            keys, values = split_rows(row_range(fused, queries.rows, fused.rows - queries.rows), 2)
            unused |= {f"{layer}attn_k.weight": keys, f"{layer}attn_v.weight": values}
    return unused


def _join_latent_halves(file: GgufFile, tensors: Weights) -> None:
    """Older files have each head's keys and values in one matrix, as the source does. Some have both forms."""
    for name in (name for name in file.tensors if name.endswith("attn_kv_b.weight")):
        halves = [name.replace("kv_b", half) for half in ("k_b", "v_b")]
        if all(half in tensors for half in halves):
            keys, values = (tensors[half] if half in file.tensors else tensors.pop(half) for half in halves)
            both = _joined([transposed(keys), values])
            tensors[name] = reshaped(both, (both.rows, both.row_size))


def in_layout_of(file: GgufFile, tensors: Weights) -> Weights:
    tensors = tensors | _unused_keys_and_values(file, tensors)
    _join_latent_halves(file, tensors)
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
