"""The gated delta rule in torch. It takes tokens a run at a time, so that a gradient keeps few copies of the state."""

import torch

RUN_TOKENS = 64


def delta_rule(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, log_decays: torch.Tensor, betas: torch.Tensor
) -> torch.Tensor:
    """The first three are [chunks, heads, length, size], and the others [chunks, heads, length, 1].

    A token adds key x change to the state, where change = beta * (value - what the decayed state has for its key).
    Within a run, each change depends linearly on the earlier ones, so one triangular system gives them all."""
    state = values.new_zeros(*values.shape[:2], keys.shape[-1], values.shape[-1])
    answers = []
    runs = (each.split(RUN_TOKENS, 2) for each in (queries, keys, values, log_decays, betas))
    for q, k, v, log_decay, beta in zip(*runs, strict=True):
        # [t, s] is the sum of the logarithms after s and up to t. A difference of running sums would lose the small.
        between = log_decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()
        since_start = log_decay.cumsum(2).exp()
        overlaps = (beta * between * (k @ k.mT)).tril(-1)
        wanted = beta * (v - since_start * (k @ state))
        changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
        answers.append(since_start * (q @ state) + (between * (q @ k.mT)) @ changes)
        state = since_start[:, :, -1:] * state + (k * between[:, :, -1:].mT).mT @ changes
    return torch.cat(answers, 2)
