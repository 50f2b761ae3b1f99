"""Compares every value of every tensor with the source's, against the error that its type is known to cause."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from .._convert.checkpoint.mxfp4 import Mxfp4
from .._convert.checkpoint.rearrange import row_range
from .._convert.checkpoint.tensor import Array, Tensor, Weights
from .._convert.families.common.meaning import MTP_KEY
from .._convert.gguf.reader import Encoded, GgufFile
from .._convert.mtp import mtp_layers
from .._convert.quantize.mixes import FLOATS, PER_LAYER_TABLE, output_matrix
from .._convert.quantize.recipe import CALIBRATED_KEY
from .._convert.source_model import Checkpoint
from .findings import Findings
from .layouts import in_layout_of

# Multiples of the expected error. Quantizers with an importance matrix give up some values to save others.
TENSOR_LIMIT, ROW_LIMIT = 2, 4
# Calibration moves a matrix on purpose, to make up for earlier ones: by a fifth of its norm in SmolLM2-135M. With this
# share it may move by half. Another matrix's values, or its own in another order, are off by more than the norm.
CALIBRATION_SHARE = 0.25
# A single row may move further, by twice its norm in gpt2, but along itself by little more than its type's error. A row
# that is lost, negated or another's is off along itself by all of its norm.
ROW_MOVE, ROW_MOVE_ALONG = 4, 0.25
# The output matrix is not moved, but each of its values takes on the errors of those rounded before it. In gpt2 that
# gives 1.6 times the error of rounding alone, and 5 times in the worst row.
FEEDBACK_GAIN = 3
F16_FINEST = 2.0**-24  # the step of the smallest F16 values, which scales are stored as too
MOST_EXPLAINED = 4
BAND_ROWS = 1 << 24  # whose errors take 540 MB. Only a table of n-grams has more
_OLDER_NAMES = {"ffn_up": "ffn_down", "ffn_down": "ffn_up", "model": "v"}


def steps_of(values: Array, type_: Type) -> Array:
    """The distance between the neighbouring values that a type can hold, for each value or each 32 of them."""
    sizes, block = np.abs(values), GGML_QUANT_SIZES[type_][0]
    if block == 1:  # an F32 tensor may have passed through an F16 file
        return np.asarray(sizes * 2.0 ** (-7 if type_ == Type.BF16 else -10) + F16_FINEST)
    bits = (
        3
        if "FP4" in type_.name
        else 1.5
        if type_.name.startswith(("TQ", "IQ1"))
        else int(re.findall(r"\d", type_.name)[0])
    )
    largest = sizes.reshape(len(values), -1, block // 32, 32).max(-1)
    largest = np.maximum(largest, largest.max(-1, keepdims=True) / 8)  # inner scales are steps of the block's own
    return np.asarray(largest.reshape(len(values), -1) / 2 ** (bits - 1) + 64 * F16_FINEST)


@dataclass(frozen=True)
class _Errors:
    """Mean squares, for each row."""

    found: Array
    expected: Array
    values: Array
    along: Array  # the mean product of an error and its value
    first_row: int = 0

    def relative(self, squares: Array) -> float:
        return float(np.sqrt(squares.sum() / max(self.values.sum(), 1e-300)))

    def with_share(self, share: float) -> "_Errors":
        return replace(self, expected=self.expected + share**2 * self.values)

    def with_gain(self, gain: float) -> "_Errors":
        return replace(self, expected=gain**2 * self.expected)

    @property
    def is_sound_overall(self) -> bool:
        return bool(self.found.sum() <= TENSOR_LIMIT**2 * self.expected.sum())

    @property
    def unsound_rows(self) -> Array:
        limits = ROW_LIMIT**2 * np.maximum(self.expected, self.expected.mean() / 4)
        return self.first_row + np.flatnonzero(~(self.found <= limits))

    @property
    def strayed_rows(self) -> Array:
        """Those that calibration cannot have moved so. A small row may move as far as one of half the usual norm."""
        sizes = np.maximum(self.values, self.values.mean() / 4)
        is_near = self.found <= ROW_MOVE**2 * sizes
        keeps_length = np.abs(self.along) <= (ROW_MOVE_ALONG * sizes**0.5 + self.expected**0.5) * self.values**0.5
        return self.first_row + np.flatnonzero(~(is_near & keeps_length))


def _is_lossless(stored: Encoded, source: Tensor) -> bool:
    return isinstance(source, Mxfp4) and stored.type == source.type


def _slab_errors(stored: Encoded, source: Tensor, first: int, count: int) -> Array:
    want = source.floats(first, count)
    with np.errstate(all="ignore"):
        got = stored.read(first, count)
        if stored.name == "rope_freqs.weight":  # the divisors of unrotated pairs, 1e30, would hide all other errors
            got, want = got / want, np.ones_like(want)
        steps = np.zeros((count, 1)) if _is_lossless(stored, source) else steps_of(want, stored.type)
        errors, expected = got - want, steps / 12**0.5
        pairs = ((errors, errors), (expected, expected), (want, want), (errors, want))
        return np.stack([np.einsum("ij,ij->i", a, b, dtype=np.float64) / a.shape[1] for a, b in pairs])


def _errors(stored: Encoded, source: Tensor, pool: ThreadPoolExecutor) -> _Errors:
    """A table with very many rows is judged in bands. This gives the first that is unsound, or else the last."""
    for _, band in itertools.groupby(source.slabs(), lambda slab: slab[0] // BAND_ROWS):
        slabs = list(band)
        sums = np.hstack(list(pool.map(lambda slab: _slab_errors(stored, source, *slab), slabs)))
        errors = replace(_Errors(*sums), first_row=slabs[0][0])
        if not errors.is_sound_overall or len(errors.unsound_rows):
            break
    return errors


def _explanation(stored: Encoded, wanted: Weights, checkpoint: Checkpoint) -> str:
    def is_held(tensor: Tensor | None) -> bool:
        if not tensor or tensor.shape != stored.shape:
            return False
        return _Errors(*_slab_errors(stored, tensor, 0, min(tensor.rows, 256))).is_sound_overall

    if is_held(wanted[stored.name]):
        return ""
    if is_held(checkpoint.weights.get(checkpoint.decoder.usual_name(wanted[stored.name].name))):
        change = "permuted" if re.search(r"attn_[qk]\.", stored.name) else "adjusted"
        return f"; it holds the checkpoint's values, which were not {change} for GGUF"
    return next((f"; it holds the values of {name}" for name, tensor in wanted.items() if is_held(tensor)), "")


def _mtp_tensors_left_out(file: GgufFile, checkpoint: Checkpoint) -> list[str]:
    """Those of the file's layers for multi-token prediction that our converter would not write."""
    family, layers = checkpoint.decoder.family, checkpoint.decoder.sizes.layers
    if not file.metadata.get(f"{family.architecture}.{MTP_KEY}"):
        return []
    names = [name for name in file.tensors if (found := re.match(r"blk\.(\d+)\.", name)) and int(found[1]) >= layers]
    return [name for name in names if not family.mtp_layer or re.search(r"\.(embed_tokens|shared_head_head)\.", name)]


def wanted_tensors(file: GgufFile, checkpoint: Checkpoint) -> Weights:
    """Other converters may store a tied output again, and may cut the rows that no token has."""
    has_mtp = file.metadata.get(f"{checkpoint.decoder.family.architecture}.{MTP_KEY}")
    mtp = mtp_layers(checkpoint.decoder, checkpoint.weights).tensors if has_mtp else {}
    wanted, vocabulary = in_layout_of(file, checkpoint.tensors | mtp), checkpoint.vocabulary
    if "output.weight" in file.tensors:
        wanted.setdefault("output.weight", wanted["token_embd.weight"])
    rows = file.tensors["token_embd.weight"].rows if "token_embd.weight" in file.tensors else 0
    if max(id_ for id_ in vocabulary.tokenizer.ids.values() if id_ < checkpoint.decoder.sizes.vocab) < rows:
        for name in wanted.keys() & {"token_embd.weight", "output.weight", PER_LAYER_TABLE}:
            if wanted[name].rows == checkpoint.decoder.sizes.vocab:  # which a table of n-grams does not have
                wanted[name] = row_range(wanted[name], 0, min(rows, wanted[name].rows))
    return wanted


def wanted_projector_tensors(file: GgufFile, checkpoint: Checkpoint) -> Weights:
    """Other converters' files may have older names, and keep what is never used: LLaVA's last layer, or audio."""
    wanted, stored = Weights(), file.tensors
    for name, tensor in checkpoint.projector_tensors.items():
        other = re.sub("ffn_(up|down)|^model(?=.image_newline)", lambda found: _OLDER_NAMES[found[0]], name)
        own, twin = (stored.get(each.replace(".bias", ".weight")) for each in (name, other))
        weight = checkpoint.projector_tensors[name.replace(".bias", ".weight")]
        wanted[other if twin and twin.shape == weight.shape and not (own and own.shape == weight.shape) else name] = (
            tensor
        )
    depth = checkpoint.projector.metadata["clip.vision.block_count"]
    unused = re.compile(rf"v\.blk\.{depth}\.|resampler\.pos_embed|(mm\.)?a\.")
    return wanted | {name: tensor for name, tensor in stored.items() if unused.match(name)}


def check_tensors(
    file: GgufFile, wanted: Weights, checkpoint: Checkpoint, threads: int, findings: Findings
) -> dict[str, Any]:
    """Gives the count, and the largest relative error of each type."""
    largest, faults = dict[str, float](), list[str]()
    with ThreadPoolExecutor(threads) as pool:
        for name, source in wanted.items():
            stored = file.tensors.get(name)
            if not stored or stored.shape != source.shape:
                found = f"has the shape {list(stored.shape)}" if stored else "is missing"
                faults.append(f"the tensor {name} {found}; the source gives it as {list(source.shape)}")
                continue
            errors, type_name = _errors(stored, source, pool), stored.type.name
            is_calibrated = file.metadata.get(CALIBRATED_KEY) and stored.type not in FLOATS
            is_moved = is_calibrated and name.startswith("blk.") and not _is_lossless(stored, source)
            rows = errors.unsound_rows
            if is_moved:
                rows, errors = errors.strayed_rows, errors.with_share(CALIBRATION_SHARE)
            elif is_calibrated and name == output_matrix(wanted):
                rows, errors = errors.strayed_rows, errors.with_gain(FEEDBACK_GAIN)
                rows = np.union1d(rows, errors.unsound_rows)
            found_error, allowed = errors.relative(errors.found), TENSOR_LIMIT * errors.relative(errors.expected)
            if not np.isfinite(found_error):
                faults.append(f"the tensor {name} has a value that is not finite, in row {errors.unsound_rows[0]}")
                continue
            largest[type_name] = max(largest.get(type_name, 0), found_error)
            if not errors.is_sound_overall:
                cause = _explanation(stored, wanted, checkpoint) if len(faults) < MOST_EXPLAINED else ""
                faults.append(
                    f"the tensor {name} is off by {found_error:.2%}, where {type_name} explains {allowed:.2%}{cause}"
                )
            elif len(rows):
                faults.append(f"the tensor {name} is wrong in {len(rows)} of its rows, from row {rows[0]}")
    if left_out := _mtp_tensors_left_out(file, checkpoint):
        findings.notes.append(f"{len(left_out)} tensors for multi-token prediction were not compared with anything")
    strangers = [name for name in file.tensors if name not in wanted and name not in left_out]
    findings.faults += faults + [f"the tensor {name} is not in the source" for name in strangers]
    return {"count": len(wanted), "largest_errors": largest}
