"""A text model on its way to a file: its keys, its tensors, and the type that each gets."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from ..._errors import Error
from ..checkpoint.mxfp4 import Mxfp4
from ..checkpoint.tensor import Array, Tensor
from ..gguf.reader import Encoded
from ..gguf.splits import PART_OVERHEAD, lay_out_parts
from ..gguf.writer import Layout, aligned, bytes_of, entry, lay_out
from ..options import Options, Progress, byte_count
from .encoding import FLOAT_TYPES
from .importance import CHUNKS_KEY, guessed_from_columns, guessed_from_gains, read_imatrix, record_of
from .mixes import (
    EMBEDDINGS,
    FLOATS,
    MIXES,
    NEED_IMPORTANCE,
    QUANTIZED,
    Mix,
    Place,
    fits,
    fitted,
    is_matrix,
    output_matrix,
    tensor_type,
)

CALIBRATED_KEY = "quantize.ggsmith.calibrated"
_FOR_A_SIZE = [type_ for type_ in QUANTIZED if "FP4" not in type_.name]  # which round worse than others of their size


def stored_type(name: str, tensor: Tensor) -> Type:
    """The one that keeps its values."""
    if isinstance(tensor, Encoded | Mxfp4):
        return tensor.type
    return FLOAT_TYPES[tensor.dtype] if is_matrix(name, tensor.shape) else Type.F32


def fallback_warnings(path: Path, wanted: Mapping[str, Type], types: Mapping[str, Type]) -> list[str]:
    """One, or none."""
    changes = Counter((type_, types[name]) for name, type_ in wanted.items() if types[name] != type_)
    if not changes:
        return []
    listed = ", ".join(f"{count} from {old.name} to {new.name}" for (old, new), count in changes.most_common())
    return [
        f"{path}: {changes.total()} of {len(wanted)} matrices fall back to a larger type, "
        f"since their rows are not whole blocks: {listed}."
    ]


class Recipe:
    """Making one finds every fault in the options that shows without running the model. No mix keeps each type."""

    def __init__(
        self,
        path: Path,
        metadata: Mapping[str, Any],
        entries: dict[str, bytes],
        tensors: Mapping[str, Tensor],
        mix: Mix | None,
        options: Options,
    ) -> None:
        self.path, self.entries, self.tensors, self.options = path, entries, dict(tensors), options
        self._mix = mix
        self.output_name = output_matrix(tensors)
        self.types = {name: stored_type(name, tensor) for name, tensor in tensors.items()}
        self.matrices = [name for name, tensor in tensors.items() if is_matrix(name, tensor.shape)]
        self._measured, record = read_imatrix(Path(options.imatrix), tensors, options) if options.imatrix else ({}, {})
        if text := options.calibrate:  # the count of chunks is corrected once the text is read
            record = record_of(text, str(text), len(self.matrices), 1) | {CALIBRATED_KEY: True}
        entries |= {key: entry(key, value) for key, value in record.items()}
        place = Place.of_model(metadata, bool(options.imatrix or options.calibrate))
        wanted: dict[str, Type] = {}
        if mix:
            row_sizes = {name: tensors[name].row_size for name in self.matrices}
            wanted = dict.fromkeys(self.matrices, mix.usual) if options.pure else mix.types_of(row_sizes, place)
        # A model that comes in MXFP4 was trained for it. Any other type would add either errors or bytes.
        self._in_mxfp4 = {name: Type.MXFP4 for name in self.matrices if self.types[name] == Type.MXFP4}
        # --size measures only the layers, and not an embedder's dense ones after them.
        unmeasured = {name: Type.Q8_0 for name in self.matrices if name.startswith("dense_") and options.size}
        self._pinned = unmeasured | ({} if options.pure else self._in_mxfp4) | self._types_by_pattern()
        wanted |= self._pinned
        self.types |= {name: fitted(type_, tensors[name].row_size) for name, type_ in wanted.items()}
        self.warnings = fallback_warnings(path, wanted if options.size is None else self._pinned, self.types)
        self._check_importance(wanted if options.size is None else self._pinned)
        if options.calibrate and options.size is None and not self.quantized_types:
            raise Error(f"{path} would have no quantized tensor to calibrate. Give a type such as q4_k_m.")
        if options.size is not None and (least := self._smallest_size()) > byte_count(options.size):
            raise Error(
                f"{path} cannot fit in {byte_count(options.size):,} bytes. "
                f"The smallest file is {least:,} bytes ({math.ceil(least / 1e5) / 10:,.1f} MB). Give a larger --size."
            )

    def _lacks_importance(self, name: str, type_: Type) -> bool:
        """As in llama-quantize, the embeddings and the output matrix need none. Nor does a matrix that is copied."""
        is_q2_k_s = type_ == Type.Q2_K and self._mix is MIXES["q2_k_s"] and self.options.size is None
        is_exempt = name in (*EMBEDDINGS, self.output_name) or type_ == stored_type(name, self.tensors[name])
        is_measured = self.options.calibrate or name in self._measured
        return (type_ in NEED_IMPORTANCE or is_q2_k_s) and not is_exempt and not is_measured

    def _check_importance(self, names: Iterable[str]) -> None:
        if name := next((name for name in names if self._lacks_importance(name, self.types[name])), None):
            lack = f"{self.options.imatrix} gives it none" if self.options.imatrix else "there is none"
            raise Error(
                f"{self.path}: {name} would be {self.types[name].name}, which needs an importance matrix, and {lack}. "
                "Pass --calibrate TEXTFILE, or an --imatrix that covers it, or choose a larger type such as iq3_s."
            )

    def _types_by_pattern(self) -> dict[str, Type]:
        """The first pattern that is found in a name decides."""
        pinned: dict[str, Type] = {}
        for rule in self.options.tensor_types:
            pattern, _, type_name = rule.rpartition("=")
            try:
                names = [name for name in self.matrices if re.search(pattern, name)] if pattern else []
            except re.error as error:
                raise Error(f"--tensor-type {rule}: {error}. Give a regular expression before the =.") from None
            if not names:
                raise Error(f"--tensor-type {rule} matches no matrix. Write PATTERN=TYPE, such as ffn_down=q6_k.")
            pinned = dict.fromkeys(names, tensor_type(type_name)) | pinned
        return pinned

    def bytes_as(self, name: str, type_: Type) -> int:
        return aligned(bytes_of(type_, self.tensors[name].size))

    def choices(self) -> dict[str, list[Type]]:
        """What --size may give each matrix, from the smallest up. The last keeps 16 bits."""

        def may_be(name: str, type_: Type) -> bool:
            return fits(type_, self.tensors[name].row_size) and not self._lacks_importance(name, type_)

        return {
            name: [*(type_ for type_ in _FOR_A_SIZE if may_be(name, type_)), self._wide_type(name)]
            for name in self.matrices
            if name not in self._pinned
        }

    def _wide_type(self, name: str) -> Type:
        return Type.BF16 if stored_type(name, self.tensors[name]) == Type.BF16 else Type.F16

    def _smallest_size(self) -> int:
        """At most, since the number of parts depends on the types."""
        options, types = self.options, self.types | {name: own[0] for name, own in self.choices().items()}
        is_split = options.split_max_size or options.split_max_tensors or options.no_tensor_first_split
        size = lay_out(list(self.entries.values()), [(name, t, types[name]) for name, t in self.tensors.items()]).size
        return size + PART_OVERHEAD * (len(types) + 1) if is_split else size

    def spare_bytes(self) -> int:
        """What --size leaves over the smallest file."""
        return byte_count(self.options.size or 0) - self._smallest_size()

    def take_types(self, types: Mapping[str, Type]) -> None:
        """The file is then labelled by the type that has the most weights."""
        self.types |= types
        weights = Counter[Type]()
        for name in self.matrices:
            weights[self.types[name]] += self.tensors[name].size
        label = next(mix.file_type for mix in MIXES.values() if mix.usual == weights.most_common(1)[0][0])
        self.entries["general.file_type"] = entry("general.file_type", int(label))

    def record_chunks(self, count: int) -> None:
        self.entries[CHUNKS_KEY] = entry(CHUNKS_KEY, count)

    def keeps_blocks(self, name: str) -> bool:
        """Whether a matrix is copied as it is, even with --calibrate or --size."""
        return name in self._in_mxfp4 and self.types[name] == Type.MXFP4

    @property
    def quantized_types(self) -> dict[str, Type]:
        """Of the matrices that go through a quantizer."""
        changed = (name for name in self.matrices if not self.keeps_blocks(name))
        return {name: self.types[name] for name in changed if self.types[name] not in FLOATS}

    def _guess(self, name: str) -> Array | None:
        """A guess trades plain error for better answers. Q4_K and Q5_K have none to spare against llama-quantize, and
        the default mix keeps every tensor's below that tool's."""
        tensor, norm, type_ = self.tensors[name], self.tensors.get("output_norm.weight"), self.types[name]
        if type_ in (Type.Q4_K, Type.Q5_K) or (isinstance(tensor, Encoded) and tensor.type == type_):
            return None
        if name == self.output_name and norm and norm.size == tensor.row_size:
            return guessed_from_gains(norm)
        is_plain_layer = name.startswith("blk.") and len(tensor.shape) == 2  # not a stack of experts
        return guessed_from_columns(tensor) if is_plain_layer and self._mix is not MIXES["q4_k_m"] else None

    def importances(self) -> dict[str, Array]:
        guesses = {name: self._guess(name) for name in self.quantized_types if name not in self._measured}
        return {name: guess for name, guess in guesses.items() if guess is not None} | self._measured

    def layouts(self) -> dict[Path, Layout]:
        typed = [(name, tensor, self.types[name]) for name, tensor in self.tensors.items()]
        return lay_out_parts(self.path, list(self.entries.values()), typed, self.options)

    def unchanged_layout(self) -> Layout:
        """The same for every type."""
        typed = [(name, tensor, stored_type(name, tensor)) for name, tensor in self.tensors.items()]
        return lay_out([encoded for key, encoded in self.entries.items() if key != "general.file_type"], typed)


Improver = Callable[[Recipe, int | None, Progress], None]  # changes a recipe by running its model on so many threads
