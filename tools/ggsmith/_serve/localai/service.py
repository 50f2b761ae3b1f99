"""The service's calls. One model is loaded at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from prometheus_client import REGISTRY

from ..._errors import Error
from .. import embeddings, tokens
from ..desk import Parsed
from ..errors import ApiError
from ..fields import RequestBody
from ..log import Log, counts_of
from ..spool import Spool
from . import protocol
from .calls import NOT_LOADED, Call, Method, parsed, text_of
from .loading import Served, open_model
from .predicting import Answers, Prediction
from .protocol import Message, messages
from .quantizing import Quantizer

_Body = TypeVar("_Body", bound=Parsed)
_Fields = TypeVar("_Fields", bound=RequestBody)
LARGEST_INT32 = 2**31 - 1


def _reader(served: Served, kind: Any, convert: Callable[[Message], _Body]) -> Callable[[bytes], _Body]:
    def read(raw: bytes) -> _Body:
        request = parsed(kind, raw)
        served.check_identity(request)
        return convert(request)

    return read


class Service:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._served: Served | None = None
        self._changing = asyncio.Lock()  # held while a model is loaded or freed
        self._quantizer = Quantizer()

    def methods(self) -> dict[str, Method]:
        return {
            "Health": self._health,
            "Status": self._status,
            "GetMetrics": self._metrics,
            "LoadModel": self._load_model,
            "Free": self._free,
            "Predict": lambda call: self._predict(call, streams=False),
            "PredictStream": lambda call: self._predict(call, streams=True),
            "Embedding": self._embedding,
            "Rerank": self._rerank,
            "TokenizeString": self._tokenize,
            "StartQuantization": self._start_quantization,
            "QuantizationProgress": self._quantization_progress,
            "StopQuantization": self._stop_quantization,
        }

    async def close(self) -> None:
        """It does not wait for the engine."""
        if self._served:
            self._served.desk.close()
        await self._quantizer.stop_all()

    async def _health(self, call: Call) -> None:
        await call.send(messages.Reply(message=b"OK"))

    async def _status(self, call: Call) -> None:
        state = protocol.READY if self._served else protocol.UNINITIALIZED
        if self._changing.locked() or self._quantizer.is_busy or (self._served and self._served.desk.taken):
            state = protocol.BUSY
        resident = int(REGISTRY.get_sample_value("process_resident_memory_bytes") or 0)
        memory = {"total": resident, "breakdown": [{"key": "rss", "value": resident}]}
        await call.send(messages.StatusResponse(state=state, memory=memory))

    async def _metrics(self, call: Call) -> None:
        names = ("generated_tokens", "prompt_tokens", "busy_seconds")
        registry = self._served and self._served.desk.metrics.registry
        generated, prompt, seconds = (
            (registry and registry.get_sample_value(f"ggsmith_{n}_total")) or 0 for n in names
        )
        await call.send(
            messages.MetricsResponse(
                tokens_per_second=seconds and generated / seconds,
                tokens_generated=min(int(generated), LARGEST_INT32),
                prompt_tokens_processed=min(int(prompt), LARGEST_INT32),
            )
        )

    async def _unload(self) -> None:
        served, self._served = self._served, None
        if served:
            served.desk.close()
            await asyncio.to_thread(served.desk.join)
            await asyncio.to_thread(served.desk.model.close)

    async def _change_model(self, options: Message | None) -> Message:
        """A file that cannot be opened leaves the old model. That goes before the new one takes memory."""
        async with self._changing:
            if options is None:
                await self._unload()
                return messages.Result(success=True, message="freed")
            try:
                with contextlib.ExitStack() as on_failure:
                    model, choices = await asyncio.to_thread(open_model, options)
                    on_failure.enter_context(model)
                    await self._unload()
                    self._served = await asyncio.to_thread(Served, model, choices, options.Model)
                    on_failure.pop_all()
            except Error as error:
                self._log.write(f"error: {text_of(error)!a}")
                return messages.Result(message=text_of(error))
            self._log.write(message := f"loaded {model.handle.path!a} ({self._served.desk})")
            return messages.Result(success=True, message=message)

    async def _load_model(self, call: Call) -> None:
        options = await call.request(messages.ModelOptions)
        await call.send(await asyncio.shield(self._change_model(options)))

    async def _free(self, call: Call) -> None:
        await call.send(await asyncio.shield(self._change_model(None)))

    @contextlib.asynccontextmanager
    async def _admitted(self, call: Call) -> AsyncIterator[tuple[Served, Spool]]:
        served = self._served
        if not served:
            raise ApiError("model not loaded. Call LoadModel first.", NOT_LOADED)
        async with call.admitted(served.desk) as spool:
            yield served, spool

    async def _predict(self, call: Call, streams: bool) -> None:
        async with self._admitted(call) as (served, spool):
            desk, start, patience = served.desk, time.monotonic(), served.choices.send_seconds
            read = _reader(served, messages.PredictOptions, Prediction.of)
            reply = await desk.unless_closed(desk.plan(spool, read, lambda prediction: prediction.plan(served)))
            spool.close()
            try:
                with desk.generating(reply.jobs, start) as events:
                    answers = Answers(reply, desk.model.vocabulary.tokens, start)
                    if streams:
                        async for event in events:
                            await call.send(answers.chunk(event), patience)
                    else:
                        gathered = [answers.note(event) async for event in events]
                        await call.send(await asyncio.to_thread(answers.whole, gathered), patience)
            finally:
                call.entry.counts = counts_of(reply.usage())

    async def _answer(
        self,
        call: Call,
        kind: Any,
        convert: Callable[[Served, Message], _Fields],
        answer: Callable[[Served, _Fields], Awaitable[Message]],
    ) -> None:
        async with self._admitted(call) as (served, spool):
            desk, read = served.desk, _reader(served, kind, lambda request: convert(served, request))
            result = await desk.unless_closed(desk.answer(spool, read, lambda body: answer(served, body)))
            await call.send(result, served.choices.send_seconds)

    async def _embedding(self, call: Call) -> None:
        def convert(served: Served, request: Message) -> embeddings.EmbeddingBody:
            given = list(request.EmbeddingTokens) or request.Embeddings or request.Prompt
            return embeddings.EmbeddingBody.checked({"input": given, "truncate": served.choices.truncates}, set())

        async def answer(served: Served, body: embeddings.EmbeddingBody) -> Message:
            results = await embeddings.vectors_for(served.desk, body)
            vector, count = results.values[0].tolist(), results.tokens[0]
            return messages.EmbeddingResult(
                embeddings=vector, tokens=1, dim=len(vector), prompt_tokens=count, layout=protocol.POOLED
            )

        await self._answer(call, messages.PredictOptions, convert, answer)

    async def _rerank(self, call: Call) -> None:
        def convert(served: Served, request: Message) -> embeddings.RerankBody:
            fields = {"query": request.query, "documents": list(request.documents), "top_n": max(request.top_n, 0)}
            return embeddings.RerankBody.checked(fields, set())

        async def answer(served: Served, body: embeddings.RerankBody) -> Message:
            ranking = await embeddings.rerank(served.desk, "", body)
            results = [each | {"text": body.documents[each["index"]]} for each in ranking["results"]]
            return messages.RerankResult(usage=ranking["usage"], results=results)

        await self._answer(call, messages.RerankRequest, convert, answer)

    async def _tokenize(self, call: Call) -> None:
        def convert(served: Served, request: Message) -> tokens.TokenizeBody:
            return tokens.TokenizeBody.checked({"content": request.Prompt}, set())

        async def answer(served: Served, body: tokens.TokenizeBody) -> Message:
            ids = (await tokens.tokenize(served.desk, body))["tokens"]
            return messages.TokenizationResponse(length=len(ids), tokens=ids)

        await self._answer(call, messages.PredictOptions, convert, answer)

    async def _start_quantization(self, call: Call) -> None:
        request = await call.request(messages.QuantizationRequest)
        try:
            result = {"job_id": self._quantizer.start(request), "success": True, "message": "started"}
        except Error as error:
            result = {"job_id": request.job_id, "message": text_of(error)}
        await call.send(messages.QuantizationJobResult(**result))

    async def _quantization_progress(self, call: Call) -> None:
        async for update in self._quantizer.updates((await call.request(messages.JobReference)).job_id):
            await call.send(update)

    async def _stop_quantization(self, call: Call) -> None:
        request = await call.request(messages.JobReference)
        try:
            result = {"success": True, "message": await self._quantizer.stop(request.job_id)}
        except Error as error:
            result = {"message": text_of(error)}
        await call.send(messages.Result(**result))
