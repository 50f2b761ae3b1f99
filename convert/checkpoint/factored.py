"""An adapter's updates with no base under them. They stay factors while a family rearranges them like weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from .tensor import F32, Array, Tensor

NO_UPDATE = -1


@dataclass(frozen=True)
class Factors:
    """They stand for scale * left @ right."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    scale: float


@dataclass(frozen=True, eq=False)
class Factored(Tensor):
    """Each row is a row of one of the updates, or zeros. A change that rearrange.py lacks gives a plain tensor."""

    updates: tuple[Factors, ...]
    owners: Array  # for each row, the number of its update, or NO_UPDATE
    places: Array  # and its row in that update

    @staticmethod
    def zeros(name: str, path: Path, shape: tuple[int, ...]) -> "Factored":
        rows = int(np.prod(shape[:-1])) if len(shape) > 1 else shape[0]
        nowhere = np.broadcast_to(np.int32(NO_UPDATE), rows)
        return Factored(name, path, F32, shape, (), nowhere, nowhere)

    @staticmethod
    def of(update: Factors) -> "Factored":
        left, shape = update.left, (update.left.rows, update.right.row_size)
        owners, places = np.broadcast_to(np.int32(0), left.rows), np.arange(left.rows, dtype=np.int32)
        return Factored(left.name, left.path, F32, shape, (update,), owners, places)

    @staticmethod
    def joined(parts: Sequence["Factored"]) -> "Factored":
        """One below the other. Parts that were cut from one tensor still share its updates."""
        updates = {id(update): update for part in parts for update in part.updates}
        numbers = {key: number for number, key in enumerate(updates)}
        owners = np.concatenate(
            [
                np.array([*(numbers[id(each)] for each in part.updates), NO_UPDATE], np.int32)[part.owners]
                for part in parts
            ]
        )
        places = np.concatenate([part.places for part in parts])
        first = next((part for part in parts if part.updates), parts[0])
        shape = (len(owners), first.row_size)
        return replace(first, shape=shape, updates=tuple(updates.values()), owners=owners, places=places)

    def with_rows(self, rows: slice | Array) -> "Factored":
        owners = self.owners[rows]
        return replace(self, shape=(len(owners), self.row_size), owners=owners, places=self.places[rows])

    def scaled(self, factor: float) -> "Factored":
        return replace(self, updates=tuple(replace(each, scale=each.scale * factor) for each in self.updates))

    @property
    def matrices(self) -> list["Factored"]:
        """Those of a stack, or itself."""
        rows = self.shape[-2]
        return [self.with_rows(slice(first, first + rows)) for first in range(0, self.rows, rows)]

    def _used_updates(self) -> dict[int, Factors]:
        return {owner: self.updates[owner] for owner in np.unique(self.owners).tolist() if owner != NO_UPDATE}

    @property
    def rank(self) -> int:
        return sum(update.right.rows for update in self._used_updates().values())

    def factors(self, rank: int) -> tuple[Tensor, Tensor]:
        """The left and the right matrix whose product this is. Each update has ranks of its own, and zeros follow."""
        used = self._used_updates()
        starts = list(accumulate((update.right.rows for update in used.values()), initial=0))

        def read_left(first: int, count: int) -> Array:
            values = np.zeros((count, rank), F32)
            for (owner, update), start in zip(used.items(), starts, strict=False):
                is_own = self.owners[first : first + count] == owner
                if (places := self.places[first : first + count][is_own]).size:
                    rows = update.left.floats(int(places.min()), int(np.ptp(places)) + 1)[places - places.min()]
                    values[is_own, start : start + rows.shape[1]] = update.scale * rows
            return values

        def read_right(first: int, count: int) -> Array:
            padding = np.zeros((rank - starts[-1], self.row_size), F32)
            return np.vstack([*(update.right.floats() for update in used.values()), padding])[first : first + count]

        return self.derive(read_left, shape=(self.rows, rank)), self.derive(read_right, shape=(rank, self.row_size))

    def read(self, first: int, count: int) -> Array:
        rows = self.with_rows(slice(first, first + count))
        left, right = rows.factors(max(rows.rank, 1))
        return np.asarray(left.floats() @ right.floats())
