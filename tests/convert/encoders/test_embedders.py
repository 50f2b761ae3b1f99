"""Tiny embedders of each family, against sentence-transformers and stock llama.cpp."""

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

import ggsmith
from ggsmith._convert.encoders import ENCODERS
from tests.support.checkpoints import PROSE, TEMPLATE, edit_json
from tests.support.encoders import (
    CONFIGS,
    TEXTS,
    assert_vectors_match,
    cosines,
    opened,
    save_embedder,
    source_vectors,
    stock_vectors,
)
from tests.support.marks import slow


def test_every_family_has_a_tiny_model():
    assert sorted(CONFIGS) == sorted(ENCODERS)


@pytest.mark.parametrize("model_type", [slow(name) if name == "xlm-roberta" else name for name in CONFIGS])
def test_vectors_match_in_both_engines(embedder, model_type, tmp_path, caplog):
    file = ggsmith.convert(embedder(model_type), tmp_path / "m.gguf", type="f32")
    assert "llama.cpp" not in caplog.text
    want = assert_vectors_match(embedder(model_type), ggsmith.Model(file))
    assert cosines(stock_vectors(file), want).min() > 0.99999


@pytest.mark.parametrize(
    "model_type", [slow("bert"), "modernbert", slow("nomic_bert"), slow("gemma3_text"), slow("qwen3")]
)
def test_a_text_may_fill_several_batches_among_short_ones(model_type, tmp_path):
    folder = save_embedder(tmp_path / "m", model_type, max_position_embeddings=1200)
    model = opened(folder)
    assert 512 < len(model.tokenize(PROSE * 8)) < 1200
    assert_vectors_match(folder, model, ["a", PROSE * 8, "b c", PROSE * 30, PROSE])


@pytest.mark.slow
def test_a_text_of_8192_tokens_is_read_whole(tmp_path, caplog):
    folder = save_embedder(tmp_path / "m", "modernbert", max_position_embeddings=8192, num_hidden_layers=2)
    model, texts = opened(folder), [PROSE * 150]
    assert cosines(model.embed(texts), source_vectors(folder, texts)).min() > 1 - 1e-7
    assert "cut to the limit of 8192" in caplog.text


def test_a_vector_has_the_same_bits_in_any_batch(embedder, tmp_path):
    model = ggsmith.Model(ggsmith.convert(embedder("modernbert"), tmp_path, type="q8_0"))
    texts = [PROSE[: length % 90] for length in range(0, 2000, 7)] + ["a"] * 200
    together = model.embed(texts)
    assert np.array_equal(together[::9], np.concatenate([model.embed([text]) for text in texts[::9]]))


@pytest.mark.parametrize(
    "modes",
    [slow("cls"), ["weightedmean", "max", "cls", "lasttoken", "mean_sqrt_len_tokens", "mean"]],
    ids=["one", "all"],
)
def test_poolings_can_leave_out_the_prompt(modes, tmp_path, caplog):
    modules = [Pooling(64, modes, include_prompt=False)]
    folder = save_embedder(tmp_path / "m", "bert", modules, {"default_prompt_name": "title"})
    model = opened(folder)
    assert "llama.cpp gives other results" in caplog.text and "the default prompt" in caplog.text
    for choice in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": "ships "}, {"prompt": ""}):
        assert_vectors_match(folder, model, **choice)
    assert ggsmith.verify(folder, tmp_path / "m.gguf")["faults"] == []


def test_dense_layers_have_biases_and_activations(tmp_path, caplog):
    activations = (torch.nn.Tanh(), torch.nn.GELU(), torch.nn.SiLU(), torch.nn.Sigmoid())
    dense = [Dense(64 - 3 * i, 61 - 3 * i, i != 1, activation) for i, activation in enumerate(activations)]
    folder = save_embedder(tmp_path / "m", "bert", [Pooling(64, "cls"), *dense, Normalize()], {"truncate_dim": 20})
    assert assert_vectors_match(folder, opened(folder)).shape == (len(TEXTS), 20)
    assert "only ggsmith runs the file" in caplog.text
    assert ggsmith.verify(folder, tmp_path / "m.gguf")["faults"] == []


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"hidden_act": "gelu_new"}),
        ("modernbert", {"hidden_activation": "silu", "global_attn_every_n_layers": 2, "local_attention": 7}),
        slow("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 3}),
        ("qwen3", {"is_causal": False}),
        ("qwen3", {"chat_template": TEMPLATE.replace(" | trim", "")}),
    ],
)
def test_other_configurations_match(model_type, config, tmp_path):
    folder = save_embedder(tmp_path / "m", model_type, **config)
    assert_vectors_match(folder, opened(folder), [*TEXTS, PROSE * 5], prompt_name="query")


def test_a_text_that_is_too_long_is_cut_with_one_warning(embedder, copied, caplog):
    folder = copied(embedder("roberta"))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True)
    model = opened(folder)
    caplog.clear()
    assert model.context == 12
    assert_vectors_match(folder, model, ["a", PROSE, "A", PROSE.upper()])
    (warning,) = (record.message for record in caplog.records if record.name == "ggsmith")
    count = len(model.tokenize(PROSE))
    assert f"text 2 has {count} tokens, so it was cut to the limit of 12, and so were 1 more of the 4" in warning


def test_the_context_can_change_the_limit_within_the_positions(embedder, tmp_path):
    file = ggsmith.convert(embedder("bert"), tmp_path, type="f32")
    short = ggsmith.Model(file, context=3)
    assert np.array_equal(short.embed(["a keeper"]), ggsmith.Model(file).embed(["a"]))
    with pytest.raises(ggsmith.Error, match="from 1 to 256"):
        ggsmith.Model(file, context=257).embed(["a"])
