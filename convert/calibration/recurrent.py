"""The recurrent ops in torch. They take tokens a run at a time, so that a gradient keeps few copies of the state."""

import torch

RUN_TOKENS = 64


def _decays(logarithms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Within a run: [t, s] for the decay after token s and up to t, and [t, 1] for that since the run's start."""
    # A difference of running sums would lose the small logarithms.
    between = logarithms.expand(-1, -1, -1, logarithms.shape[2]).tril(-1).cumsum(2).exp().tril()
    return between, logarithms.cumsum(2).exp()


def recurrent_answers(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decays: torch.Tensor,
    betas: torch.Tensor | None = None,
) -> torch.Tensor:
    """The first three are [chunks, heads, length, size], and the others [chunks, heads, length, 1].

    A token adds key x change to the state, where change = beta * (value - what the decayed state has for its key).
    Within a run, each change depends linearly on the earlier ones, so one triangular system gives them all.
    Without betas it is Mamba-2's selective scan, where the change is the value."""
    state = values.new_zeros(*values.shape[:2], keys.shape[-1], values.shape[-1])
    answers = []
    for first in range(0, values.shape[2], RUN_TOKENS):
        run = slice(first, first + RUN_TOKENS)
        q, k, changes = (each[:, :, run] for each in (queries, keys, values))
        between, since_start = _decays(log_decays[:, :, run])
        if betas is not None:
            overlaps = (betas[:, :, run] * between * (k @ k.mT)).tril(-1)
            wanted = betas[:, :, run] * (changes - since_start * (k @ state))
            changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        answers.append(since_start * (q @ state) + (between * (q @ k.mT)) @ changes)
        state = since_start[:, :, -1:] * state + (k * between[:, :, -1:].mT).mT @ changes
    return torch.cat(answers, 2)
