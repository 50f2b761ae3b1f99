"""Qwen4's n-gram embeddings and indexed attention, and the layouts of its checkpoints and files."""

import json
import shutil

import numpy as np
import pytest
import torch

import ggsmith
from ggsmith._convert.checkpoint import tensor
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from ggsmith._verify import tensors
from tests.support.checkpoints import END, TURN, VOCAB, edit_json, edit_weights
from tests.support.families import rope, save_family
from tests.support.files import metadata_of, rewrite, types_of, weights_of
from tests.support.judges import F16_BOUND, F32_BOUND, F32_CACHE, logit_error, source_logits, with_f32_cache
from tests.support.qwen import save_as_published
from tests.support.vision import F32_VISION_BOUND, MARKER, Source, in_f32, picture, save_vision

TYPE = "qwen4_exp_text"
TABLE = "model.layers.1.ple.ple_embedding"


def ids_with_ends(count, seed=0):
    """Some end tokens follow each other, and others are one, two and three tokens apart."""
    ids = np.random.default_rng(seed).integers(4, 390, count)
    ids[[5, 6, 8, 11, 15]], ids[20] = END, TURN
    return ids.tolist()


def converted(folder, **options):
    return ggsmith.convert(folder, folder.with_suffix(".gguf"), **{"type": "f32"} | options)


def assert_matches(folder, file, count=60):
    ids = ids_with_ends(count)
    assert logit_error(with_f32_cache(file).eval(ids), source_logits(folder, ids)) < F32_BOUND


@pytest.fixture
def copy(family, tmp_path):
    return shutil.copytree(family(TYPE), tmp_path / "model")


def test_an_end_token_restarts_the_ngrams_and_the_stock_build_is_warned_of(copy, caplog):
    edit_json(copy / "config.json", eos_token_id=[END, TURN])  # only the first counts
    assert_matches(copy, converted(copy))
    assert "9222 does not know the architecture qwen4exp" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_compress_ratio": 3, "indexer_budget": 69, "full_attention_interval": 2, "ple_layer_ids": [1]},
        {"ngram_size": 5, "heads_per_ngram": 3, "ple_embed_dim": 60, "ple_conv_kernel_size": 3, "hc_count": 2},
        {"ple_layer_ids": None, "tie_word_embeddings": True, "indexer_compress_ratio": 16, "indexer_budget": 16},
    ],
    ids=str,
)
def test_other_shapes_match_transformers(tmp_path, changes):
    folder = save_family(tmp_path / "model", TYPE, **changes)
    assert_matches(folder, converted(folder), 150)


@pytest.mark.slow
def test_blocks_are_chosen_alike_across_batches_sequences_cuts_and_copies(copy):
    ids, others = ids_with_ends(600), ids_with_ends(600, seed=1)
    want = source_logits(copy, ids)
    model = LoadedModel(converted(copy), context=1024, threads=3, **F32_CACHE)
    context = model.new_context(sequences=3)

    def assert_goes_on(sequence, start, count, beside=()):
        logits = np.empty((count, VOCAB), np.float32)
        context.append([*beside, Piece(sequence, ids[start : start + count], count)], logits)
        assert logit_error(logits, want[start : start + count]) < F32_BOUND

    assert_goes_on(0, 0, 600)
    start = 0
    for count in (1, 1, 3, 70, 1, 33, 491):
        assert_goes_on(1, start, count, [Piece(2, others[start : start + count], 0)])
        start += count
    for length in (595, 570, 130, 63, 7, 1):
        context.copy(1, 2, length)
        assert_goes_on(2, length, 5)
        context.truncate(0, length)
        context.append([Piece(0, others[:9], 0)], np.empty((0, VOCAB), np.float32))
        context.truncate(0, length)
        assert_goes_on(0, length, 5)


@pytest.mark.slow
def test_a_layer_whose_ratio_is_zero_attends_to_all(copy, tmp_path):
    file, ids = converted(copy), ids_with_ends(60)
    dense = rewrite(file, tmp_path / "dense.gguf", {"qwen4exp.attention.compress_ratios": [0] * 4})
    edit_json(copy / "config.json", indexer_budget=64)
    assert_matches(copy, dense)
    assert logit_error(with_f32_cache(file).eval(ids), with_f32_cache(dense).eval(ids)) > 0.1


@pytest.mark.slow
def test_qwen4_moe_has_its_own_defaults(tmp_path):
    folder = save_family(
        tmp_path / "model", TYPE, indexer_n_heads=4, indexer_head_dim=256, **rope({"rope_type": "default"})
    )

    def renamed(config):
        config |= {"model_type": "qwen4_moe_text", "architectures": ["Qwen4MoeForCausalLM"]}
        for name in [name for name in config if name.startswith("indexer_")]:
            del config[name]

    edit_json(folder / "config.json", renamed)
    assert_matches(folder, converted(folder))


@pytest.mark.slow
def test_the_published_layout_keeps_its_mtp_layer_and_the_text_models_end_token(family, tmp_path):
    folder = save_as_published(tmp_path / "model", TYPE)
    edit_json(folder / "config.json", eos_token_id=TURN)
    file = converted(folder, mmproj=False)
    assert_matches(family(TYPE), file)
    keys = metadata_of(file)
    assert (keys["qwen4exp.block_count"], keys["qwen4exp.attention.compress_ratios"]) == (5, [0, 0, 4, 0, 4])
    assert weights_of(file)["blk.4.nextn.eh_proj.weight"].shape == (64, 128)
    assert ggsmith.verify(folder, file, logits=False)["faults"] == []


@pytest.mark.slow
def test_stored_hash_constants_win_and_verify_sees_their_last_bit(copy, tmp_path):
    multipliers = [2**62 + 12345, -(2**61) - 7, 3]  # whose products overflow
    edit_weights(copy, lambda weights: weights.update({f"{TABLE}.layer_multipliers": torch.tensor(multipliers)}))
    assert_matches(copy, file := converted(copy))
    assert ggsmith.verify(copy, file)["faults"] == []
    edit_weights(copy, lambda weights: weights[f"{TABLE}.layer_multipliers"][0].add_(1))
    assert "ple.layer_multipliers" in ggsmith.verify(copy, file, logits=False)["faults"][0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"quantization_config": {"quant_method": "fp8"}}], ids=str)
def test_a_table_in_fp8_has_one_scale_for_all_shards(copy, tmp_path, settings):
    def rounded(weights):
        return {name: (each * 64).to(torch.float8_e4m3fn) for name, each in weights.items() if ".shard_" in name}

    in_fp8 = shutil.copytree(copy, tmp_path / "fp8")
    scale = {f"{TABLE}.ngram_embedding.weight_scale": torch.tensor([1 / 64])}
    edit_weights(in_fp8, lambda weights: weights.update(rounded(weights) | scale))
    edit_json(in_fp8 / "config.json", **settings)
    edit_weights(copy, lambda weights: weights.update({n: t.bfloat16() / 64 for n, t in rounded(weights).items()}))
    assert_matches(copy, file := converted(in_fp8))
    assert ggsmith.verify(in_fp8, file)["faults"] == []


@pytest.mark.slow
def test_joined_matrices_and_taps_in_f16_run_and_verify(copy, tmp_path):
    """As llama.cpp's converter writes them."""
    file, ids = converted(copy), ids_with_ends(60)
    weights = weights_of(file)
    changes = {"blk.1.ple_conv1d.weight": (weights["blk.1.ple_conv1d.weight"].astype(np.float16), None)}
    for name in (name for name in weights if name.endswith("_inject.weight")):
        down = name.replace("inject", "down")
        both = np.vstack([weights[down], weights[name]])
        changes |= {name: None, down: None, name.replace("inject", "down_inject"): (both, None)}
    other = rewrite(file, tmp_path / "other.gguf", {}, changes)
    assert logit_error(with_f32_cache(other).eval(ids), source_logits(copy, ids)) < F16_BOUND
    assert ggsmith.verify(copy, other)["faults"] == []


@pytest.mark.slow
def test_a_pictures_tokens_are_hashed_as_the_placeholder(tmp_path):
    folder = save_vision(tmp_path / "model", "qwen4")
    text, pictures = f"Her log: {MARKER} reads {MARKER} and more", [picture(200, 170), picture(97, 130, seed=1)]
    with in_f32(folder, tmp_path) as model:
        logits = model.eval(model.prompt(text, pictures))
    assert logit_error(logits, Source(folder).answer(text, pictures)[2]) < F32_VISION_BOUND
    assert ggsmith.verify(folder, converted(folder, type="f16"))["faults"] == []


@pytest.mark.slow
def test_verify_finds_a_wrong_row_in_a_later_band_of_the_table(copy, tmp_path, monkeypatch):
    file, name = converted(copy), "per_layer_token_embd.weight"
    monkeypatch.setattr(tensor, "SLAB_VALUES", 2048)
    monkeypatch.setattr(tensors, "BAND_ROWS", 256)
    table = weights_of(file)[name].copy()
    table[700] *= 1.005
    faults = ggsmith.verify(copy, rewrite(file, tmp_path / "wrong.gguf", {}, {name: (table, None)}), logits=False)[
        "faults"
    ]
    assert faults == [f"the tensor {name} is wrong in 1 of its rows, from row 700"]


def test_what_makes_a_choice_is_not_quantized(copy):
    types = types_of(converted(copy, type="q4_0"))
    assert types["per_layer_token_embd.weight"] == types["blk.0.hc_attn_up.weight"] == "Q4_0"
    assert (types["blk.2.indexer.k_proj.weight"], types["blk.1.ple_conv1d.weight"]) == ("F32", "F32")


@pytest.mark.parametrize(
    "field",
    [
        {"output_gate_type": None},
        {"norm_topk_prob": False},
        {"ple_layer_ids": [1, 2]},
        {"ple_layer_ids": [3]},
        {"ple_conv_kernel_size": 7},
        {"eos_token_id": None},
        {"indexer_budget": 25},
        {"indexer_head_dim": 8},
        {"indexer_kv_heads": 2},
        {"hc_count": 1},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_converted_is_refused_by_name(copy, field):
    edit_json(copy / "config.json", **field)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: {next(iter(field))} is "):
        converted(copy)


@pytest.mark.parametrize("model_type", ["qwen4", "qwen4_text"])
def test_the_dense_model_is_refused_with_the_reason(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ggsmith.Error, match="no layout for the dense Qwen4"):
        ggsmith.convert(tmp_path, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_embedding.shard_1.weight", None, "shard_1 is missing"),
        ("ngram_embedding.shard_2.weight", None, "for ngram_vocab_size_base 500"),
        ("ngram_embedding.shard_1.weight", lambda each: each.to(torch.float8_e4m3fn), "weight_scale is missing"),
        ("layer_multipliers", None, "layer_multipliers, which is missing"),
        ("layer_multipliers", torch.Tensor.bfloat16, "should be 3 integers"),
        ("ngram_heads_offsets", lambda each: each + 500, "do not lie within them"),
    ],
)
def test_a_damaged_table_is_refused(copy, name, change, message):
    def damage(weights):
        stored = weights.pop(f"{TABLE}.{name}")
        weights.update({f"{TABLE}.{name}": change(stored)} if change else {})

    edit_weights(copy, damage)
    with pytest.raises(ggsmith.Error, match=message):
        converted(copy)


def test_the_engine_refuses_a_table_that_its_heads_overrun(copy, tmp_path):
    file, name = converted(copy), "per_layer_token_embd.weight"
    with pytest.raises(ggsmith.Error, match="n-gram head 1 does not lie within"):
        ggsmith.Model(rewrite(file, tmp_path / "short.gguf", {}, {name: (weights_of(file)[name][:1000], None)}))
