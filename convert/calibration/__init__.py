"""Better files from running the model: --calibrate, --size and importance matrices. Only this package needs torch."""

import importlib.util
import os

from ..._errors import Error

if not importlib.util.find_spec("torch"):
    raise Error("measuring a model needs torch. Run `pip install '.[calibrate]'` in ggsmith's checkout.")

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch maps each large result afresh, and small pages are slow

from .stages import improved

__all__ = ["improved"]
