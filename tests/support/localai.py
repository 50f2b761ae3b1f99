"""A real `ggsmith backend` on a free loopback port, and a client that calls it as LocalAI does."""

import contextlib

import grpc
import pytest

from ggsmith._serve.localai.protocol import SERVICE, messages

from .commands import GGSMITH
from .servers import listening, logged

# The request and the answer of each call.
_KINDS = {
    "Health": ("Nothing", "Reply"),
    "Status": ("Nothing", "StatusResponse"),
    "GetMetrics": ("Nothing", "MetricsResponse"),
    "LoadModel": ("ModelOptions", "Result"),
    "Free": ("Nothing", "Result"),
    "Predict": ("PredictOptions", "Reply"),
    "PredictStream": ("PredictOptions", "Reply"),
    "Embedding": ("PredictOptions", "EmbeddingResult"),
    "Rerank": ("RerankRequest", "RerankResult"),
    "TokenizeString": ("PredictOptions", "TokenizationResponse"),
    "StartQuantization": ("QuantizationRequest", "QuantizationJobResult"),
    "QuantizationProgress": ("JobReference", "QuantizationProgressUpdate"),
    "StopQuantization": ("JobReference", "Result"),
}
_STREAMS = ("PredictStream", "QuantizationProgress")


class Backend:
    def __init__(self, process, channel, log, token):
        self.process, self._channel, self._log = process, channel, log
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def logged(self, words):
        return logged(self._log, words)

    def raw(self, name, request):
        return self._channel.unary_unary(f"/{SERVICE}/{name}")(request, timeout=300, metadata=self.metadata)

    def call(self, name, **fields):
        """The answer, or a stream of them."""
        request, answer = (getattr(messages, kind) for kind in _KINDS[name])
        declare = self._channel.unary_stream if name in _STREAMS else self._channel.unary_unary
        method = declare(f"/{SERVICE}/{name}", request.SerializeToString, answer.FromString)
        return method(request(**fields), timeout=300, metadata=self.metadata)

    def load(self, file, **options):
        result = self.call("LoadModel", **{"ModelFile": str(file), "Threads": 1} | options)
        assert result.success, result.message

    def say(self, **fields):
        return self.call("Predict", **fields).message.decode()


@contextlib.contextmanager
def failing(code, words=""):
    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert (failure.value.code().name, words in failure.value.details()) == (code, True), failure.value.details()


@contextlib.contextmanager
def backend(command=(*GGSMITH, "backend", "--addr", "127.0.0.1:0"), token=None, env=None, **options):
    settings = {"LOCALAI_GRPC_AUTH_TOKEN": token or ""} | (env or {})
    with (
        listening(command, settings, **options) as (process, host, port, log),
        grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield Backend(process, channel, log, token)
