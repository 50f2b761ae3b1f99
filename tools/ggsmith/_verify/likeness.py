"""The further checks for `--like`, where nobody has read the model's code.

The usual check allows 1%, since a listed family is known to be the same function. These hold the family's arithmetic to
the model's in F32, and look for limits that act only in texts longer than the one that runs."""

import numpy as np

from .._convert.checkpoint.tensor import Array
from .._convert.gguf.reader import GgufFile
from .._convert.like import notices
from .._convert.source_model import Checkpoint
from .._errors import Error
from .._generate.session import Session
from .findings import Findings
from .lazy_network import LazyNetwork
from .logits import relative_errors
from .reference import Reference
from .tensors import wanted_tensors

SAME_FUNCTION = 1e-4  # the order of sums gives up to 3e-5. Another kind of GELU gives 2e-4 and more
SHORT_LENGTH = 8


def _difference(got: Array, want: Array, checkpoint: Checkpoint) -> float:
    """With experts, a near tie in a router may flip some positions."""
    errors = relative_errors(got, want)
    return float(np.median(errors) if checkpoint.decoder.sizes.experts else errors.max())


def _ignored_limit(checkpoint: Checkpoint, ids: list[int], want: Array) -> str | None:
    """A number that the family does not read is made small. If the model's answer moves, it is a window or the like."""
    for name, value in checkpoint.config.fields.items():
        is_long = type(value) is int and len(ids) // 4 < value < checkpoint.decoder.sizes.context
        if not is_long or name.endswith(("_id", "_index")):
            continue
        if notices(checkpoint.decoder.family, checkpoint.config, name, SHORT_LENGTH):
            continue
        try:
            changed = Reference(checkpoint, with_tower=False, changes={name: SHORT_LENGTH}).logits(ids)
        except Error:  # it sizes a tensor, which was compared
            continue
        if not _difference(changed, want, checkpoint) <= SAME_FUNCTION:
            return name
    return None


def check_likeness(
    model: Session, file: GgufFile, checkpoint: Checkpoint, reference: Reference, ids: list[int], findings: Findings
) -> None:
    want = reference.logits(ids)
    got = LazyNetwork(file.path, model, wanted_tensors(file, checkpoint)).logits_of(ids)
    if not (off := _difference(got, want, checkpoint)) <= SAME_FUNCTION:
        findings.add(f"with exact weights the logits are off by {off:.2%}, so the model is not a {checkpoint.like}")
    elif name := _ignored_limit(checkpoint, ids, want):
        findings.add(f"the model's {name} changes its answers to long texts, and {checkpoint.like} has no such field")
