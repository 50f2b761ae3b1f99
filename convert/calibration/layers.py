"""Quantizes a model layer by layer. The text runs through both the exact model and the one that is being made, so each
matrix can also make up for what the earlier ones lost."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from ..._errors import Error
from ..checkpoint.tensor import Array
from ..gguf.writer import bytes_of
from ..options import Progress
from ..quantize.encoding import quantized
from ..quantize.importance import TRUSTED_TOKENS
from .feedback import DOUBT, Rounder
from .moments import Moments
from .network import Network
from .ops import Values
from .plan import Part, Step
from .streams import Stream, paired_first

SLAB_VALUES = 1 << 24
TIED_DOUBT = 0.3  # the same matrix embeds the tokens, where no error makes up for another
# Most of what earlier layers lost is noise, which plain least squares would learn by heart. This ridge lets through
# only what holds on other texts too: a share of each input's own square, and typical squares for each column per token.
RIDGE, RIDGE_PER_SHORTAGE = 0.05, 6


def predictor(moments: Moments, products: Values) -> Values:
    """The matrix that best gives some outputs from the inputs. `products` is inputs.T @ outputs."""
    factor = torch.linalg.cholesky(moments.raised(RIDGE, RIDGE_PER_SHORTAGE * moments.shortage))
    return torch.cholesky_solve(products, factor).T


def _checked(moments: Moments, part: Part) -> Moments:
    if not moments.are_finite:
        raise Error(f"the inputs of {part.name} are not finite, so the weights are damaged. Get them again.")
    return moments


def _rounded_plainly(weights: Values, type_: Type, origin: str) -> tuple[Array, Values]:
    """The blocks, and the values that they hold."""
    blocks = quantized(weights.cpu().numpy(), type_, None, origin)
    return blocks, torch.tensor(gguf.dequantize(blocks, type_), device=weights.device).view(weights.shape)


def blocks_path(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.blocks"


class _Calibration:
    def __init__(self, network: Network, types: Mapping[str, Type], folder: Path) -> None:
        self._network, self._types, self._folder = network, types, folder

    def _save(self, part: Part, blocks: bytes) -> None:
        path, row_size = blocks_path(self._folder, part.name), self._network.file.tensors[part.name].row_size
        with path.open("r+b" if path.exists() else "wb") as file:
            file.seek(bytes_of(self._types[part.name], part.first * row_size))
            file.write(blocks)
            file.flush()
            os.fsync(file.fileno())

    def _rounder(self, part: Part, moments: Moments, doubt: float = DOUBT) -> Rounder:
        return Rounder(_checked(moments, part), self._types[part.name], doubt)

    def _quantize(self, part: Part, weights: Values, rounder: Rounder) -> None:
        """In place."""
        step = max(SLAB_VALUES // weights.shape[1], 1)
        for at in range(0, part.rows, step):
            blocks = rounder.round(weights[at : at + step], part.name)
            self._save(part._replace(first=part.first + at), blocks.tobytes())

    def table_rows(self, table: Part, numbers: Values) -> Values:
        """As they will be in the file, where a table is rounded plainly. One that is the output matrix too waits."""
        if table.name not in self._types or table == self._network.output:
            return self._network.rows(table, numbers)
        distinct, places = numbers.unique(return_inverse=True)
        _, rows = _rounded_plainly(self._network.rows(table, distinct), self._types[table.name], table.name)
        return rows[places]

    def _times_one_of_a_stack(self, part: Part, inputs: Values) -> Values:
        weights = self._network.weights(part)
        if part.name in self._types and len(inputs) < TRUSTED_TOKENS:
            blocks, weights = _rounded_plainly(weights, self._types[part.name], part.name)
            self._save(part, blocks.tobytes())
        elif part.name in self._types:
            self._quantize(part, weights, self._rounder(part, Moments.of(inputs)))
        return inputs @ weights.T

    def _matrices_of(self, step: Step, parts: list[Part], exact: Stream, rounded: Stream) -> dict[Part, Values]:
        """They share their inputs. Each moves toward its exact outputs, and is then rounded."""
        matrices, view = {part: self._network.weights(part) for part in parts}, step.inputs[0]
        moments, batches = Moments(view.width, self._network.device), len(exact.batches)
        products = matrices[parts[0]].new_zeros(view.width, step.out.width if step.accumulates else view.width)
        for batch in range(batches):
            moments.add(inputs := rounded.rows(batch, view))
            lost = exact.rows(batch, view) - inputs
            if step.accumulates:  # it can also put back what its output's buffer has lost
                missing = (exact.rows(batch, step.out) - rounded.rows(batch, step.out)) / step.scale
                lost = missing.addmm_(lost, matrices[parts[0]].T)
            products.addmm_(inputs.T, lost)
        drift = predictor(_checked(moments, parts[0]), products)
        for batch in range(batches, len(rounded.batches)):
            moments.add(rounded.rows(batch, view))
        one_of_each_type = {self._types[part.name]: part for part in parts}
        rounders = {type_: self._rounder(part, moments) for type_, part in one_of_each_type.items()}
        for part, weights in matrices.items():
            weights += drift if step.accumulates else weights @ drift
            self._quantize(part, weights, rounders[self._types[part.name]])
        return matrices

    def run_step(self, step: Step, needed: set[int | str], exact: Stream, rounded: Stream) -> None:
        network, parts = self._network, [part for part in step.weights.values() if part.name in self._types]
        # An expert has other tokens in each model, and each matrix of another stack has only some of the columns.
        if step.op == "experts" or any(part.experts > 1 for part in parts):
            rounded.run_at_once(step, self._times_one_of_a_stack, needed)
        elif parts and step.op in ("matmul", "gated"):
            own = self._matrices_of(step, parts, exact, rounded)
            rounded.run(step, lambda part, x: x @ own[part].T if part in own else network.exactly(part, x), needed)
        else:
            rounded.run(step, network.exactly, needed)
        exact.run(step, network.exactly, needed)

    def finish(self, rounded: Stream) -> None:
        network, part = self._network, self._network.output
        if part and part.name in self._types:
            moments = Moments(network.file.tensors[part.name].row_size, network.device)
            while rounded.batches:
                moments.add(network.output_inputs(rounded.batches.pop()))
            doubt = TIED_DOUBT if part == network.embedding else DOUBT
            self._quantize(part, network.weights(part), self._rounder(part, moments, doubt))


@torch.no_grad()  # type: ignore[untyped-decorator]
def quantize_layers(
    network: Network, chunks: list[list[int]], types: Mapping[str, Type], folder: Path, progress: Progress
) -> None:
    """Leaves the blocks of each matrix that multiplies in the folder, and goes on from any layer that an earlier run
    finished there."""
    calibration, saved, total = _Calibration(network, types, folder), folder / "streams", len(network.layers) + 1
    paired, others = paired_first(network, chunks)
    exact, rounded, done = Stream(network, paired), Stream(network, paired + others, calibration.table_rows), 0
    if saved.exists():
        done, exact.changes, rounded.changes = torch.load(saved, network.device, weights_only=True)
    for layer in range(done, len(network.layers)):
        progress("calibrating", layer, total)
        for step, needed in zip(network.layers[layer], network.needed_after[layer], strict=True):
            calibration.run_step(step, needed, exact, rounded)
        with saved.with_suffix(".partial").open("wb") as file:
            torch.save((layer + 1, exact.changes, rounded.changes), file)
            file.flush()
            os.fsync(file.fileno())
        saved.with_suffix(".partial").replace(saved)
    exact.batches.clear()
    calibration.finish(rounded)
    progress("calibrating", total, total)
