"""The sums of the products of a matrix's inputs with each other."""

import torch

from .ops import Values

BAND_COLUMNS = 192  # narrower bands would slow the products down by more than they save
FLOOR = 0.01  # of the typical square, for inputs that the text hardly uses


class Moments:
    """They are symmetric, so only the bands up to the diagonal are summed."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._lower, self.tokens = torch.zeros(columns, columns, device=device), 0

    @classmethod
    def of(cls, values: Values) -> "Moments":
        moments = cls(values.shape[1], values.device)
        moments.add(values)
        return moments

    def add(self, values: Values) -> None:
        """[tokens, columns]"""
        self.tokens += len(values)
        band = max(BAND_COLUMNS, values.shape[1] // 16)
        for start in range(0, values.shape[1], band):
            end = start + band
            self._lower[start:end, :end].addmm_(values[:, start:end].T, values[:, :end])

    @property
    def are_finite(self) -> bool:
        return bool(self._lower.diagonal().isfinite().all())

    @property
    def shortage(self) -> float:
        """Columns for each token."""
        return len(self._lower) / max(self.tokens, 1)

    def raised(self, own_share: float, typical_share: float) -> Values:
        """The whole matrix, with each square raised by shares of itself and of the median one."""
        squares, whole = self._lower.diagonal(), self._lower.tril(-1)
        whole = whole + whole.T
        typical = squares.median() or squares.mean() or 1
        whole.diagonal().copy_((1 + own_share) * squares + (FLOOR + typical_share) * typical)
        return whole
