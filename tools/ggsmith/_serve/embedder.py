"""The one thread that drives an embedder or a reranker. Requests take turns at it, a few batches at a time."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from .._binding.handles import PromptChoice
from .._generate.context import Context
from .._generate.embedding import Results, slices
from .._generate.loaded_model import LoadedModel
from .errors import context_exceeded, shutting_down
from .metrics import Metrics

# About two batches. A request waits for one turn of each other, and one that is cancelled ends with its turn.
TURN_CHARACTERS, TURN_TOKENS = 4096, 1024

_Input = TypeVar("_Input", str, list[int])


class Embedder:
    def __init__(self, model: LoadedModel, context: Context, metrics: Metrics) -> None:
        self._model, self._context, self._metrics = model, context, metrics
        self._thread = ThreadPoolExecutor(1, "embedder")
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True

    def join(self) -> None:
        self._thread.shutdown()

    async def run_texts(
        self, texts: Sequence[str], query: str | None, prompt: PromptChoice, *, truncates: bool, param: str
    ) -> Results:
        """Their vectors, or with a query their scores. `param` is the field that an error names."""

        def run(part: Sequence[str]) -> Results:
            return self._context.run_texts(self._model.handle, part, query, prompt)

        parts = [texts[part] for part in slices(texts, len(query or "") + 1, TURN_CHARACTERS)]
        return await self._in_turns(run, parts, truncates, param)

    async def run_tokens(self, texts: Sequence[list[int]], param: str) -> Results:
        """These are never cut, since only the client knows which of their tokens must stay."""

        def run(part: Sequence[list[int]]) -> Results:
            vectors = np.empty((len(part), self._model.handle.vector_width), np.float32)
            self._context.embed_tokens(part, vectors)
            return Results(vectors, list(map(len, part)), [0] * len(part))

        for index, ids in enumerate(texts):
            if len(ids) > self._context.length:
                raise context_exceeded(
                    f"{param}.{index} has {len(ids)} tokens", self._context.length, "Split it", param
                )
        return await self._in_turns(run, [texts[part] for part in slices(texts, 0, TURN_TOKENS)], False, param)

    def _turn(self, run: Callable[[Sequence[_Input]], Results], part: Sequence[_Input]) -> Results:
        if self._is_stopping:
            raise shutting_down()
        start = time.monotonic()
        results = run(part)
        self._metrics.busy_seconds.inc(time.monotonic() - start)
        self._metrics.prompt_tokens.inc(sum(results.tokens))
        return results

    async def _in_turns(
        self, run: Callable[[Sequence[_Input]], Results], parts: list[Sequence[_Input]], truncates: bool, param: str
    ) -> Results:
        values, tokens, dropped = [], list[int](), list[int]()
        for part in parts:
            if self._is_stopping:
                raise shutting_down()
            results = await asyncio.wrap_future(self._thread.submit(self._turn, run, part))
            for index, (kept, cut) in enumerate(zip(results.tokens, results.dropped, strict=True), len(tokens)):
                if cut and not truncates:
                    size = f"{param}.{index} has {kept + cut} tokens"
                    raise context_exceeded(size, self._context.length, "Split it, or set truncate to true", param)
            values.append(results.values)
            tokens += results.tokens
            dropped += results.dropped
        return Results(np.concatenate(values), tokens, dropped)
