"""The tensors that one quantized linear layer is stored as."""

from collections.abc import Callable

from ...._errors import Error
from ..tensor import Array, Stored, Tensor, Weights
from .settings import REMEDY


class Module:
    """Takes one linear layer's tensors out of the checkpoint's."""

    def __init__(self, weights: Weights, packed: Tensor) -> None:
        self._weights, self._packed, self.name = weights, packed, packed.name.rpartition(".")[0]

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._weights

    def peek(self, part: str) -> Stored:
        if not isinstance(tensor := self._weights.get(f"{self.name}.{part}"), Stored):
            raise Error(f"{self._packed.origin} is quantized, but {self.name}.{part} is missing. {REMEDY}")
        return tensor

    def take(self, part: str) -> Stored:
        tensor = self.peek(part)
        del self._weights[f"{self.name}.{part}"]
        return tensor

    def require(self, fits: object) -> None:
        if not fits:
            raise Error(f"{self._packed.origin} does not fit its scales or quantization_config. {REMEDY}")

    def take_groups(self, part: str, columns: int, groups: int) -> Callable[[], Array]:
        """Gives a reader of each column's group, for weights that were quantized in the order of their activations."""
        stored = self.take(part)
        self.require(stored.shape == (columns,) and stored.dtype.kind == "i")

        def read() -> Array:
            indices = stored.read(0, columns).ravel()
            self.require(indices.min() >= 0 and indices.max() < groups)
            return indices

        return read
