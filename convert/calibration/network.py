"""Runs the engine's own plan of a model in torch, one step at a time, reading each matrix when it is needed."""

import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from ..._generate.loaded_model import LoadedModel
from ..gguf.reader import GgufFile
from .ops import IDS, Memory, Multiply, Ops, Values, read, write
from .plan import Part, Step, read_steps


class Network:
    def __init__(self, path: Path, model: LoadedModel) -> None:
        self.file = GgufFile.joined(path)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        described = model.handle.describe_plan()
        self._short_context = described["short_context"]
        by_layer = itertools.groupby(read_steps(described), lambda step: step.layer)
        self.start, *self.layers, self.end = (list(steps) for _, steps in by_layer)
        self.residual = self.start[0].out.buffer
        self.embedding = self.start[0].weights["table"]
        self.output = self.end[-1].weights["first"]

    def weights(self, part: Part) -> Values:
        tensor = self.file.tensors[part.name]
        values = tensor.floats(part.first, part.rows) if len(tensor.shape) > 1 else tensor.floats().T
        return torch.tensor(values, device=self.device)

    def exactly(self, part: Part, inputs: Values) -> Values:
        return inputs @ self.weights(part).T

    def begin(self, chunks: list[list[int]], embedding: Callable[[Part], Values] | None = None) -> Memory:
        """The memory before the first layer. `embedding` gives that table in place of the file's."""
        memory: Memory = {IDS: torch.tensor(chunks, device=self.device)}
        first, *others = self.start
        self._run_step(first, memory, self.exactly, embedding or self.weights)
        for step in others:
            self.run_step(step, memory, self.exactly)
        return memory

    def run(self, steps: list[Step], memory: Memory, multiply: Multiply) -> Memory:
        """Gives a new memory, with only the buffers that pass from layer to layer, and the last step's."""
        later = dict(memory)
        for step in steps:
            self.run_step(step, later, multiply)
        return {key: later[key] for key in (*memory, steps[-1].out.buffer)}

    def output_inputs(self, memory: Memory) -> Values:
        """What the output matrix multiplies, [tokens, columns], from the memory after the last layer."""
        *norms, output = self.end
        return read(self.run(norms, memory, self.exactly), output.inputs[0]).flatten(0, 1)

    def logits(self, memory: Memory, multiply: Multiply) -> Values:
        return read(self.run(self.end, memory, multiply), self.end[-1].out)

    def run_step(self, step: Step, memory: Memory, multiply: Multiply) -> None:
        self._run_step(step, memory, multiply, self.weights)

    def _run_step(self, step: Step, memory: Memory, multiply: Multiply, load: Callable[[Part], Values]) -> None:
        result = getattr(Ops(step, memory, load, multiply, self._short_context), step.op)()
        if step.scale != 1:
            result = result * step.scale
        write(memory, step.out, read(memory, step.out) + result if step.accumulates else result)
