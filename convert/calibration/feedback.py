"""Rounds a matrix one column at a time, and carries each column's error into those that are left, as GPTQ does."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ... import _native
from ..encoding import quantized
from ..importance import relative
from ..weights.tensor import Array
from .network import Values

# Correlations that are measured on few tokens, or on another kind of text, hold only in part. So each input's own
# square is raised by these shares: one for any text, and one for each column per token.
DOUBT, DOUBT_PER_SHORTAGE = 0.05, 0.5
FLOOR = 0.01  # of the median square, for inputs that the text hardly uses
BAND = 32  # columns whose errors go on to the later ones in one product

_TABLE_TYPES = (Type.IQ4_NL, Type.IQ4_XS)


class Curvature:
    """How an error in a row of weights shows in the row's output: as error x H x error, for H = factor x factor.T.

    The columns are sorted by their squares, and the largest, which come last, are rounded first.
    """

    def __init__(self, moments: Values, tokens: int, doubt: float = DOUBT) -> None:
        squares = moments.diagonal().double()
        doubt += DOUBT_PER_SHORTAGE * len(squares) / max(tokens, 1)
        raised = doubt * squares + FLOOR * (squares.median() or squares.mean() or 1)
        self.order = squares.argsort(stable=True)
        self.factor = torch.linalg.cholesky((moments + raised.diag())[self.order][:, self.order])
        self._feeds = (self.factor / self.factor.diagonal()).float()

    @property
    def costs(self) -> Values:
        """Of a squared error in each column, once the later columns have made up for it."""
        return self.factor.diagonal().square()[self.order.argsort()]

    def solved(self, right: Values) -> Values:
        """right / H."""
        return torch.cholesky_solve(right[:, self.order].T.double(), self.factor).T[:, self.order.argsort()].float()

    def rounded(self, weights: Values, type_: Type, origin: str) -> tuple[Array, Values]:
        """The blocks, and the values that they hold. Their scales are chosen first, and stay."""
        blocks = quantized(weights.cpu().numpy(), type_, relative(self.costs.cpu().numpy()), origin)
        grid = _Grid(blocks, type_, weights, self.order)
        wanted = weights.T[self.order]  # [columns, rows], here and below
        targets, errors = wanted.clone(), torch.empty_like(wanted)
        for end in range(len(wanted), 0, -BAND):
            start = max(end - BAND, 0)
            for j in reversed(range(start, end)):
                targets[j] = grid.nearest(j, targets[j].addmv(errors[j + 1 : end].T, self._feeds[j + 1 : end, j]))
                torch.sub(wanted[j], targets[j], out=errors[j])
            targets[:start].addmm_(self._feeds[start:end, :start].T, errors[start:end])
        values = targets[self.order.argsort()].T.contiguous()
        _round_onto(blocks, type_, values.cpu().numpy())
        return blocks, values


def _round_onto(blocks: Array, type_: Type, values: Array) -> None:
    _native.checked(_native.library().gs_round_onto(type_, values.ctypes, values.size, blocks.ctypes))


class _Grid:
    """The values that each weight can take. Rounding the two infinities onto the blocks shows their ends."""

    def __init__(self, blocks: Array, type_: Type, like: Values, order: Values) -> None:
        def end(value: float) -> Values:
            _round_onto(blocks, type_, np.full(like.shape, value, np.float32))
            return torch.tensor(gguf.dequantize(blocks, type_), device=like.device).view(like.shape).T[order]

        low, high, self._levels = end(-np.inf), end(np.inf), None
        if type_ in _TABLE_TYPES:  # whose end farther from zero is the first level
            self._levels = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=like.dtype, device=like.device)
            self._middles = (self._levels[1:] + self._levels[:-1]) / 2
            self._low, self._step = torch.zeros_like(low), low.where(-low > high, high) / self._levels[0]
        else:
            self._last = 254 if type_ == Type.Q8_0 else 2 ** int(type_.name[1]) - 1
            self._low, self._step = low, (high - low) / self._last
        self._inverse = self._step.reciprocal().where(self._step != 0, 0)

    def nearest(self, column: int, values: Values) -> Values:
        values = values.sub_(self._low[column]).mul_(self._inverse[column])
        if self._levels is None:
            return self._low[column].addcmul(values.round_().clamp_(0, self._last), self._step[column])
        return self._levels[torch.bucketize(values, self._middles)] * self._step[column]
