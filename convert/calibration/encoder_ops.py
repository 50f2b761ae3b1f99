"""The ops of an embedder or a reranker, whose tokens may see later ones."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from .ops import Ops, Values


@dataclass(frozen=True)
class EncoderOps(Ops):
    window_radius: int

    def _attended(self, q: Values, k: Values, v: Values, window: int) -> Values:
        if (kind := self.step.args["mask"]) == "CAUSAL":
            return super()._attended(q, k, v, window)
        mask = None
        if kind == "IMAGE_WINDOW":
            places = torch.arange(q.shape[2], device=q.device)
            mask = (places[:, None] - places).abs() <= self.window_radius
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=self.step.args["score_scale"])
