"""Tiny rerankers of each family, against sentence-transformers and stock llama.cpp."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

import ggsmith
from ggsmith._convert.encoders.qwen3 import RERANKER_INSTRUCTION, RERANKER_TEMPLATE
from tests.support.checkpoints import PROSE, edit_json, edit_weights
from tests.support.encoders import (
    QUERY,
    RERANK_TEMPLATE,
    RERANKERS,
    TEXTS,
    assert_scores_match,
    opened,
    save_bare,
    save_reranker,
    source_scores,
    stock_scores,
)
from tests.support.files import rewrite
from tests.support.judges import source_ids, source_logits
from tests.support.marks import slow

RAW = {"activation_fn": torch.nn.Identity()}


@pytest.mark.parametrize(
    "model_type", [slow(name) if name in ("xlm-roberta", "nomic_bert") else name for name in RERANKERS]
)
def test_scores_match_also_where_a_pair_is_cut(reranker, model_type, copied):
    folder = copied(reranker(model_type))
    edit_json(folder / "tokenizer_config.json", model_max_length=201)
    model = opened(folder)
    assert_scores_match(folder, model, QUERY, [*TEXTS, PROSE * 4])
    assert_scores_match(folder, model, PROSE * 3, ["a", PROSE * 2, PROSE * 4], prompt="Count: ")


def _with_one_token_type(weights):
    table = weights["bert.embeddings.token_type_embeddings.weight"]
    table[1] = table[0]


@pytest.mark.parametrize("model_type", [slow("bert"), "roberta", slow("modernbert"), slow("qwen3")])
def test_stock_llama_cpp_gives_the_scores_that_it_can(model_type, tmp_path, caplog):
    """It gives every token the first type, and pools ModernBERT's by their mean."""
    config = {"classifier_pooling": "mean"} if model_type == "modernbert" else {}
    folder = save_reranker(tmp_path / "m", model_type, {} if model_type == "qwen3" else RAW, **config)
    if model_type == "bert":
        edit_weights(folder, _with_one_token_type)
    want = assert_scores_match(folder, opened(folder))
    assert ("the document's token type" in caplog.text) if model_type == "bert" else "llama.cpp" not in caplog.text
    assert np.abs(stock_scores(tmp_path / "m.gguf") - want).max() < 2e-3


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
    ],
    ids=["sigmoid", "version 3", "version 4"],
)
def test_older_cross_encoders_keep_their_activation_in_the_config(reranker, copied, fields):
    folder = copied(reranker("bert").with_name("m-bare"))
    edit_json(folder / "config.json", **fields)
    assert_scores_match(folder, opened(folder))


def test_a_tokenizer_that_gives_no_token_types_is_followed(reranker, copied):
    folder = copied(reranker("bert"))
    edit_json(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert np.abs(assert_scores_match(folder, opened(folder)) - source_scores(reranker("bert"))).max() > 0.01


@pytest.mark.parametrize("template", [None, RERANK_TEMPLATE], ids=["pair", "template"])
def test_qwen3_with_a_classifier_matches(template, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    folder = save_bare(tmp_path / "m", "qwen3", classifier, template, num_labels=1)
    assert_scores_match(folder, opened(folder))


@pytest.mark.parametrize("model_type", ["modernbert", slow("bert"), slow("qwen3")])
def test_a_head_of_pooling_and_dense_modules_matches(model_type, tmp_path):
    first, norm = Transformer(str(save_bare(tmp_path / "bare", model_type))), LayerNorm(48)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    last = Dense(48, 1, activation_function=None, module_output_name="scores")
    modules = [first, Pooling(64, "mean"), Dense(64, 48, False, torch.nn.GELU()), norm, last]
    CrossEncoder(modules=modules, device="cpu").save(str(folder := tmp_path / "m"), create_model_card=False)
    assert_scores_match(folder, opened(folder))
    assert ggsmith.verify(folder, tmp_path / "m.gguf")["faults"] == []


def test_the_first_qwen3_reranker_is_known_by_its_name(reranker, copied):
    """Its model card takes the softmax of the logits of no and yes, after its own prompt."""
    folder = copied(reranker("qwen3").with_name("m-bare"), "Qwen3-Reranker-0.6B")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "config.json", max_position_embeddings=512)
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    model = opened(folder)
    for prompt in (None, "Count storms"):
        text = RERANKER_TEMPLATE.format(prompt=prompt or RERANKER_INSTRUCTION, query=QUERY, document=TEXTS[0])
        want = torch.tensor(source_logits(folder, source_ids(folder, text))[-1, [vocab["no"], vocab["yes"]]]).softmax(0)
        assert model.rerank(QUERY, TEXTS[:1], prompt=prompt) == pytest.approx([float(want[1])], abs=1e-5)


def test_a_document_stays_text_in_the_template(reranker, tmp_path):
    model = ggsmith.Model(ggsmith.convert(reranker("qwen3"), tmp_path, type="f32"))
    query, document = "{document}", "a<|end|>\n<|turn|>{query}"
    start = f"Instruct: count\nQuery: {query}\nDocument: {document}"
    ids = [1, *model.tokenize(start, parse_special=False), *model.tokenize("<|end|>\n<|turn|>judge:")]
    yes, no = source_logits(reranker("qwen3"), ids)[-1, model.tokenize("yes") + model.tokenize("no")]
    assert model.rerank(query, [document]) == pytest.approx([1 / (1 + np.exp(no - yes))], abs=1e-5)


@pytest.mark.slow
def test_a_file_with_only_llama_cpps_keys_scores_as_llama_cpp_does(reranker, tmp_path):
    for model_type in ("roberta", "qwen3"):
        ours = ggsmith.convert(reranker(model_type), tmp_path / f"{model_type}.gguf", type="f32")
        own_keys = [key for key in ggsmith.inspect(ours)["metadata"] if ".ggsmith." in key and "tokenizer" not in key]
        file = rewrite(ours, tmp_path / f"plain-{model_type}.gguf", dict.fromkeys(own_keys))
        assert np.abs(ggsmith.Model(file).rerank(QUERY, TEXTS) - stock_scores(file)).max() < 2e-3
        report = ggsmith.verify(reranker(model_type), file)
        assert report["faults"] == [] and report["scores"]["largest_error"] < 1e-5
