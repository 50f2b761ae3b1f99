"""The hash of the ngrams op, in torch."""

import numpy as np
import torch
from torch.nn import functional

from .plan import Step


def _whole_numbers(pieces: list[float]) -> list[int]:
    """Each comes as four floats of 16 bits, the lowest first."""
    return list(map(int, np.array(pieces).astype("<u2").view("<i8")))


def ngram_rows(step: Step, ids: torch.Tensor) -> torch.Tensor:
    """From [chunks, length] to the table's rows, [chunks, length, heads]."""
    multipliers, offsets, sizes = (
        ids.new_tensor(_whole_numbers(step.computed[name])) for name in ("multipliers", "head_offsets", "head_sizes")
    )
    end, hashes = step.args["end_token"], [ids * multipliers[0]]
    earlier, has_ended = ids, torch.zeros_like(ids, dtype=torch.bool)
    for multiplier in multipliers[1:]:
        earlier = functional.pad(earlier, (1, -1), value=end)
        has_ended = has_ended | (earlier == end)
        hashes.append(hashes[-1] ^ earlier.masked_fill(has_ended, end) * multiplier)
    return offsets + torch.stack(hashes[1:], -1).repeat_interleave(step.args["heads_per_ngram"], -1) % sizes
