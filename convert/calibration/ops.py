"""The engine's ops in torch, on whole chunks of text. Each method has its op's name, and gives the step's result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn import functional

from .plan import Part, Step, View
from .recurrent import delta_rule

Values: TypeAlias = torch.Tensor
Memory = dict[int | str, Values]  # the plan's buffers by number, each [chunks, length, width]; the ids; the caches
Multiply = Callable[[Part, Values], Values]  # from [tokens, columns] to [tokens, rows]
LookUp = Callable[[Part, Values], Values]  # from row numbers of any shape to those rows of a table
IDS = "ids"
DELTA_EPSILON = 1e-6  # the engine's GS_DELTA_EPSILON

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "IDENTITY": lambda values: values,
    "SILU": functional.silu,
    "GELU": functools.partial(functional.gelu, approximate="tanh"),
    "SIGMOID": torch.sigmoid,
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
    look_up: LookUp
    product: Multiply
    short_context: int  # a longer chunk has LongRoPE's long frequencies; 0 for other models

    def _input(self, place: int = 0) -> Values:
        return read(self.memory, self.step.inputs[place])

    def _vector(self, name: str, absent: float) -> Values | float:
        return self.load(self.step.weights[name])[0] if name in self.step.weights else absent

    def _positions(self) -> Values:
        ids = self.memory[IDS]
        return torch.arange(ids.shape[1], device=ids.device)

    def gather(self) -> Values:
        if "table" not in self.step.weights:
            ids = self.memory[IDS]
            return torch.zeros(*ids.shape, self.step.out.width, device=ids.device)
        rows = self._positions() if self.step.args["by_position"] else self.memory[IDS]
        return self.look_up(self.step.weights["table"], rows) * self.step.args["table_scale"]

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
        values = self._input().unflatten(-1, (-1, self.step.args["group"] or self.step.out.width))
        if self.step.args["centers"]:
            values = values - values.mean(-1, keepdim=True)
        return (self._rms_normed(values, "gain") + self._vector("shift", 0)).flatten(-2)

    def multiply(self) -> Values:
        return self._input() * self._activated(self._input(1)) if 1 in self.step.inputs else self._input()

    def _linear(self, name: str, inputs: Values) -> Values:
        product = self.product(self.step.weights[name], inputs).unflatten(0, self.memory[IDS].shape)
        bias = f"{name}_bias"
        return product + self._vector(bias, 0) if bias in self.step.weights else product

    def _activated(self, values: Values) -> Values:
        activation, cap = self.step.args["activation"], self.step.args["cap"]
        return cap * (values / cap).tanh() if activation == "SOFT_CAP" else _ACTIVATIONS[activation](values)

    def _gated(self, gate: Values, up: Values) -> Values:
        if self.step.args["activation"] != "CLAMPED_SWIGLU":
            return self._activated(gate) * up
        cap = self.step.args["cap"]
        gate = gate.clamp(max=cap)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-cap, cap) + 1)

    def matmul(self) -> Values:
        inputs = self._input().flatten(0, 1)
        names = [name for name in ("first", "second", "third") if name in self.step.weights]
        return self._activated(torch.cat([self._linear(name, inputs) for name in names], -1))

    def gated(self) -> Values:
        inputs = self._input().flatten(0, 1)
        return self._gated(self._linear("gate", inputs), self._linear("up", inputs))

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
        is_gated = self.step.args["is_gated"]
        before_keys = self.step.args["heads"] * (2 if is_gated else 1)
        q, k = heads[:, :, :before_keys], self._prepared(heads[:, :, before_keys:], "k_gain")
        if is_gated:
            q = torch.stack([self._prepared(q[:, :, ::2], "q_gain"), q[:, :, 1::2]], 3).flatten(2, 3)
        else:
            q = self._prepared(q, "q_gain")
        if cache := self.step.state:
            self.memory[f"keys {cache.number}"] = k
            self.memory[f"values {cache.number}"] = self._input(1).unflatten(-1, (-1, cache.value_size))
        return torch.cat([q, k], 2).flatten(2)

    def attention(self) -> Values:
        cache = self.step.state
        assert cache
        heads = self._input().unflatten(-1, (-1, cache.key_size)).transpose(1, 2)
        q = heads[:, ::2] if self.step.args["is_gated"] else heads
        group = self.step.args["heads"] // cache.kv_heads
        k = self.memory[f"keys {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        v = self.memory[f"values {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        attended = self._attended(q, k, v, cache.window)
        if self.step.args["is_gated"]:
            attended = attended * heads[:, 1::2].sigmoid()
        return attended.transpose(1, 2).flatten(2)

    def _attended(self, q: Values, k: Values, v: Values, window: int) -> Values:
        length, scale, has_sinks = q.shape[2], self.step.args["score_scale"], "sinks" in self.step.weights
        if not (has_sinks or 0 < window < length):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (window or length))
        if has_sinks:  # a sink is a key and a value of zeros, whose score comes from the mask
            sinks = self.load(self.step.weights["sinks"]).reshape(-1, 1, 1).expand(-1, length, 1)
            mask = torch.cat([mask.to(q.dtype).log().expand(len(sinks), -1, -1), sinks], -1)[None]
            k, v = (functional.pad(side, (0, 0, 0, 1)) for side in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)

    def convolution(self) -> Values:
        taps = self.load(self.step.weights["taps"])
        padded = functional.pad(self._input().mT, (taps.shape[1] - 1, 0))
        return functional.silu(functional.conv1d(padded, taps[:, None], groups=len(taps))).mT

    def delta_net(self) -> Values:
        args = self.step.args
        key_heads, heads, key_size = args["key_heads"], args["value_heads"], args["key_size"]
        numbers = torch.arange(heads, device=self.memory[IDS].device)
        key_head_of = numbers // (heads // key_heads) if args["is_grouped"] else numbers % key_heads
        qk, v = self._input().tensor_split([2 * key_heads * key_size], -1)
        qk = qk.unflatten(-1, (2, key_heads, key_size))
        q, k = (qk * (qk.square().sum(-1, keepdim=True) + DELTA_EPSILON).rsqrt())[:, :, :, key_head_of].unbind(2)
        runs = self._input(1).unflatten(-1, (key_heads if args["is_grouped"] else 1, 2, -1))
        betas, alphas = (each.flatten(2) for each in runs.unbind(3))
        log_decays = self._vector("decay_rates", 0) * functional.softplus(alphas + self._vector("time_biases", 0))
        parts = (q / key_size**0.5, k, v.unflatten(-1, (heads, -1)), log_decays[..., None], betas.sigmoid()[..., None])
        return delta_rule(*(part.transpose(1, 2) for part in parts)).transpose(1, 2).flatten(2)

    def select(self) -> Values:
        """Every token's logits are wanted."""
        return self._input()

    def route(self) -> Values:
        scores, experts = self._input().topk(self.step.out.width // 2)
        shares = scores.softmax(-1)
        if "scales" in self.step.weights:
            shares = shares * self.load(self.step.weights["scales"])[0][experts]
        return torch.cat([experts.to(scores.dtype), shares], -1)

    def _matrices_of(self, expert: int) -> list[Part]:
        """Its gate, up and down."""
        gate, down = (self.step.weights[name].of_expert(expert) for name in ("gate", "down"))
        if "up" in self.step.weights:
            return [gate, self.step.weights["up"].of_expert(expert), down]
        half = gate.rows // 2
        return [Part(gate.name, gate.first, half), Part(gate.name, gate.first + half, half), down]

    def experts(self) -> Values:
        inputs = self._input().flatten(0, 1)
        chosen, shares = self._input(1).flatten(0, 1).chunk(2, -1)
        total = inputs.new_zeros(len(inputs), self.step.out.width)
        count = self.step.weights["gate"].experts
        gate_bias, up_bias, down_bias = (
            self.load(self.step.weights[name]) if name in self.step.weights else inputs.new_zeros(count, 1)
            for name in ("gate_bias", "up_bias", "down_bias")
        )
        if "up" not in self.step.weights and "gate_bias" in self.step.weights:
            gate_bias, up_bias = gate_bias.chunk(2, -1)
        for expert in range(count):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gate, up, down = self._matrices_of(expert)
            own = inputs[tokens]
            hidden = self._gated(self.product(gate, own) + gate_bias[expert], self.product(up, own) + up_bias[expert])
            total.index_add_(0, tokens, (self.product(down, hidden) + down_bias[expert]) * shares[tokens, ranks, None])
        return total.unflatten(0, self.memory[IDS].shape)
