"""An embedder's or a reranker's source, run by transformers in F32, with sentence-transformers' modules after it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from .._convert.checkpoint.tensor import Array
from .._convert.encoder import Encoder
from .._convert.encoders.common.head import DENSE_PREFIX, FIRST_DENSE_NUMBER
from .._convert.source_model import Checkpoint
from .lazy_weights import lazy_weight
from .reference import config_of, quietly
from .source_tokenizer import SourceTokenizer

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda values: values,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
# From the states that count, [tokens, width], and their places in the text, counted from 1.
_POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, places: states[0],
    "lasttoken": lambda states, places: states[-1],
    "max": lambda states, places: states.amax(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: places @ states / places.sum(),
}


def _load(checkpoint: Checkpoint, encoder: Encoder) -> Any:
    """transformers gets a plain checkpoint's tensors as they are stored, and does its own renaming."""
    config = config_of((encoder.config if encoder.family.aliases else checkpoint.config).fields)
    weights = checkpoint.stored
    if not checkpoint.is_plain:
        usual = checkpoint.weights.items()
        weights = {name.removeprefix("model.").replace("self_attn.qkv_proj", "attn.Wqkv"): t for name, t in usual}
    classes = transformers.MODEL_MAPPING
    if encoder.answer_ids:
        classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    elif encoder.ranks and not encoder.head.modules.ends_in_score:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    state = {name: lazy_weight(tensor) for name, tensor in weights.items()}
    return classes[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, local_files_only=True
    )


class EncoderReference:
    def __init__(self, checkpoint: Checkpoint, limit: int) -> None:
        """Texts are cut to `limit` tokens."""
        assert checkpoint.encoder
        self._checkpoint, self._encoder, self._limit = checkpoint, checkpoint.encoder, limit
        self._tokenizer = SourceTokenizer(checkpoint.vocabulary.tokenizer)
        self._dense = {name: lazy_weight(tensor) for name, tensor in self._encoder.dense_weights.items()}
        with quietly(checkpoint):
            self._model = _load(checkpoint, self._encoder)

    def _ids_in_template(self, template: str, fields: dict[str, str]) -> list[int]:
        start, _, ending = template.rpartition("{document}")
        for name in ("prompt", "query"):
            start = start.replace(f"{{{name}}}", fields[name])
        ids, kept = (self._tokenizer.encode_bare(each) for each in (start + fields["document"] + ending, ending))
        return ids if len(ids) <= self._limit else ids[: self._limit - len(kept)] + kept

    def _inputs(self, text: str, query: str | None, prompt: str) -> dict[str, torch.Tensor]:
        if templates := self._encoder.templates:
            fields = {"prompt": prompt, "query": query or "", "document": text}
            ids = self._ids_in_template(templates.prompted if prompt else templates.plain, fields)
            return {"input_ids": torch.tensor([ids])}
        texts = [prompt + text] if query is None else [prompt + query, text]
        ids, types = self._tokenizer.encode_cut(texts, self._limit)
        typed = {"token_type_ids": torch.tensor([types])} if self._encoder.uses_token_types else {}
        return {"input_ids": torch.tensor([ids]), **typed}

    def _unpooled(self, prompt: str) -> int:
        if self._encoder.head.modules.pools_prompt or self._encoder.templates or not prompt:
            return 0
        ids = self._tokenizer.encode(prompt)
        return len(ids) - (ids[-1] in self._checkpoint.vocabulary.tokenizer.added)

    def _vector(self, states: torch.Tensor, prompt: str) -> torch.Tensor:
        head, first = self._encoder.head, min(self._unpooled(prompt), len(states) - 1)
        places = torch.arange(first + 1.0, len(states) + 1)
        vector = torch.cat([_POOLINGS[name](states[first:], places) for name in head.poolings])
        for number, layer in enumerate(head.modules.dense, FIRST_DENSE_NUMBER):
            weight, bias = (self._dense.get(f"{DENSE_PREFIX}{number}.linear.{part}") for part in ("weight", "bias"))
            vector = _ACTIVATIONS[layer.activation](functional.linear(vector, weight, bias))
            if layer.norm_folder is not None:
                gain, shift = (self._dense[f"{DENSE_PREFIX}{number}.norm.{part}"] for part in ("weight", "bias"))
                vector = functional.layer_norm(vector, vector.shape, gain, shift)
        vector = functional.normalize(vector, dim=0) if head.modules.normalizes else vector
        return vector[: self._encoder.key("ggsmith.vector_length")]

    def _score(self, inputs: dict[str, torch.Tensor], prompt: str) -> torch.Tensor:
        if answers := self._encoder.answer_ids:
            yes, *no = self._model(**inputs, logits_to_keep=1).logits[0, -1, answers]
            logit = yes - sum(no)
        elif self._encoder.head.modules.ends_in_score:
            logit = self._vector(self._model(**inputs)[0][0], prompt)[0]
        else:
            logit = self._model(**inputs).logits[0, 0]
        return logit.sigmoid() if self._encoder.head.has_sigmoid else logit

    def _result(self, text: str, query: str | None, prompt: str) -> torch.Tensor:
        inputs = self._inputs(text, query, prompt)
        return self._vector(self._model(**inputs)[0][0], prompt) if query is None else self._score(inputs, prompt)

    def results(self, texts: Sequence[str], query: str | None) -> Array:
        """Their vectors, or with a query their scores, after the default prompt."""
        with quietly(self._checkpoint):
            return np.asarray(torch.stack([self._result(t, query, self._encoder.head.default_prompt) for t in texts]))
