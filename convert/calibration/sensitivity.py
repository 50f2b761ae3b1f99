"""Measures what each type would cost in each matrix, and spends a file's bytes where they help most.

A small change of the weights moves the KL divergence by half the mean square of the change in the log-likelihood of
tokens that the model itself draws. One backward pass gives that for every matrix. In an embedder, the change of its
vectors along random directions does the same for their squared error.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from ..options import Progress
from ..quantize.encoding import quantized
from ..quantize.importance import relative
from ..quantize.mixes import FLOATS
from .feedback import Curvature
from .moments import Moments
from .network import Network
from .ops import IDS, Memory, Values
from .plan import Part

SAMPLED_ROWS = 96

Costs = dict[str, dict[Type, float]]


class _Survey:
    def __init__(self, network: Network, choices: Mapping[str, list[Type]], has_feedback: bool) -> None:
        self._network, self._choices, self._has_feedback = network, choices, has_feedback
        self._chance = torch.Generator().manual_seed(0)
        self._seen: dict[Part, list[tuple[Values, Values, Values]]] = defaultdict(list)
        self.costs: Costs = {name: dict.fromkeys(types, 0.0) for name, types in choices.items()}

    def watching(self, part: Part, inputs: Values) -> Values:
        def note(gradient: Values) -> None:
            squares = gradient.square()
            self._seen[part].append((inputs.detach(), squares.sum(0), squares.sum(1)))

        outputs = self._network.exactly(part, inputs)
        if part.name in self._choices and len(inputs):
            outputs.register_hook(note)
        return outputs

    def draw(self, logits: Values) -> Values:
        return torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=self._chance)[:, 0].to(logits.device)

    def draw_direction(self, vectors: Values) -> Values:
        return torch.randn(vectors.shape, generator=self._chance).to(vectors.device)

    def add(self, name: str, weights: Values, by_row: Values, by_column: Values) -> None:
        """An error costs its square times its row's factor and its column's. Rows are sampled by their likely cost."""
        weights, by_row, by_column = weights.cpu(), by_row.cpu().double(), by_column.cpu().double()
        if not (likely := by_row * weights.square().mean(1)).sum() > 0:
            return
        rows = torch.multinomial(likely, SAMPLED_ROWS, replacement=True, generator=self._chance)
        shares, sample = by_row[rows] * likely.sum() / likely[rows] / SAMPLED_ROWS, weights[rows].numpy()
        importance = relative(by_column.numpy()) if self._has_feedback else None
        for type_ in (type_ for type_ in self._choices[name] if type_ not in FLOATS):
            errors = gguf.dequantize(quantized(sample, type_, importance, name), type_).reshape(sample.shape) - sample
            self.costs[name][type_] += float(shares @ torch.tensor(errors).double().square() @ by_column)

    def settle(self) -> None:
        """A token's inputs count by the size of its gradient."""
        for part, seen in self._seen.items():
            inputs = torch.cat([own * by_token.sqrt()[:, None] for own, _, by_token in seen])
            by_row = torch.stack([by_row for _, by_row, _ in seen]).sum(0)
            by_column = inputs.square().sum(0) * (
                Curvature(Moments.of(inputs)).shares_left if self._has_feedback else 1
            )
            self.add(part.name, self._network.weights(part), by_row / by_row.sum().clamp(min=1e-30), by_column)
        self._seen.clear()


def _watched(memory: Memory) -> Memory:
    """A copy whose values collect their gradients. The angles, which all chunks share, depend on no weight."""
    return {key: values.detach().requires_grad_(values.ndim > 2) for key, values in memory.items()}


def _gradients(watched: Memory) -> Memory:
    return {key: values.grad for key, values in watched.items() if values.grad is not None}


def _pass_back(memory: Memory, gradients: Memory) -> None:
    torch.autograd.backward([memory[key] for key in gradients], list(gradients.values()))


def _survey_output(network: Network, memory: Memory, survey: _Survey) -> Memory:
    """Gives the gradients after the last layer. Logits are large, so it takes one chunk at a time."""
    watched = _watched(memory)
    if not network.output:
        vectors = network.vectors(watched)
        vectors.backward(survey.draw_direction(vectors))
        return _gradients(watched)
    for chunk in range(len(memory[IDS])):
        logits = network.logits({key: values[chunk : chunk + 1] for key, values in watched.items()}, survey.watching)[0]
        torch.nn.functional.cross_entropy(logits, survey.draw(logits), reduction="sum").backward()
    return _gradients(watched)


def _survey_tables(network: Network, chunks: list[list[int]], gradients: Memory, survey: _Survey) -> None:
    looked_up: list[tuple[Part, Values, Values]] = []

    def look_up(table: Part, numbers: Values) -> Values:
        looked_up.append((table, numbers, rows := network.rows(table, numbers).requires_grad_()))
        return rows

    _pass_back(network.begin(chunks, look_up), gradients)
    for table, numbers, rows in looked_up:
        if table.name in survey.costs:
            squares = rows.grad.square().flatten(0, -2)
            distinct, places = numbers.flatten().unique(return_inverse=True)
            by_row = squares.new_zeros(len(distinct)).index_add_(0, places, squares.sum(1))
            survey.add(table.name, network.rows(table, distinct), by_row, squares.sum(0) / squares.sum())


def measure_costs(
    network: Network, chunks: list[list[int]], choices: Mapping[str, list[Type]], has_feedback: bool, progress: Progress
) -> Costs:
    """In units that are the same for all matrices. Only one layer's weights and gradients are held at a time."""
    survey, total = _Survey(network, choices, has_feedback), 3 * len(network.layers)
    memories = [network.begin(chunks)]
    with torch.no_grad():
        for steps in network.layers:
            progress("measuring", len(memories) - 1, total)
            memories.append(network.run(steps, memories[-1], network.exactly))
    gradients = _survey_output(network, memories.pop(), survey)
    for steps in reversed(network.layers):
        survey.settle()
        watched = _watched(memories.pop())
        _pass_back(network.run(steps, watched, survey.watching), gradients)
        gradients = _gradients(watched)
        progress("measuring", total - 2 * len(memories), total)
    survey.settle()
    _survey_tables(network, chunks, gradients, survey)
    return survey.costs


def best_types(costs: Costs, size_of: Callable[[str, Type], int], spare_bytes: int) -> dict[str, Type]:
    """From the smallest types up, it takes the step that gains most for its bytes, among those that still fit."""
    chosen = {name: min(own, key=lambda type_: (size_of(name, type_), own[type_])) for name, own in costs.items()}

    def best_step(name: str) -> list[tuple[float, int, str, Type]]:
        steps = (
            (cost - costs[name][chosen[name]], size_of(name, type_) - size_of(name, chosen[name]), type_)
            for type_, cost in costs[name].items()
        )
        return sorted(
            (change / max(added, 1), added, name, type_)
            for change, added, type_ in steps
            if change < 0 <= added <= spare_bytes
        )[:1]

    heapq.heapify(waiting := [step for name in costs for step in best_step(name)])
    while waiting:
        _, added, name, type_ = heapq.heappop(waiting)
        if added <= spare_bytes:
            chosen[name], spare_bytes = type_, spare_bytes - added
        for step in best_step(name):
            heapq.heappush(waiting, step)
    return chosen
