"""The engine's ops in torch, on whole chunks of text. Each method has its op's name, and gives the step's result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn import functional

from .plan import Part, Step, View

Values: TypeAlias = torch.Tensor
Memory = dict[int | str, Values]  # the plan's buffers by number, each [chunks, length, width]; the ids; the caches
Multiply = Callable[[Part, Values], Values]  # from [tokens, columns] to [tokens, rows]
IDS = "ids"

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "IDENTITY": lambda values: values,
    "SILU": functional.silu,
    "GELU": functools.partial(functional.gelu, approximate="tanh"),
}


def read(memory: Memory, view: View) -> Values:
    return memory[view.buffer][..., view.column : view.column + view.width]


def write(memory: Memory, view: View, values: Values) -> None:
    """Replaces the buffer, because a gradient may need the old one."""
    if view.width < view.stride:
        values = memory[view.buffer].slice_scatter(values, -1, view.column, view.column + view.width)
    memory[view.buffer] = values


@dataclass(frozen=True)
class Ops:
    step: Step
    memory: Memory
    load: Callable[[Part], Values]
    multiply: Multiply
    short_context: int  # a longer chunk has LongRoPE's long frequencies; 0 for other models

    def _input(self, place: int = 0) -> Values:
        return read(self.memory, self.step.inputs[place])

    def _vector(self, name: str, absent: float) -> Values | float:
        return self.load(self.step.weights[name])[0] if name in self.step.weights else absent

    def _positions(self) -> Values:
        ids = self.memory[IDS]
        return torch.arange(ids.shape[1], device=ids.device)

    def gather(self) -> Values:
        rows = self._positions() if self.step.args["by_position"] else self.memory[IDS]
        return self.load(self.step.weights["table"])[rows] * self.step.args["table_scale"]

    def angles(self) -> Values:
        """A text's position is the same on every axis."""
        positions = self._positions()
        is_long = 0 < self.short_context < len(positions)
        frequencies = self.step.computed["long_frequencies" if is_long else "frequencies"]
        angles = positions[:, None] * torch.tensor(frequencies, device=positions.device)
        return self.step.args["magnitude"] * torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)

    def _rms_normed(self, values: Values, gain: str) -> Values:
        inverse = (values.square().mean(-1, keepdim=True) + self.step.args["epsilon"]).rsqrt()
        return values * inverse * self._vector(gain, 1)

    def norm(self) -> Values:
        values = self._input()
        if self.step.args["centers"]:
            values = values - values.mean(-1, keepdim=True)
        return self._rms_normed(values, "gain") + self._vector("shift", 0)

    def _product(self, name: str, inputs: Values) -> Values:
        product = self.multiply(self.step.weights[name], inputs).unflatten(0, self.memory[IDS].shape)
        bias = f"{name}_bias"
        return product + self._vector(bias, 0) if bias in self.step.weights else product

    def _activated(self, values: Values) -> Values:
        activation, cap = self.step.args["activation"], self.step.args["cap"]
        return cap * (values / cap).tanh() if activation == "SOFT_CAP" else _ACTIVATIONS[activation](values)

    def matmul(self) -> Values:
        inputs = self._input().flatten(0, 1)
        names = [name for name in ("first", "second", "third") if name in self.step.weights]
        return self._activated(torch.cat([self._product(name, inputs) for name in names], -1))

    def gated(self) -> Values:
        inputs = self._input().flatten(0, 1)
        return self._activated(self._product("gate", inputs)) * self._product("up", inputs)

    def _rotated(self, heads: Values) -> Values:
        cosine, sine = self._input(2)[:, None].unflatten(-1, (-1, 2)).unbind(-1)
        pairs = cosine.shape[-1]
        shape, axis = ((2, pairs), -2) if self.step.args["neox_rope"] else ((pairs, 2), -1)
        x, y = heads[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
        rotated = torch.stack([x * cosine - y * sine, x * sine + y * cosine], axis).flatten(-2)
        return torch.cat([rotated, heads[..., 2 * pairs :]], -1)

    def _prepared(self, heads: Values, gain: str) -> Values:
        if gain in self.step.weights:
            heads = self._rms_normed(heads, gain)
        return self._rotated(heads) if 2 in self.step.inputs else heads

    def rope(self) -> Values:
        heads = self._input().unflatten(-1, (-1, self.step.args["head_size"]))
        q = self._prepared(heads[:, :, : self.step.args["heads"]], "q_gain")
        k = self._prepared(heads[:, :, self.step.args["heads"] :], "k_gain")
        if cache := self.step.state:
            self.memory[f"keys {cache.number}"] = k
            self.memory[f"values {cache.number}"] = self._input(1).unflatten(-1, (-1, cache.value_size))
        return torch.cat([q, k], 2).flatten(2)

    def attention(self) -> Values:
        cache = self.step.state
        assert cache
        q = self._input().unflatten(-1, (-1, cache.key_size)).transpose(1, 2)
        group = self.step.args["heads"] // cache.kv_heads
        k = self.memory[f"keys {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        v = self.memory[f"values {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        length, mask = q.shape[2], None
        if 0 < cache.window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - cache.window)
        scale = self.step.args["score_scale"]
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        return attended.transpose(1, 2).flatten(2)

    def select(self) -> Values:
        """Every token's logits are wanted."""
        return self._input()

    def route(self) -> Values:
        scores, experts = self._input().topk(self.step.out.width // 2)
        return torch.cat([experts.to(scores.dtype), scores.softmax(-1)], -1)

    def experts(self) -> Values:
        inputs = self._input().flatten(0, 1)
        chosen, shares = self._input(1).flatten(0, 1).chunk(2, -1)
        total = inputs.new_zeros(len(inputs), self.step.out.width)
        for expert in range(self.step.weights["gate"].experts):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate, up, down = (self.step.weights[name].of_expert(expert) for name in ("gate", "up", "down"))
            own = inputs[tokens]
            hidden = self._activated(self.multiply(gate, own)) * self.multiply(up, own)
            total.index_add_(0, tokens, self.multiply(down, hidden) * shares[tokens, ranks, None])
        return total.unflatten(0, self.memory[IDS].shape)
