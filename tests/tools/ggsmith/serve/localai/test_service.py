"""The process, its token, loading, and the calls of embedders and rerankers."""

import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers

import ggsmith
from ggsmith._serve.localai.protocol import READY, UNINITIALIZED
from tests.support.commands import GGSMITH
from tests.support.encoders import QUERY, TEXTS, source_scores, source_vectors
from tests.support.in_process import in_process
from tests.support.localai import backend, failing


def test_health_is_the_word_that_localai_looks_for_and_other_calls_are_unimplemented(service):
    assert service.raw("Health", b"") == b"\x0a\x02OK"
    with failing("UNIMPLEMENTED"):
        service.raw("GenerateImage", b"")


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer secre")], [("authorization", "secret")]])
def test_every_call_needs_the_token(service, monkeypatch, metadata):
    monkeypatch.setattr(service, "metadata", metadata)
    for name in ("Health", "LoadModel", "Free", "PredictStream", "StartQuantization"):
        with failing("UNAUTHENTICATED"):
            service.raw(name, b"")


def test_free_unmaps_the_model_and_status_says_so(service, tiny_as):
    file, maps = tiny_as("f16"), Path(f"/proc/{service.process.pid}/maps")
    service.load("", Model=file.name, ModelPath=str(file.parent), NGPULayers=99999999, RopeFreqScale=1)
    status = service.call("Status")
    assert status.state == READY and status.memory.total > 10**6 and str(file) in maps.read_text()
    assert service.call("Free").success and service.call("Free").success
    assert service.call("Status").state == UNINITIALIZED and str(file) not in maps.read_text()


def test_a_request_for_another_model_is_not_answered(service, tiny_as):
    service.load(tiny_as("f16"), Model="one")
    assert service.call("TokenizeString", Prompt="a", ModelIdentity="one").length
    with failing("NOT_FOUND", "model identity mismatch"):
        service.say(Prompt="a", ModelIdentity="two")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ModelFile": ""}, "no model is named"),
        ({"ModelFile": "absent.gguf"}, "absent.gguf"),
        ({"ModelFile": "a\0b"}, "zero byte"),
        ({"ModelFile": __file__}, "GGUF"),
        ({"MMProj": "absent.gguf"}, "absent.gguf"),
        ({"RopeFreqBase": 5e5}, "RopeFreqBase is not supported"),
        ({"Options": ["parallel:many"]}, "parallel is 'many'"),
        ({"Options": ["parallel:0"]}, "parallel"),
        ({"Options": ["pooling:none"]}, "pooling:none"),
        ({"LoraAdapter": "absent.gguf"}, "absent.gguf"),
        ({"LoraScales": [1]}, "1 lora_scales for 0 lora_adapters"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_failed_load_names_its_cause_and_leaves_the_old_model(service, tiny_as, options, words):
    service.load(tiny_as("f16"))
    result = service.call("LoadModel", **{"ModelFile": str(tiny_as("f16"))} | options)
    assert not result.success and words in result.message
    assert service.call("Predict", Prompt="a", Tokens=1).tokens == 1


@pytest.mark.parametrize(("option", "words"), [("spec_type:guess", "guess"), ("draft_max:65", "64")])
def test_bad_options_for_drafts_fail_the_load(service, tiny_as, option, words):
    result = service.call("LoadModel", ModelFile=str(tiny_as("f16")), Options=[option])
    assert not result.success and words in result.message


def test_an_unknown_option_gets_a_warning(service, tiny_as):
    service.load(tiny_as("f16"), Options=["use_jinja:true", "warmup:false"])
    assert all("warmup" in line for line in service.logged("ignored the option"))


def test_vectors_are_those_of_sentence_transformers(service, encoders):
    want, long = source_vectors(encoders.embedder.folder, [TEXTS[0], TEXTS[3] * 3]), TEXTS[3] * 3
    service.load(encoders.embedder.file, ContextSize=4096)  # LocalAI's default, and more than the model's
    result = service.call("Embedding", Embeddings=TEXTS[0])
    assert list(result.embeddings) == pytest.approx(want[0], abs=1e-5) and (result.tokens, result.dim) == (1, 64)
    ids = transformers.AutoTokenizer.from_pretrained(encoders.embedder.folder).encode(TEXTS[0])
    assert service.call("Embedding", EmbeddingTokens=ids) == result
    with failing("INVALID_ARGUMENT", "context_length_exceeded"):
        service.call("Embedding", Embeddings=long)
    with failing("INVALID_ARGUMENT", "the server has an embedder"):
        service.say(Prompt="a")
    service.load(encoders.embedder.file, Options=["truncate:true"])
    assert list(service.call("Embedding", Embeddings=long).embeddings) == pytest.approx(want[1], abs=1e-5)


def test_documents_are_ranked_by_the_scores_of_sentence_transformers(service, encoders):
    want = source_scores(encoders.reranker.folder)
    service.load(encoders.reranker.file)
    ranking, best = service.call("Rerank", query=QUERY, documents=TEXTS, top_n=3), np.argsort(-want)[:3]
    assert [(each.index, each.text) for each in ranking.results] == [(index, TEXTS[index]) for index in best]
    assert [each.relevance_score for each in ranking.results] == pytest.approx(want[best], abs=1e-5)
    assert ranking.usage.total_tokens > 4 * len(TEXTS)


def test_a_bad_or_taken_address_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, words in [
            ("50051", "is not an address"),
            ("127.0.0.1:65536", "the port"),
            (f"127.0.0.1:{taken.getsockname()[1]}", "already in use"),
        ]:
            with pytest.raises(ggsmith.Error, match=words):
                in_process("backend", "--addr", address)


@pytest.mark.slow
def test_it_ends_when_its_parent_is_killed():
    """The pipe ends when the back end, which is the last to hold it, has ended."""
    command = ["sh", "-c", '"$@"; :', "sh", *GGSMITH, "backend", "--addr", "127.0.0.1:0"]
    with backend(command, env={"LOCALAI_BACKEND_PARENT_WATCH": "true"}, stdout=subprocess.PIPE) as running:
        assert running.call("Health").message
        running.process.kill()
        running.process.communicate(timeout=60)


@pytest.mark.slow
def test_a_signal_ends_the_calls_and_then_the_process(wide_as):
    with backend() as running:
        running.load(wide_as("q4_k_m"), ContextSize=30000)
        next(stream := running.call("PredictStream", Prompt="a", IgnoreEOS=True))
        running.process.terminate()
        with failing("UNAVAILABLE", "shutting down"):
            list(stream)
        assert running.process.wait(60) == 0
