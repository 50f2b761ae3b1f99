"""/v1/embeddings and /v1/rerank, with sentence-transformers as the judge."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import transformers

from tests.support.checkpoints import PROSE
from tests.support.encoders import PROMPTS, QUERY, TEXTS, source_scores, source_vectors
from tests.support.servers import CHAT, serving, user, wait_until

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
SHORT = TEXTS[:3]


@pytest.fixture(scope="module")
def embedding(encoders):
    with serving("-m", encoders.embedder.file) as server:
        yield server


@pytest.fixture(scope="module")
def ranking(encoders):
    with serving("-m", encoders.reranker.file) as server:
        yield server


def vectors(server, given, **options):
    reply = server.client.embeddings.create(model="any", input=given, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_are_those_of_sentence_transformers(embedding, encoders, options):
    want = source_vectors(encoders.embedder.folder, SHORT)
    assert vectors(embedding, SHORT, **options) == pytest.approx(want, abs=1e-5)
    assert vectors(embedding, SHORT[0], **options) == pytest.approx(want[:1], abs=1e-5)


def test_token_ids_give_the_vectors_of_their_texts(embedding, encoders):
    ids = transformers.AutoTokenizer.from_pretrained(encoders.embedder.folder)(SHORT).input_ids
    want = source_vectors(encoders.embedder.folder, SHORT)
    assert vectors(embedding, ids * 50) == pytest.approx(np.tile(want, (50, 1)), abs=1e-5)
    assert vectors(embedding, ids[0]) == pytest.approx(want[:1], abs=1e-5)


def test_usage_counts_the_tokens_that_the_model_read(embedding, encoders):
    ids = transformers.AutoTokenizer.from_pretrained(encoders.embedder.folder)(SHORT).input_ids
    usage = embedding.client.embeddings.create(model="any", input=SHORT).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert embedding.logged(f"s, {usage.prompt_tokens} prompt tokens")


def test_tokenize_adds_special_tokens_only_on_request(embedding, encoders):
    judge = transformers.AutoTokenizer.from_pretrained(encoders.embedder.folder)
    for adds in (False, True):
        ids = embedding.answer("/tokenize", {"content": QUERY, "add_special": adds})["tokens"]
        assert ids == judge.encode(QUERY, add_special_tokens=adds)


def test_fewer_dimensions_are_normalized_again(embedding, encoders):
    want = source_vectors(encoders.embedder.folder, SHORT, truncate_dim=16, normalize_embeddings=True)
    assert vectors(embedding, SHORT, dimensions=16) == pytest.approx(want, abs=1e-5)


def test_a_prompt_is_chosen_by_name_by_kind_or_as_text(embedding, encoders):
    want = source_vectors(encoders.embedder.folder, SHORT, prompt_name="query")
    for extra in ({"prompt_name": "query"}, {"input_type": "search_query"}, {"instruction": PROMPTS["query"]}):
        assert vectors(embedding, SHORT, extra_body=extra) == pytest.approx(want, abs=1e-5)


def test_a_long_text_is_cut_only_on_request(embedding, encoders):
    texts = ["a"] * 3000
    texts[1500:] = [PROSE * 3]
    with pytest.raises(openai.BadRequestError, match=r"input\.1500 has \d+ tokens.*length is 256") as refusal:
        vectors(embedding, texts)
    assert refusal.value.code == "context_length_exceeded"
    want = source_vectors(encoders.embedder.folder, texts[-1:])
    assert vectors(embedding, texts[-1], extra_body={"truncate": True}) == pytest.approx(want, abs=1e-5)


def test_requests_that_take_turns_each_get_their_own_vectors(embedding, encoders):
    texts = [PROSE[at : at + 200] for at in range(60)]
    want = source_vectors(encoders.embedder.folder, texts)
    with ThreadPoolExecutor() as pool:
        for first, got in enumerate(pool.map(lambda first: vectors(embedding, texts[first:]), range(3))):
            assert got == pytest.approx(want[first:], abs=1e-5)


def test_a_client_that_leaves_ends_its_work(embedding):
    before = embedding.metric("prompt_tokens_total")
    connection = embedding.open(EMBEDDINGS, {"input": [PROSE * 3] * 2000, "truncate": True})
    wait_until(lambda: embedding.metric("prompt_tokens_total") > before)
    connection.close()
    embedding.logged(f"{EMBEDDINGS} 499")
    vectors(embedding, "a")
    assert embedding.metric("prompt_tokens_total") - before < 2000 * 256 / 2


def test_documents_are_ranked_by_the_scores_of_sentence_transformers(ranking, encoders):
    want = source_scores(encoders.reranker.folder)
    results = ranking.answer(RERANK, {"query": QUERY, "documents": TEXTS})["results"]
    assert [each["index"] for each in results] == np.argsort(-want).tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(want, reverse=True), abs=1e-5)
    body = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": True}
    for route in ("/rerank", "/v2/rerank"):
        best = ranking.answer(route, body)["results"]
        assert best == [each | {"document": {"text": TEXTS[each["index"]]}} for each in results[:2]]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (EMBEDDINGS, {}, "input: Field required"),
        (EMBEDDINGS, {"input": []}, "at least 1 item"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "at most 2048"),
        (EMBEDDINGS, {"input": ["a", [1]]}, "token ids"),
        (EMBEDDINGS, {"input": [1, 400000]}, "has the token 400000"),
        (EMBEDDINGS, {"input": [1] * 257}, "input.0 has 257 tokens"),
        (EMBEDDINGS, {"input": [1], "prompt_name": "query"}, "with no prompt"),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "the model's vectors have 64"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "b"}, "Use one of: query, title"),
        (EMBEDDINGS, {"input": "a", "embd_normalize": 1}, "embd_normalize is not supported"),
        (RERANK, {"query": "a", "documents": []}, "at least 1 item"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents.0"),
        (RERANK, {"query": "a", "documents": [PROSE * 3], "truncate": False}, "documents.0 has"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_requests_are_refused(embedding, ranking, route, body, words):
    status, message = (embedding if route == EMBEDDINGS else ranking).refusal(route, body)
    assert status == 400 and words in message


def test_a_request_for_another_kind_of_model_names_both_kinds(embedding, ranking, quick):
    for server, route, body, words in [
        (embedding, CHAT, {"messages": [user("a")]}, "generates text, but the server has an embedder"),
        (embedding, RERANK, {"query": "a", "documents": ["b"]}, "a reranker, but the server has an embedder"),
        (ranking, EMBEDDINGS, {"input": "a"}, "an embedder, but the server has a reranker"),
        (quick, EMBEDDINGS, {"input": "a"}, "an embedder, but the server has a model that generates text"),
    ]:
        status, text = server.call(route, body)
        assert status == 400 and words in json.loads(text)["error"]["message"]
