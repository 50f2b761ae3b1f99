"""Published embedders and rerankers, against sentence-transformers and stock llama.cpp."""

import numpy as np
import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.encoders import cosines, source_scores, source_vectors, stock_vectors

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Der Zug nach München fährt um acht.",
    "About 8.8 million people live in London.",
    "北京是中国的首都。",
    PROSE,
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_f16_vectors_are_those_of_sentence_transformers(name, tmp_path):
    file, texts = ggsmith.convert(name, tmp_path, type="f16"), [*TEXTS, PROSE * 4]
    want = source_vectors(name, texts)
    got = ggsmith.Model(file).embed(texts)
    assert cosines(got, want).min() >= 0.9999
    assert np.linalg.norm(got, axis=1) == pytest.approx(np.linalg.norm(want, axis=1), rel=1e-3)
    assert cosines(stock_vectors(file, TEXTS), want[:-1]).min() >= 0.9999


@pytest.mark.parametrize(("type_name", "bound"), [("f16", 0.01), ("q8_0", 0.3)])
def test_the_reranker_gives_sentence_transformers_order(type_name, bound, tmp_path):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    got = ggsmith.Model(ggsmith.convert(name, tmp_path, type=type_name)).rerank(QUERY, TEXTS[:4])
    want = source_scores(name, QUERY, TEXTS[:4])
    assert got.argsort().tolist() == want.argsort().tolist() and got.argmax() == 1
    assert np.abs(got - want).max() < bound
