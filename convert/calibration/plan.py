"""The engine's plan of a model, as gs_describe_plan gives it. native/plan/ops.h says what each op means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class View(NamedTuple):
    """Some columns of a buffer, whose width is the stride."""

    buffer: int
    column: int
    width: int
    stride: int


class Part(NamedTuple):
    """The rows of a tensor that make one weight: all, one expert's, or half of a fused pair."""

    name: str
    first: int
    rows: int
    experts: int = 1  # in the stack that starts with these rows

    def of_expert(self, expert: int) -> "Part":
        return Part(self.name, self.first + expert * self.rows, self.rows)


class State(NamedTuple):
    number: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int
    floats: int


@dataclass(frozen=True)
class Step:
    op: str
    layer: int  # -1 before and after the layers
    inputs: Mapping[int, View]  # those that are present, by their place
    out: View
    weights: Mapping[str, Part]
    computed: Mapping[str, list[float]]  # the weights that are no tensor of the file; of a matrix, its first row
    state: State | None
    args: Mapping[str, Any]
    scale: float
    accumulates: bool

    @property
    def cache_keys(self) -> set[int | str]:
        """Under which a memory has the step's cache."""
        return {f"{side} {self.state.number}" for side in ("keys", "values")} if self.state else set()


def read_steps(described: Mapping[str, Any]) -> list[Step]:
    states = {number: State(number, **state) for number, state in enumerate(described["states"])}
    return [
        Step(
            op=step["op"],
            layer=step["layer"],
            inputs={place: View(**view) for place, view in enumerate(step["in"]) if view},
            out=View(**step["out"]),
            weights={name: Part(**each) for name, each in step["weights"].items() if isinstance(each, dict)},
            computed={name: each for name, each in step["weights"].items() if isinstance(each, list)},
            state=states.get(step.get("state")),
            args=step["args"],
            scale=step["scale"],
            accumulates=step["accumulates"],
        )
        for step in described["steps"]
    ]


def needed_later(parts: Sequence[Sequence[Step]]) -> list[set[int | str]]:
    """For the start of each part of a plan, the buffers and caches whose values there are still to be read."""
    needed: set[int | str] = set()
    first_use = {step.state: step for steps in reversed(parts) for step in reversed(steps)}
    at_starts = []
    for steps in reversed(parts):
        for step in reversed(steps):
            if step.accumulates or step.out.width < step.out.stride:
                needed.add(step.out.buffer)
            else:
                needed.discard(step.out.buffer)
            needed |= {view.buffer for view in step.inputs.values()}
            needed = needed - step.cache_keys if step is first_use[step.state] else needed | step.cache_keys
        at_starts.append(set(needed))
    return at_starts[::-1]
