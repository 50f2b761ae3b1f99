"""Rounds a matrix one column at a time, and carries each column's error into those that are left, as GPTQ does.

The codebook types round several columns as one, so they go a run of 32 at a time.
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ..._binding.arrays import round_onto
from ..checkpoint.tensor import Array
from ..quantize.encoding import quantized
from ..quantize.importance import relative
from ..quantize.mixes import WITH_CODEBOOK
from .moments import Moments
from .ops import Values

# Correlations that are measured on few tokens, or on another kind of text, hold only in part. So each input's own
# square is raised by these shares: one for any text, and one for each column per token.
DOUBT, DOUBT_PER_SHORTAGE = 0.2, 1
# With few tokens even the squares are partly chance, so they start as those of this many typical ones.
PRIOR_TOKENS = 256
RUN = 32

_LEVELS = dict.fromkeys((Type.IQ4_NL, Type.IQ4_XS), sorted(gguf.quants.IQ4_NL.kvalues))
_LEVELS |= dict.fromkeys((Type.MXFP4, Type.NVFP4), sorted(set(gguf.quants.MXFP4.kvalues)))


class Curvature:
    """How an error in a row of weights shows in the row's output: as error x H x error, for H = factor x factor.T.

    The blocks are sorted by their inputs' squares, and so are the columns within each, but for a codebook type. The
    largest, which come last, are rounded first.
    """

    def __init__(self, moments: Moments, type_: Type = Type.Q4_0, doubt: float = DOUBT) -> None:
        raised = moments.raised(doubt + DOUBT_PER_SHORTAGE * moments.shortage, PRIOR_TOKENS / max(moments.tokens, 1))
        self._type, self._block, squares = type_, gguf.GGML_QUANT_SIZES[type_][0], raised.diagonal().clone()
        blocks = torch.arange(len(squares), device=squares.device).split(self._block)
        blocks = sorted(blocks, key=lambda columns: float(squares[columns].sum()))
        if type_ not in WITH_CODEBOOK:
            blocks = [columns[squares[columns].argsort(stable=True)] for columns in blocks]
        self._order = torch.cat(blocks)
        raised = raised[self._order[:, None], self._order]
        factor = torch.linalg.cholesky(raised)
        # Of a squared error in each column, once the later columns have made up for it.
        self.costs = factor.diagonal().double().square()[self._order.argsort()]
        self.shares_left = self.costs / squares  # of what the error would cost without that
        self._feeds = factor.div_(factor.diagonal().clone())

    def rounded(self, weights: Values, origin: str) -> tuple[Array, Values]:
        """The blocks, and the values that they hold."""
        wanted = weights.T[self._order]  # [columns, rows], here and below
        targets, blocks = wanted.clone(), {}
        for start in reversed(range(0, len(wanted), self._block)):
            own = slice(start, start + self._block)
            blocks[int(self._order[start])] = self._round_block(own, wanted[own], targets[own], origin)
            targets[:start].addmm_(self._feeds[own, :start].T, wanted[own] - targets[own])
        return np.hstack([blocks[column] for column in sorted(blocks)]), targets[self._order.argsort()].T.contiguous()

    def _round_block(self, own: slice, wanted: Values, targets: Values, origin: str) -> Array:
        """Rounds `targets` in place. The scales are chosen only now, for the values that best make up for the earlier
        blocks: a scale is picked because its own values round luckily, which any later change would undo."""
        type_, feeds, order = self._type, self._feeds[own, own], self._order[own] % self._block
        stored = order.argsort()
        best = (wanted + torch.linalg.solve_triangular(feeds.T, targets - wanted, upper=True))[stored].T
        costs = self.costs[self._order[own][stored]]
        if type_ in WITH_CODEBOOK:
            blocks = _rounded_by_runs(best, feeds, costs, type_, origin)
            targets.copy_(torch.from_numpy(gguf.dequantize(blocks, type_)).T)
            return blocks
        blocks = quantized(best.cpu().numpy(), type_, relative(costs.cpu().numpy()), origin)
        grid, errors = _Grid(blocks, type_, best, order), torch.empty_like(wanted)
        for j in reversed(range(self._block)):
            targets[j] = grid.nearest(j, targets[j].addmv(errors[j + 1 :].T, feeds[j + 1 :, j]))
            torch.sub(wanted[j], targets[j], out=errors[j])
        _round_onto(blocks, type_, targets[stored].T.contiguous().cpu().numpy())
        return blocks.reshape(len(best), -1)


def _rounded_by_runs(values: Values, feeds: Values, costs: Values, type_: Type, origin: str) -> Array:
    """One block of each row. No column makes up for another of its own run, so an error costs more than `costs`."""
    within_runs = torch.block_diag(*(feeds[at : at + RUN, at : at + RUN] for at in range(0, len(feeds), RUN)))
    shares = -torch.linalg.solve_triangular(feeds, within_runs, upper=False, left=False)
    importance = relative((within_runs.double().square() @ costs).cpu().numpy())
    blocks = quantized(values.cpu().numpy(), type_, importance, origin, shares.contiguous().cpu().numpy())
    return blocks.reshape(len(values), -1)


def _round_onto(blocks: Array, type_: Type, values: Array) -> None:
    round_onto(type_, values, blocks)


class _Grid:
    """The values that each weight can take. Rounding the two infinities onto the blocks shows their ends."""

    def __init__(self, blocks: Array, type_: Type, like: Values, order: Values) -> None:
        def end(value: float) -> Values:
            _round_onto(blocks, type_, np.full(like.shape, value, np.float32))
            return torch.tensor(gguf.dequantize(blocks, type_), device=like.device).view(like.shape).T[order]

        low, high, self._levels = end(-np.inf), end(np.inf), None
        if type_ in _LEVELS:  # no level is farther from zero than the first
            self._levels = torch.tensor(_LEVELS[type_], dtype=like.dtype, device=like.device)
            self._middles = (self._levels[1:] + self._levels[:-1]) / 2
            self._low, self._step = torch.zeros_like(low), low.where(-low >= high, high) / self._levels[0]
        else:
            self._last = 254 if type_ == Type.Q8_0 else 2 ** int(type_.name[1]) - 1
            self._low, self._step = low, (high - low) / self._last
        self._inverse = self._step.reciprocal().where(self._step != 0, 0)

    def nearest(self, column: int, values: Values) -> Values:
        values = values.sub_(self._low[column]).mul_(self._inverse[column])
        if self._levels is None:
            return self._low[column].addcmul(values.round_().clamp_(0, self._last), self._step[column])
        return self._levels[torch.bucketize(values, self._middles)] * self._step[column]
