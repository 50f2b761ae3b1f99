"""The engine's ops in torch, on whole chunks of text. Each method has its op's name, and gives the step's result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.nn import functional

from .ngrams import ngram_rows
from .plan import Part, Step, View
from .recurrent import recurrent_answers

Values: TypeAlias = torch.Tensor
Memory = dict[int | str, Values]  # the plan's buffers by number, each [chunks, length, width]; the ids; the caches
Multiply = Callable[[Part, Values], Values]  # from [tokens, columns] to [tokens, rows]
LookUp = Callable[[Part, Values], Values]  # from row numbers of any shape to those rows of a table
IDS = "ids"
DELTA_EPSILON, ROUTE_EPSILON, LEAST_SIMILARITY = 1e-6, 1e-20, 1e-6  # as in the engine's ops.h

_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "IDENTITY": lambda values: values,
    "SILU": functional.silu,
    "GELU": functools.partial(functional.gelu, approximate="tanh"),
    "EXACT_GELU": functional.gelu,
    "SIGMOID": torch.sigmoid,
    "SQUARED_RELU": lambda values: values.relu().square(),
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
        return self.load(self.step.weights[name]).flatten() if name in self.step.weights else absent

    def _positions(self) -> Values:
        ids = self.memory[IDS]
        return torch.arange(ids.shape[1], device=ids.device)

    def gather(self) -> Values:
        if "table" not in self.step.weights:
            ids = self.memory[IDS]
            return torch.zeros(*ids.shape, self.step.out.width, device=ids.device)
        rows = self._positions() if self.step.args["by_position"] else self.memory[IDS]
        return self.look_up(self.step.weights["table"], rows) * self.step.args["table_scale"]

    def ngrams(self) -> Values:
        return self.look_up(self.step.weights["table"], ngram_rows(self.step, self.memory[IDS])).flatten(-2)

    def angles(self) -> Values:
        """A text's position is the same on every axis."""
        positions = self._positions()
        is_long = 0 < self.short_context < len(positions)
        frequencies = self.step.computed["long_frequencies" if is_long else "frequencies"]
        angles = positions[:, None] * torch.tensor(frequencies, device=positions.device)
        return self.step.args["magnitude"] * torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)

    def _in_groups(self, name: str, size: int, absent: float) -> Values | float:
        return self.load(self.step.weights[name]).reshape(-1, size) if name in self.step.weights else absent

    def _rms_normed(self, values: Values, gain: str) -> Values:
        inverse = (values.square().mean(-1, keepdim=True) + self.step.args["epsilon"]).rsqrt()
        return values * inverse * self._in_groups(gain, values.shape[-1], 1)

    def norm(self) -> Values:
        values = self._input().unflatten(-1, (-1, self.step.args["group"] or self.step.out.width))
        if self.step.args["centers"]:
            values = values - values.mean(-1, keepdim=True)
        return (self._rms_normed(values, "gain") + self._in_groups("shift", values.shape[-1], 0)).flatten(-2)

    def multiply(self) -> Values:
        return self._input() * self._activated(self._input(1)) if 1 in self.step.inputs else self._input()

    def similarity(self) -> Values:
        products = (self._input() * self._input(1)).unflatten(-1, (self.step.out.width, -1))
        dots = products.sum(-1) / products.shape[-1] ** 0.5
        return dots.sign() * dots.abs().clamp(min=LEAST_SIMILARITY).sqrt()

    def join(self) -> Values:
        args = self.step.args
        heads = self.step.out.width // (args["first_size"] + args["second_size"])
        numbers = torch.arange(max(heads, args["first_size"], args["second_size"]), device=self.memory[IDS].device)
        parts = (
            self._input(place)[..., numbers[:heads, None] * args[f"{name}_step"] + numbers[: args[f"{name}_size"]]]
            for place, name in zip(self.step.inputs, ("first", "second"), strict=False)
        )
        return torch.cat(list(parts), -1).flatten(-2)

    def _linear(self, name: str, inputs: Values) -> Values:
        product = self.product(self.step.weights[name], inputs).unflatten(0, self.memory[IDS].shape)
        bias = f"{name}_bias"
        return product + self._vector(bias, 0) if bias in self.step.weights else product

    def _activated(self, values: Values) -> Values:
        activation, cap = self.step.args["activation"], self.step.args.get("cap", 0)
        return cap * (values / cap).tanh() if activation == "SOFT_CAP" else _ACTIVATIONS[activation](values)

    def _gated(self, gate: Values, up: Values) -> Values:
        if self.step.args["activation"] != "CLAMPED_SWIGLU":
            return self._activated(gate) * up
        cap = self.step.args["cap"]
        gate = gate.clamp(max=cap)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-cap, cap) + 1)

    def matmul(self) -> Values:
        inputs = self._input().flatten(0, 1)
        if (stack := self.step.weights["first"]).experts > 1:
            heads = (
                self.product(stack.of_expert(head), own) for head, own in enumerate(inputs.chunk(stack.experts, -1))
            )
            return self._activated(torch.cat(list(heads), -1).unflatten(0, self.memory[IDS].shape))
        names = [name for name in ("first", "second", "third") if name in self.step.weights]
        return self._activated(torch.cat([self._linear(name, inputs) for name in names], -1))

    def gated(self) -> Values:
        inputs = self._input().flatten(0, 1)
        return self._gated(self._linear("gate", inputs), self._linear("up", inputs))

    def _rotated(self, heads: Values) -> Values:
        cosine, sine = self._input(2)[:, None].unflatten(-1, (-1, 2)).unbind(-1)
        pairs = cosine.shape[-1]
        shape, axis = ((2, pairs), -2) if self.step.args["neox_rope"] else ((pairs, 2), -1)
        before, turning, after = heads.tensor_split([first := self.step.args["unrotated"], first + 2 * pairs], -1)
        x, y = turning.unflatten(-1, shape).unbind(axis)
        rotated = torch.stack([x * cosine - y * sine, x * sine + y * cosine], axis).flatten(-2)
        return torch.cat([before, rotated, after], -1)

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
            has_values = 1 in self.step.inputs
            values = self._input(1).unflatten(-1, (-1, cache.value_size)) if has_values else k[..., : cache.value_size]
            self.memory[f"values {cache.number}"] = values
        return torch.cat([q, k], 2).flatten(2)

    def indexer(self) -> Values:
        size, wanted = self.step.args["block_tokens"], self.step.out.width
        keys = self._input(1)[:, None, size - 1 :: size]
        scores = (self._input().unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2) @ keys.mT).relu().sum(1)
        last_tokens = self._positions()[size - 1 :: size]
        scores = scores.masked_fill(last_tokens > self._positions()[:, None], -1)
        scores = functional.pad(scores, (0, max(wanted - len(last_tokens), 0)), value=-1)
        return scores.argsort(descending=True, stable=True)[..., :wanted].sort().values.to(scores.dtype)

    def _in_chosen_blocks(self) -> Values:
        """[chunks, 1, token, token that it may see]"""
        size, chosen, positions = self.step.args["block_tokens"], self._input(1).long(), self._positions()
        is_chosen = chosen.new_zeros(*chosen.shape[:2], chosen.shape[2] + len(positions) // size, dtype=torch.bool)
        is_open = positions // size == (positions[:, None] + 1) // size
        return (is_chosen.scatter(-1, chosen, True)[..., positions // size] | is_open)[:, None]

    def attention(self) -> Values:
        cache = self.step.state
        assert cache
        heads = self._input().unflatten(-1, (-1, cache.key_size)).transpose(1, 2)
        q = heads[:, ::2] if self.step.args["is_gated"] else heads
        group = self.step.args["heads"] // cache.kv_heads
        k = self.memory[f"keys {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        v = self.memory[f"values {cache.number}"].transpose(1, 2).repeat_interleave(group, 1)
        if length := self.step.args["temperature_length"]:
            q = q * (1 + self.step.args["temperature_scale"] * (self._positions()[:, None] // length).log1p())
        attended = self._attended(q, k, v, cache.window)
        if self.step.args["is_gated"]:
            attended = attended * heads[:, 1::2].sigmoid()
        return attended.transpose(1, 2).flatten(2)

    def _attended(self, q: Values, k: Values, v: Values, window: int) -> Values:
        length, scale, has_sinks = q.shape[2], self.step.args["score_scale"], "sinks" in self.step.weights
        cap = self.step.args["score_cap"]
        if not (has_sinks or cap or 1 in self.step.inputs or 0 < window < length):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (window or length))
        if 1 in self.step.inputs:
            mask = mask & self._in_chosen_blocks()
        if cap:
            return (cap * (q @ k.mT * (scale / cap)).tanh()).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        if has_sinks:  # a sink is a key and a value of zeros, whose score comes from the mask
            sinks = self.load(self.step.weights["sinks"]).reshape(-1, 1, 1).expand(-1, length, 1)
            mask = torch.cat([mask.to(q.dtype).log().expand(len(sinks), -1, -1), sinks], -1)[None]
            k, v = (functional.pad(side, (0, 0, 0, 1)) for side in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)

    def convolution(self) -> Values:
        """Computed taps are the same for every column."""
        values, dilation = self._input().mT, self.step.args["dilation"]
        if "taps" in self.step.computed:
            taps = values.new_tensor(self.step.computed["taps"]).expand(self.step.out.width, -1)
        else:
            taps = self.load(self.step.weights["taps"])
        padded = functional.pad(values, ((taps.shape[1] - 1) * dilation, 0))
        sums = functional.conv1d(padded, taps[:, None], dilation=dilation, groups=len(taps)).mT
        return self._activated(sums + self._vector("biases", 0))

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
        return recurrent_answers(*(part.transpose(1, 2) for part in parts)).transpose(1, 2).flatten(2)

    def selective_scan(self) -> Values:
        groups, heads = self.step.args["key_heads"], self.step.args["value_heads"]
        v, kq = self._input().tensor_split([self.step.out.width], -1)
        v = v.unflatten(-1, (heads, -1))
        k, q = kq.unflatten(-1, (2, groups, -1)).repeat_interleave(heads // groups, 3).unbind(2)
        time_steps = functional.softplus(self._input(1) + self._vector("time_biases", 0))
        parts = (q, k, v * time_steps[..., None], (self._vector("decay_rates", 0) * time_steps)[..., None])
        answers = recurrent_answers(*(part.transpose(1, 2) for part in parts)).transpose(1, 2)
        return (answers + v * self._in_groups("skips", 1, 0)).flatten(2)

    def select(self) -> Values:
        """Every token's logits are wanted."""
        return self._input()

    def route(self) -> Values:
        args = self.step.args
        scores = self._input().sigmoid() if args["is_sigmoid"] else self._input().softmax(-1)
        choices = scores + self._vector("biases", 0) if args["is_sigmoid"] else self._input()
        if args["groups"]:
            groups = choices.unflatten(-1, (args["groups"], -1))
            ranks = groups.topk(2).values.sum(-1).argsort(descending=True).argsort()
            choices = groups.masked_fill(ranks[..., None] >= args["groups_used"], -torch.inf).flatten(-2)
        experts = choices.topk(self.step.out.width // 2).indices
        shares = scores.gather(-1, experts)
        if not args["is_unnormalized"]:
            shares = shares / (shares.sum(-1, keepdim=True) + ROUTE_EPSILON)
        if "scales" in self.step.weights:
            shares = shares * self.load(self.step.weights["scales"])[0][experts]
        return torch.cat([experts.to(scores.dtype), shares], -1)

    def _of_expert(self, name: str, expert: int, inputs: Values, half: int | None = None) -> Values:
        """A product with its bias. `half` takes the gate's rows or the up's, where a matrix has both."""
        whole = self.step.weights[name].of_expert(expert)
        first, rows = (0, whole.rows) if half is None else (half * whole.rows // 2, whole.rows // 2)
        product = self.product(Part(whole.name, whole.first + first, rows), inputs)
        if biases := self.step.weights.get(f"{name}_bias"):
            return product + self.load(Part(biases.name, expert, 1))[0, first : first + rows]
        return product

    def _hidden_values(self, expert: int, inputs: Values) -> Values:
        if "gate" not in self.step.weights:
            return self._activated(self._of_expert("up", expert, inputs))
        if "up" in self.step.weights:
            return self._gated(self._of_expert("gate", expert, inputs), self._of_expert("up", expert, inputs))
        return self._gated(self._of_expert("gate", expert, inputs, 0), self._of_expert("gate", expert, inputs, 1))

    def experts(self) -> Values:
        inputs = self._input().flatten(0, 1)
        chosen, shares = self._input(1).flatten(0, 1).chunk(2, -1)
        total = inputs.new_zeros(len(inputs), self.step.out.width)
        for expert in range(self.step.weights["down"].experts):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            results = self._of_expert("down", expert, self._hidden_values(expert, inputs[tokens]))
            total.index_add_(0, tokens, results * shares[tokens, ranks, None])
        return total.unflatten(0, self.memory[IDS].shape)
