"""How a tensor of a GGUF file is made from a checkpoint's. Text models and towers both describe theirs this way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...checkpoint.factored import Factored
from ...checkpoint.rearrange import stacked
from ...checkpoint.tensor import F32, Tensor

Shape = tuple[int, ...]
Change = Callable[[Tensor], Tensor]


class Source(NamedTuple):
    """A tensor that the checkpoint must have."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class Weight:
    """Several sources are joined. A source that several weights name is split among them."""

    target: str  # GGUF's name
    sources: tuple[Source, ...]
    combine: Callable[[list[Tensor]], Tensor]

    def made_from(self, find: Callable[[Source], Tensor]) -> Tensor:
        return self.combine([find(source) for source in self.sources])


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def parameter(source: str, target: str, shape: Shape, change: Change = unchanged) -> Weight:
    """One tensor, by its whole names."""
    return Weight(target, (Source(source, shape),), lambda tensors: change(tensors[0]))


def module(source: str, target: str, shape: Shape, bias: bool = False, change: Change = unchanged) -> list[Weight]:
    """A module's weight, and perhaps its bias. `shape` is the stored weight's, and `change` applies to both."""
    weights = [parameter(f"{source}.weight", f"{target}.weight", shape, change)]
    if bias:
        weights.append(parameter(f"{source}.bias", f"{target}.bias", shape[:1], change))
    return weights


def stack_of(sources: Iterable[str], target: str, shape: Shape) -> Weight:
    """Tensors of one shape, along a new first dimension."""
    return Weight(target, tuple(Source(name, shape) for name in sources), stacked)


def scaled(weight: Weight, factor: float) -> Weight:
    """For a multiplier that GGUF has no key for."""

    def combine(tensors: list[Tensor]) -> Tensor:
        tensor = weight.combine(tensors)
        if isinstance(tensor, Factored):
            return tensor.scaled(factor)
        return tensor.derive(lambda first, count: tensor.floats(first, count) * factor, F32)

    return weight if factor == 1 else Weight(weight.target, weight.sources, combine)


def within(source_prefix: str, target_prefix: str, weights: Iterable[Weight]) -> list[Weight]:
    """Puts weights into a layer, or into another part of a model."""
    placed = []
    for weight in weights:
        sources = tuple(Source(source_prefix + name, shape) for name, shape in weight.sources)
        placed.append(Weight(target_prefix + weight.target, sources, weight.combine))
    return placed
