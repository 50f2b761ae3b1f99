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
from ..gguf.writer import bytes_of
from ..options import Progress
from ..quantize.encoding import quantized
from .feedback import DOUBT, FLOOR, Curvature, raised
from .network import Network
from .ops import Memory, Values, read
from .plan import Part, Step, View

SLAB_VALUES = 1 << 24
TIED_DOUBT = 0.3  # the same matrix embeds the tokens, where no error makes up for another
# Most of what earlier layers lost is noise, which plain least squares would learn by heart. This ridge, in typical
# squares for each column per token, lets through only what holds on other texts too.
RIDGE_PER_SHORTAGE = 6


class _Inputs:
    """What one or more matrices multiply, [tokens, columns]."""

    def __init__(self, values: Values, part: Part) -> None:
        self.values, self.moments = values, values.T @ values
        if not self.moments.isfinite().all():
            raise Error(f"the inputs of {part.name} are not finite, so the weights are damaged. Get them again.")

    def predictor_of(self, outputs: Values) -> Values:
        """The matrix whose product with the inputs comes nearest to these."""
        tokens, columns = self.values.shape
        factor = torch.linalg.cholesky(raised(self.moments, FLOOR, RIDGE_PER_SHORTAGE * columns / tokens))
        return torch.cholesky_solve((self.values.T @ outputs).double(), factor).T.float()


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

    def _quantize(self, part: Part, weights: Values, inputs: _Inputs, doubt: float = DOUBT) -> Values:
        type_ = self._types[part.name]
        curvature = Curvature(inputs.moments, len(inputs.values), gguf.GGML_QUANT_SIZES[type_][0], doubt)
        step = max(SLAB_VALUES // weights.shape[1], 1)
        for at in range(0, part.rows, step):
            blocks, weights[at : at + step] = curvature.rounded(weights[at : at + step], type_, part.name)
            self._save(part._replace(first=part.first + at), blocks.tobytes())
        return weights

    def table_rows(self, table: Part, numbers: Values) -> Values:
        """As they will be in the file, where a table is rounded plainly. One that is the output matrix too waits."""
        if table.name not in self._types or table == self._network.output:
            return self._network.rows(table, numbers)
        type_, (distinct, places) = self._types[table.name], numbers.unique(return_inverse=True)
        rows = self._network.rows(table, distinct)
        blocks = quantized(rows.cpu().numpy(), type_, None, table.name)
        return torch.tensor(gguf.dequantize(blocks, type_), device=rows.device).view(rows.shape)[places]

    def run_step(self, step: Step, exact: Memory, rounded: Memory) -> None:
        network = self._network
        # An expert has other tokens in each model, and each matrix of another stack has only some of the columns.
        is_stack = step.op == "experts" or any(part.experts > 1 for part in step.weights.values())
        known: tuple[_Inputs, Values | None] | None = None  # the latest inputs, and how they drift

        def lost(view: View) -> Values:
            return (read(exact, view) - read(rounded, view)).flatten(0, 1)

        def multiply(part: Part, inputs: Values) -> Values:
            nonlocal known
            weights = network.weights(part)
            if part.name not in self._types:
                return inputs @ weights.T
            if not known or known[0].values is not inputs:
                own = _Inputs(inputs, part)
                drifts = not is_stack and not step.accumulates
                known = own, own.predictor_of(lost(step.inputs[0])) if drifts else None
            own, drift = known
            # The weights move toward the exact outputs.
            if drift is not None:
                weights += weights @ drift
            elif not is_stack:
                missing = lost(step.out) / step.scale
                weights += own.predictor_of(missing.addmm_(lost(step.inputs[0]), weights.T))
            return inputs @ self._quantize(part, weights, own).T

        network.run_step(step, rounded, multiply)
        network.run_step(step, exact, network.exactly)

    def finish(self, rounded: Memory) -> None:
        part = self._network.output
        if part and part.name in self._types:
            doubt = TIED_DOUBT if part == self._network.embedding else DOUBT
            inputs = _Inputs(self._network.output_inputs(rounded), part)
            self._quantize(part, self._network.weights(part), inputs, doubt)


@torch.no_grad()  # type: ignore[untyped-decorator]
def quantize_layers(
    network: Network, chunks: list[list[int]], types: Mapping[str, Type], folder: Path, progress: Progress
) -> None:
    """Leaves the blocks of each matrix that multiplies in the folder, and goes on from any layer that an earlier run
    finished there."""
    calibration, saved, total = _Calibration(network, types, folder), folder / "memories", len(network.layers) + 1
    exact, rounded, done = network.begin(chunks), network.begin(chunks, calibration.table_rows), 0
    if saved.exists():
        done, saved_exact, saved_rounded = torch.load(saved, network.device, weights_only=True)
        exact, rounded = exact | saved_exact, rounded | saved_rounded
    for steps in network.layers[done:]:
        progress("calibrating", done, total)
        for step in steps:
            calibration.run_step(step, exact, rounded)
        exact, rounded = network.passed_on(exact, done), network.passed_on(rounded, done)
        done += 1
        # The rest, which may be many times larger, is as `begin` gives it.
        written = {
            key for layer in network.layers[:done] for step in layer for key in (step.out.buffer, *step.cache_keys)
        }
        changes = ({key: memory[key] for key in written & memory.keys()} for memory in (exact, rounded))
        with saved.with_suffix(".partial").open("wb") as file:
            torch.save((done, *changes), file)
            file.flush()
            os.fsync(file.fileno())
        saved.with_suffix(".partial").replace(saved)
    calibration.finish(rounded)
    progress("calibrating", total, total)
