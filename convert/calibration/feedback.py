"""Rounds a matrix one column at a time, and carries each column's error into those that are left, as GPTQ does.

The codebook types round several columns as one, so they go a run of 32 at a time.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ..checkpoint.tensor import Array
from ..quantize.encoding import Feedback, quantized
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
FEWEST_VALUES_FOR_A_THREAD = 1 << 16


class Curvature:
    """How an error in a row of weights shows in the row's output: as error x H x error, for H = factor x factor.T.

    The blocks are sorted by their inputs' squares, and so are the columns within each, but for a codebook type. The
    largest, which come last, are rounded first.
    """

    def __init__(self, moments: Moments, type_: Type = Type.Q4_0, doubt: float = DOUBT) -> None:
        raised = moments.raised(doubt + DOUBT_PER_SHORTAGE * moments.shortage, PRIOR_TOKENS / max(moments.tokens, 1))
        squares = raised.diagonal().clone()
        blocks = torch.arange(len(squares), device=squares.device).split(gguf.GGML_QUANT_SIZES[type_][0])
        blocks = sorted(blocks, key=lambda columns: float(squares[columns].sum()))
        if type_ not in WITH_CODEBOOK:
            blocks = [columns[squares[columns].argsort(stable=True)] for columns in blocks]
        self.order = torch.cat(blocks)
        raised = raised.index_select(0, self.order)
        raised = raised.gather(1, self.order.expand_as(raised))
        factor = torch.linalg.cholesky(raised)
        # Of a squared error in each column, once the later columns have made up for it.
        self.costs = factor.diagonal().double().square()[self.order.argsort()]
        self.shares_left = self.costs / squares  # of what the error would cost without that
        self.feeds = factor.div_(factor.diagonal().clone())


class _Block(NamedTuple):
    columns: slice
    carried: Values  # [each column of the blocks that are rounded before it, its own]: their errors' shares in it
    importance: Array
    feedback: Feedback  # within it


class Rounder:
    """For any rows that multiply the inputs of these moments."""

    def __init__(self, moments: Moments, type_: Type, doubt: float = DOUBT) -> None:
        curvature, size = Curvature(moments, type_, doubt), gguf.GGML_QUANT_SIZES[type_][0]
        order, feeds = curvature.order.view(-1, size), curvature.feeds
        # For each block, the places of its columns in the factor, in the order in which the file has them.
        places = order.argsort(1) + torch.arange(0, order.numel(), size, device=order.device)[:, None]
        runs = torch.arange(size, device=order.device) // (RUN if type_ in WITH_CODEBOOK else 1)
        self._type, self._blocks = type_, []
        for number in reversed(range(len(order))):
            own, columns = slice(number * size, (number + 1) * size), order[number]
            stored, first = columns.argsort(), int(columns.min())
            below = feeds[:, own][places[number + 1 :].flatten()]
            # No column makes up for another of its own run, so there an error costs more than the curvature says.
            within_runs = feeds[own, own] * (runs[:, None] == runs)
            both = torch.cat([-within_runs[stored], below])
            both = torch.linalg.solve_triangular(feeds[own, own], both, upper=False, left=False)[:, stored]
            importance = relative((within_runs.double().square() @ curvature.costs[columns])[stored].cpu().numpy())
            turns = (columns - first).flip(0).to(torch.uint8)
            feedback = Feedback(both[:size].contiguous().cpu().numpy(), turns.cpu().numpy())
            self._blocks.append(_Block(slice(first, first + size), both[size:], importance, feedback))

    def round(self, weights: Values, origin: str) -> Array:
        """Gives the blocks, and leaves their values in `weights`."""
        errors, end, blocks = torch.empty_like(weights), weights.shape[1], {}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for block in self._blocks:
                # The scales are chosen only now, for the values that best make up for the earlier blocks: a scale is
                # picked because its own values round luckily, which any later change would undo.
                wanted = weights[:, block.columns]
                values = torch.addmm(wanted, errors[:, end:], block.carried).contiguous().cpu().numpy()
                blocks[block.columns.start] = self._round_block(block, values, origin, pool)
                rounded = torch.from_numpy(values).to(weights.device)
                errors[:, end - values.shape[1] : end] = wanted - rounded
                wanted.copy_(rounded)
                end -= values.shape[1]
        return np.hstack([blocks[column] for column in sorted(blocks)])

    def _round_block(self, block: _Block, values: Array, origin: str, pool: ThreadPoolExecutor) -> Array:
        def encode(rows: Array) -> Array:
            return quantized(rows, self._type, block.importance, origin, block.feedback).reshape(len(rows), -1)

        threads = min(torch.get_num_threads(), values.size // FEWEST_VALUES_FOR_A_THREAD)
        return np.vstack(list(pool.map(encode, np.array_split(values, threads)))) if threads > 1 else encode(values)
