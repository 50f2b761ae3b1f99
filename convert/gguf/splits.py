"""llama.cpp's split files. Only the first part has the model's keys."""

from collections.abc import Sequence
from pathlib import Path

from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from ..._binding.header import HEADER
from ..._errors import Error
from ..._names import part_name
from ..checkpoint.tensor import Tensor
from ..options import Options, byte_count
from .writer import Layout, aligned, bytes_of, description, entry, lay_out

MOST_PARTS = HEADER.constant("GS_MAX_PARTS")
PART_OVERHEAD = 256  # bytes, at most: a header, three keys and padding

Typed = tuple[str, Tensor, Type]


def _cut(tensors: Sequence[Typed], first_size: int, options: Options) -> list[list[Typed]]:
    """A part stays within the size, unless it has a single tensor."""
    most_bytes, most_tensors = byte_count(options.split_max_size or 0), options.split_max_tensors
    parts: list[list[Typed]] = [[], []] if options.no_tensor_first_split else [[]]
    size = PART_OVERHEAD if options.no_tensor_first_split else PART_OVERHEAD + first_size
    for name, tensor, type_ in tensors:
        own = aligned(bytes_of(type_, tensor.size)) + len(description(name, tensor.shape, type_, 0))
        if parts[-1] and (0 < most_bytes < size + own or len(parts[-1]) == most_tensors):
            parts.append([])
            size = PART_OVERHEAD
        parts[-1].append((name, tensor, type_))
        size += own
    return parts


def lay_out_parts(path: Path, entries: list[bytes], tensors: Sequence[Typed], options: Options) -> dict[Path, Layout]:
    """A model that fits one part keeps the plain name."""
    parts = _cut(tensors, sum(map(len, entries)), options)
    if len(parts) == 1:
        return {path: lay_out(entries, tensors)}
    if len(parts) > MOST_PARTS:
        raise Error(f"{path} would have {len(parts)} parts; the limit is {MOST_PARTS}. Allow larger ones.")
    layouts = {}
    for number, part in enumerate(parts):
        split_entries = [
            entry("split.no", number, GGUFValueType.UINT16),
            entry("split.count", len(parts), GGUFValueType.UINT16),
            entry("split.tensors.count", len(tensors), GGUFValueType.INT32),
        ]
        name = part_name(path.name.removesuffix(".gguf"), number, len(parts))
        layouts[path.with_name(name)] = lay_out(entries + split_entries if number == 0 else split_entries, part)
    return layouts
