"""Whole models, judged by transformers and stock llama.cpp."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

import ggsmith
from tests.support.checkpoints import PROSE, save_checkpoint
from tests.support.commands import output_of
from tests.support.judges import logit_error, source_ids, source_logits, stock_last_logits, stock_quantized
from tests.support.marks import slow

TEXT = f"Question: what does this log say?\n{PROSE}Answer: it describes"


@pytest.fixture(scope="module")
def truth(smol):
    ids = source_ids(smol, TEXT)
    return ids, source_logits(smol, ids)


def divergence(got, want):
    """KL divergence from `want`, averaged over positions."""
    got, want = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (got, want))
    return float((want.exp() * (want - got)).sum(-1).mean())


@pytest.mark.parametrize("type_name", ["f16", "bf16", "f32"])
def test_whole_prompt_matches_transformers(smol_as, truth, type_name):
    ids, want = truth
    assert logit_error(ggsmith.Model(smol_as(type_name)).eval(ids), want) < 0.01


def test_token_by_token_matches_transformers(smol_as, truth):
    (ids, want), model = truth, ggsmith.Model(smol_as("f16"))
    assert logit_error(np.concatenate([model.eval([id_]) for id_ in ids]), want) < 0.01


@pytest.mark.slow
def test_each_variant_matches_transformers(smol_as, truth, variant, tmp_path):
    ids, want = truth
    program = (
        f"import ggsmith, numpy, sys; ids = {ids}; model = ggsmith.Model(sys.argv[1]);"
        "numpy.save(sys.argv[2], numpy.vstack([model.eval(ids[:-1]), model.eval(ids[-1:])]))"
    )
    output_of(sys.executable, "-c", program, smol_as("f16"), tmp_path / "got.npy", env=variant)
    assert logit_error(np.load(tmp_path / "got.npy"), want) < 0.01


def test_stock_llama_cpp_matches_transformers_on_our_file(smol_as, truth):
    ids, logits = stock_last_logits(smol_as("f16"), TEXT)
    assert ids == truth[0]
    assert logit_error(logits, truth[1][-1]) < 0.01


def test_the_outliers_before_gpt2s_output_matrix_survive_rounding(gpt2, tmp_path):
    """Rounded once to 8 bits, they alone give a divergence of 0.03."""
    ids, model = source_ids(gpt2, TEXT), ggsmith.Model(ggsmith.convert(gpt2, tmp_path, type="q8_0"))
    together = model.eval(ids)
    assert divergence(together, source_logits(gpt2, ids)) < 0.01
    model.reset()
    assert np.array_equal(np.concatenate([model.eval(ids[:1]), model.eval(ids[1:4])]), together[:4])


def test_a_prompt_of_several_batches_matches_transformers(tiny, tiny_as):
    ids = np.random.default_rng(0).integers(0, 400, 1024).tolist()
    assert logit_error(ggsmith.Model(tiny_as("f32")).eval(ids), source_logits(tiny, ids)) < 0.01


def test_logits_do_not_depend_on_the_thread_count(smol_as, truth):
    models = [ggsmith.Model(smol_as("q4_k_m"), threads=threads) for threads in (1, 2, 9)]
    for ids in (truth[0], [5]):
        first, *others = (model.eval(ids) for model in models)
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.slow
def test_threads_that_share_a_long_context_give_the_bits_of_one(tmp_path):
    """It is long enough for attention's strands to come round a second time."""
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_checkpoint(folder := tmp_path / "long", max_position_embeddings=8600, **shape)
    ids = np.random.default_rng(0).integers(0, 400, 8600).tolist()
    exact, rounded = (ggsmith.convert(folder, tmp_path, type=name) for name in ("f32", "q8_0"))
    want = source_logits(folder, ids, exact_angles=True)
    assert logit_error(ggsmith.Model(exact, context=8600).eval(ids), want) < 0.01
    whole, model = (
        ggsmith.Model(rounded, context=8600, threads=1).eval(ids),
        ggsmith.Model(rounded, context=8600, threads=5),
    )
    ends = [300, 301, 304, 8190, 8195, 8599, 8600]
    assert np.array_equal(np.vstack([model.eval(ids[start:end]) for start, end in pairwise([0, *ends])]), whole)


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["Q4_K_M", "Q4_0", "Q8_0", "Q5_K_M", "Q4_1"])
def test_llama_quantizes_files_give_stock_llama_cpps_answers(smol_as, tmp_path, type_name):
    """Both engines round activations to 8 bits, in different ways, which moves a distribution by about 0.003 nats."""
    file = stock_quantized(smol_as("f16"), type_name, tmp_path)
    ids, want = stock_last_logits(file, TEXT)
    model = ggsmith.Model(file)
    assert divergence(model.eval(ids)[-1], want) < 0.01
    model.reset()
    model.eval(ids[:-20])
    assert divergence([model.eval([id_]) for id_ in ids[-20:]][-1][0], want) < 0.01


@pytest.mark.parametrize("type_name", ["q4_k_m", slow("q4_0"), slow("q8_0")])
def test_stock_llama_cpp_gives_our_answers_on_our_quantized_files(smol_as, type_name):
    ids, want = stock_last_logits(smol_as(type_name), TEXT)
    assert divergence(ggsmith.Model(smol_as(type_name)).eval(ids)[-1], want) < 0.01


def test_a_q8_0_cache_stays_near_the_exact_one_and_stock_llama_cpps(smol, smol_as):
    ids = source_ids(smol, PROSE)
    exact, rounded = (
        ggsmith.Model(smol_as("f16"), cache_type_k=name, cache_type_v=name).eval(ids)[-1] for name in ("f32", "q8_0")
    )
    _, stock = stock_last_logits(smol_as("f16"), PROSE, flags=["-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"])
    assert 1e-3 < logit_error(rounded, exact) < 0.03 and logit_error(rounded, stock) < 0.03
