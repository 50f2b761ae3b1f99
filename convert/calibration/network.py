"""Runs the engine's own plan of a model in torch, one step at a time, reading each matrix when it is needed."""

import functools
import itertools
from pathlib import Path

import torch

from ..._binding.handles import GENERATES
from ..._generate.loaded_model import LoadedModel
from ..gguf.reader import GgufFile
from .encoder_ops import EncoderOps
from .ops import IDS, LookUp, Memory, Multiply, Ops, Values, read, write
from .plan import Part, Step, needed_later, read_steps


class Network:
    def __init__(self, path: Path, model: LoadedModel) -> None:
        self.file = GgufFile.joined(path)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        described = model.handle.describe_plan()
        self._short_context = described["short_context"]
        by_layer = itertools.groupby(read_steps(described), lambda step: step.layer)
        self.start, *self.layers, self.end = (list(steps) for _, steps in by_layer)
        # The residual is among them, and so are the angles, shared caches and per-layer inputs.
        alone = [[step] for layer in self.layers for step in layer]
        needed = (keys | {IDS} for keys in needed_later([*alone, self.end]))
        self._needed_at_start = next(needed)
        self.needed_after = [[next(needed) for _ in layer] for layer in self.layers]  # each step of each layer
        self.embedding = self.start[0].weights["table"]
        self.output = self.end[-1].weights["first"] if model.handle.purpose == GENERATES else None
        self._pooling, self._type_rows = described["pooling"], described["type_rows"]
        self._ops = Ops if self.output else functools.partial(EncoderOps, window_radius=described["window_radius"])

    def weights(self, part: Part) -> Values:
        tensor = self.file.tensors[part.name]
        values = tensor.floats(part.first, part.rows) if len(tensor.shape) > 1 else tensor.floats().T
        return torch.tensor(values, device=self.device)

    def rows(self, table: Part, numbers: Values) -> Values:
        """Only these are read, since a table may be larger than memory."""
        distinct, places = numbers.unique(return_inverse=True)
        return torch.cat([self.weights(Part(table.name, table.first + row, 1)) for row in distinct.tolist()])[places]

    def exactly(self, part: Part, inputs: Values) -> Values:
        return inputs @ self.weights(part).T

    def passed_on(self, memory: Memory, layer: int) -> Memory:
        """What later steps need of the memory after this layer, or with -1 before the first."""
        needed = self._needed_at_start if layer < 0 else self.needed_after[layer][-1]
        return {key: values for key, values in memory.items() if key in needed}

    def begin(self, chunks: list[list[int]], look_up: LookUp | None = None) -> Memory:
        """The memory before the first layer. `look_up` gives a table's rows in place of the file's."""
        memory: Memory = {IDS: torch.tensor(chunks, device=self.device)}
        if self._type_rows:  # a lone text has the first type throughout
            memory[self._type_rows["buffer"]] = self.weights(Part("token_types.weight", 0, 1))
        return self.passed_on(self._after(self.start, memory, self.exactly, look_up), -1)

    def run(self, layer: list[Step], memory: Memory, multiply: Multiply) -> Memory:
        """Gives a new memory."""
        return self.passed_on(self._after(layer, memory, multiply), layer[0].layer)

    def output_inputs(self, memory: Memory) -> Values:
        """What the output matrix multiplies, [tokens, columns], from the memory after the last layer."""
        *norms, output = self.end
        return read(self._after(norms, memory, self.exactly), output.inputs[0]).flatten(0, 1)

    def logits(self, memory: Memory, multiply: Multiply) -> Values:
        return read(self._after(self.end, memory, multiply), self.end[-1].out)

    def vectors(self, memory: Memory) -> Values:
        """An embedder's pooled states, of length 1. The mean stands in for the rarer poolings."""
        states = self.logits(memory, self.exactly)
        token = {"cls": 0, "lasttoken": -1}.get(self._pooling)
        return torch.nn.functional.normalize(states.mean(1) if token is None else states[:, token], dim=-1)

    def _after(self, steps: list[Step], memory: Memory, multiply: Multiply, look_up: LookUp | None = None) -> Memory:
        later = dict(memory)
        for step in steps:
            self.run_step(step, later, multiply, look_up)
        return later

    def run_step(self, step: Step, memory: Memory, multiply: Multiply, look_up: LookUp | None = None) -> None:
        ops = self._ops(step, memory, self.weights, look_up or self.rows, multiply, self._short_context)
        result = getattr(ops, step.op)()
        if step.scale != 1:
            result = result * step.scale
        write(memory, step.out, read(memory, step.out) + result if step.accumulates else result)
