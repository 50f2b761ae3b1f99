"""A text on its way through a model, in batches that all pass a step before any takes the next."""

import torch

from ..options import MOST_USUAL_CHUNKS
from ..texts import spread
from .network import Network
from .ops import IDS, LookUp, Memory, Multiply, Values, read
from .plan import Step, View

# The buffers of so few tokens are used again by the allocator. Larger ones would come fresh from the system each time.
BATCH_TOKENS = 2048
# More tokens than these gain little, except that each expert sees only a part of them.
ENOUGH_TOKENS, ENOUGH_TOKENS_PER_COLUMN = 8192, 5

Batch = list[list[int]]  # of chunks


def _enough_tokens(network: Network) -> int:
    products = (step for layer in network.layers for step in layer if step.op in ("matmul", "gated"))
    return max(ENOUGH_TOKENS, ENOUGH_TOKENS_PER_COLUMN * max(step.inputs[0].width for step in products))


def usual_chunks(network: Network, length: int) -> int:
    has_experts = any(step.op == "experts" for layer in network.layers for step in layer)
    return MOST_USUAL_CHUNKS if has_experts else min(_enough_tokens(network) // length, MOST_USUAL_CHUNKS)


def paired_first(network: Network, chunks: list[list[int]]) -> tuple[list[Batch], list[Batch]]:
    """The batches that pass the exact model too, which only shows how the other drifts from it, and the others."""
    length = len(chunks[0])
    paired, size = spread(chunks, _enough_tokens(network) // length), max(BATCH_TOKENS // length, 1)
    others = [chunk for chunk in chunks if not any(chunk is each for each in paired)]
    first, second = ([own[at : at + size] for at in range(0, len(own), size)] for own in (paired, others))
    return first, second


class Stream:
    def __init__(self, network: Network, batches: list[Batch], look_up: LookUp | None = None) -> None:
        self._network, self.batches = network, [network.begin(chunks, look_up) for chunks in batches]
        self._written: set[int | str] = set()

    def rows(self, batch: int, view: View) -> Values:
        """[tokens, columns]"""
        return read(self.batches[batch], view).flatten(0, 1)

    def _after(self, step: Step, memory: Memory, needed: set[int | str]) -> None:
        self._written |= {step.out.buffer, *step.cache_keys}
        for key in memory.keys() - needed:
            del memory[key]

    def run(self, step: Step, multiply: Multiply, needed: set[int | str]) -> None:
        """Only what is `needed` stays in memory."""
        for memory in self.batches:
            self._network.run_step(step, memory, multiply)
            self._after(step, memory, needed)

    def run_at_once(self, step: Step, multiply: Multiply, needed: set[int | str]) -> None:
        """Each matrix then gets all its inputs in one call. The step may not have a cache."""
        keys = self.batches[0].keys() & {IDS, step.out.buffer, *(view.buffer for view in step.inputs.values())}
        whole = {key: torch.cat([memory[key] for memory in self.batches]) for key in keys}
        self._network.run_step(step, whole, multiply)
        results = whole[step.out.buffer].split([len(memory[IDS]) for memory in self.batches])
        for memory, own in zip(self.batches, results, strict=True):
            memory[step.out.buffer] = own
            self._after(step, memory, needed)

    @property
    def changes(self) -> list[Memory]:
        """What the steps have written. The rest, which may be many times larger, is as at the start."""
        return [{key: memory[key] for key in self._written & memory.keys()} for memory in self.batches]

    @changes.setter
    def changes(self, saved: list[Memory]) -> None:
        for memory, own in zip(self.batches, saved, strict=True):
            memory |= own
            self._written |= own.keys()
