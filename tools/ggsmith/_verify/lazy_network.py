"""Runs the engine's plan of a file in torch, on other tensors than the file's. They stay on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.nn import functional

from .._convert.calibration.network import Network
from .._convert.calibration.ops import Values
from .._convert.calibration.plan import Part
from .._convert.checkpoint.rearrange import row_range
from .._convert.checkpoint.tensor import Array, Tensor
from .._generate.loaded_model import LoadedModel
from .lazy_weights import lazy_weight


class LazyNetwork(Network):
    def __init__(self, path: Path, model: LoadedModel, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(path, model)
        self.device = torch.device("cpu")
        self.file.tensors = cast(Any, tensors)  # only their values are read

    def weights(self, part: Part) -> Values:
        tensor = self.file.tensors[part.name]
        if len(tensor.shape) == 1:
            return lazy_weight(tensor)[None]
        return lazy_weight(row_range(tensor, part.first, part.rows))

    def exactly(self, part: Part, inputs: Values) -> Values:
        return functional.linear(inputs, self.weights(part))

    def logits_of(self, ids: list[int]) -> Array:
        memory = self.begin([ids])
        for steps in self.layers:
            memory = self.run(steps, memory, self.exactly)
        return np.asarray(self.logits(memory, self.exactly)[0])
