"""Better files from running the model: --calibrate, --size and importance matrices. Only this package needs torch."""

import os

from ..._errors import check_installed

check_installed("measuring a model", "torch", "calibrate")

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch maps each large result afresh, and small pages are slow

from .stages import improver  # noqa: E402

__all__ = ["improver"]
