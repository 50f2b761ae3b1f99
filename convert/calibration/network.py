"""Runs the engine's own plan of a model in torch, one step at a time, reading each matrix when it is needed."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import functional

from ..._generate.loaded_model import LoadedModel
from ..gguf.reader import GgufFile

Step = dict[str, Any]  # as in gs_describe_plan
Values: TypeAlias = torch.Tensor
State = dict[int, Values]  # the plan's buffers, each [chunks, length, width]
IDS = -1  # in a state, the tokens

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
}


class Part(NamedTuple):
    """The rows of a tensor that make one product: all, one expert's, or half of a fused pair."""

    name: str
    first: int
    rows: int


Multiply = Callable[[Part, Values], Values]  # from [tokens, columns] to [tokens, rows]


def part_of(step: Step, index: int = 0, expert: int = 0) -> Part:
    given = step["parts"][index]
    return Part(given["name"], given["first"] + expert * given["rows"], given["rows"])


class Network:
    def __init__(self, path: Path, model: LoadedModel) -> None:
        self.file, self._plan = GgufFile.joined(path), model.handle.describe_plan()
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        steps = (step for step in self._plan["steps"] if step["kind"] != "select")
        self.start, *self.layers, self.end = (list(own) for _, own in itertools.groupby(steps, lambda s: s["block"]))
        self.residual: int = self.start[0]["target"]

    def weights(self, part: Part) -> Values:
        return torch.tensor(self.file.tensors[part.name].floats(part.first, part.rows), device=self.device)

    def exactly(self, part: Part, inputs: Values) -> Values:
        return inputs @ self.weights(part).T

    def _vector(self, name: str | None, absent: float) -> Values | float:
        return torch.tensor(self.file.tensors[name].floats()[:, 0], device=self.device) if name else absent

    def begin(self, chunks: list[list[int]], table: Callable[[Part], Values] | None = None) -> State:
        """The state before the first layer. `table` gives the embedding."""
        state = {IDS: torch.tensor(chunks, device=self.device)}
        positions = torch.arange(len(chunks[0]), device=self.device)
        for step in self.start:
            if step["kind"] == "angles":
                key = "long_frequencies" if 0 < self._plan["short_context"] < len(positions) else "frequencies"
                angles = positions[:, None] * torch.tensor(step[key], device=self.device)
                state[step["target"]] = step["magnitude"] * torch.stack([angles.cos(), angles.sin()])
            elif step["by_position"]:
                state[step["target"]] += self.weights(part_of(step))[positions]
            else:
                state[step["target"]] = (table or self.weights)(part_of(step))[state[IDS]] * step["scale"]
        return state

    def run(self, steps: list[Step], state: State, multiply: Multiply) -> State:
        """Gives a new state, with only the buffers that pass from layer to layer, and the last step's."""
        later = dict(state)
        for step in steps:
            self.run_step(step, later, multiply)
        return {buffer: later[buffer] for buffer in (*state, steps[-1]["target"])}

    def run_step(self, step: Step, state: State, multiply: Multiply) -> None:
        result = getattr(self, f"_{step['kind']}")(step, state, multiply)
        state[step["target"]] = state[step["target"]] + result if step["accumulates"] else result

    def _normed(self, step: Step, values: Values, gain: str | None) -> Values:
        return values * (values.square().mean(-1, keepdim=True) + step["epsilon"]).rsqrt() * self._vector(gain, 1)

    def _norm(self, step: Step, state: State, multiply: Multiply) -> Values:
        values = state[step["source"]]
        values = values - values.mean(-1, keepdim=True) if step["centers"] else values
        return self._normed(step, values, step["gain"]) + self._vector(step.get("shift"), 0)

    def _products(self, step: Step, state: State, multiply: Multiply) -> list[Values]:
        inputs = state[step["source"]].flatten(0, 1)
        products = [
            multiply(part_of(step, i), inputs).unflatten(0, state[IDS].shape) for i in range(len(step["parts"]))
        ]
        biases = (part.get("bias") for part in step["parts"])
        return [each + self._vector(bias, 0) if bias else each for each, bias in zip(products, biases, strict=True)]

    def _matmul(self, step: Step, state: State, multiply: Multiply) -> Values:
        values = torch.cat(self._products(step, state, multiply), -1)
        if step["activation"] == "soft_cap":
            return step["scale"] * (values / step["scale"]).tanh()
        return values if step["activation"] == "identity" else _ACTIVATIONS[step["activation"]](values)

    def _gated(self, step: Step, state: State, multiply: Multiply) -> Values:
        gate, up = self._products(step, state, multiply)
        return _ACTIVATIONS[step["activation"]](gate) * up

    def _heads(self, values: Values) -> list[Values]:
        """Q, K and V, each [chunks, length, heads, size]."""
        counts = [self._plan["heads"], self._plan["kv_heads"], self._plan["kv_heads"]]
        return list(values.unflatten(-1, (sum(counts), -1)).split(counts, 2))

    def _turned(self, heads: Values, angles: Values) -> Values:
        pairs, (cosine, sine) = self._plan["rope_pairs"], angles[:, :, None]
        shape, axis = ((2, pairs), -2) if self._plan["pairs_apart"] else ((pairs, 2), -1)
        x, y = heads[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([x * cosine - y * sine, x * sine + y * cosine], axis).flatten(-2)
        return torch.cat([turned, heads[..., 2 * pairs :]], -1)

    def _rope(self, step: Step, state: State, multiply: Multiply) -> Values:
        q, k, v = self._heads(state[step["target"]])
        if "q_gain" in step:
            q, k = self._normed(step, q, step["q_gain"]), self._normed(step, k, step["k_gain"])
        if self._plan["rope_pairs"]:
            q, k = (self._turned(heads, state[step["source"]]) for heads in (q, k))
        return torch.cat([q, k, v], 2).flatten(2)

    def _attention(self, step: Step, state: State, multiply: Multiply) -> Values:
        q, k, v = (heads.transpose(1, 2) for heads in self._heads(state[step["source"]]))
        k, v = (heads.repeat_interleave(q.shape[1] // k.shape[1], 1) for heads in (k, v))
        length, seen = q.shape[2], None
        if 0 < step["window"] < length:
            seen = torch.ones(length, length, dtype=torch.bool, device=self.device).tril().triu(1 - step["window"])
        attended = functional.scaled_dot_product_attention(
            q, k, v, seen, is_causal=seen is None, scale=self._plan["scale"]
        )
        return attended.transpose(1, 2).flatten(2)

    def _route(self, step: Step, state: State, multiply: Multiply) -> Values:
        """Each expert's share, which is 0 for those that a token does not use."""
        scores = state[step["source"]]
        best, experts = scores.topk(self._plan["experts_used"])
        return torch.zeros_like(scores).scatter(-1, experts, best.softmax(-1))

    def _experts(self, step: Step, state: State, multiply: Multiply) -> Values:
        inputs, shares = state[step["source"]].flatten(0, 1), state[step["routes"]].flatten(0, 1)
        total = torch.zeros_like(inputs)
        for expert, share in enumerate(shares.T):
            own = inputs[tokens := share.nonzero()[:, 0]]
            gate, up = (multiply(part_of(step, i, expert), own) for i in (0, 1))
            result = multiply(part_of(step, 2, expert), _ACTIVATIONS[step["activation"]](gate) * up)
            total.index_add_(0, tokens, result * share[tokens, None])
        return total.unflatten(0, state[IDS].shape)
