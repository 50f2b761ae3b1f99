"""Gemma 4 beyond the tests that every family has: its published forms, and what is only its own."""

import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import ggsmith
from ggsmith._convert import pipeline, requantizing
from ggsmith._convert.calibration import sensitivity
from ggsmith._convert.calibration.network import Network
from ggsmith._convert.options import Options
from ggsmith._convert.quantize.mixes import MIXES
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import PROSE, VOCAB, edit_json, edit_weights
from tests.support.commands import output_of, run
from tests.support.families import LINEAR, LLAMA3, YARN, save_family
from tests.support.files import rewrite, weights_of
from tests.support.gemma4 import SIZES, as_llama_cpp_writes, as_published, save_size
from tests.support.judges import (
    F16_BOUND,
    F32_BOUND,
    assert_both_engines_match,
    logit_error,
    source_logits,
    stock_last_logits,
    stock_tool,
    with_f32_cache,
)
from tests.support.low_bits import LOW_BIT_MIXES, save_even_imatrix
from tests.support.marks import slow

IDS = list(range(5, 390, 9))
SLIDING, FULL = "sliding_attention", "full_attention"


def converted(folder, tmp_path):
    return ggsmith.convert(folder, tmp_path / f"{folder.name}.gguf", type="f32")


def assert_runs_as(file, folder):
    assert logit_error(with_f32_cache(file).eval(IDS), source_logits(folder, IDS)) < F32_BOUND


def by_layer_type(full, sliding=None):
    return {"rope_parameters": {FULL: {"rope_theta": 500.0} | full, SLIDING: {"rope_theta": 300.0} | (sliding or {})}}


@pytest.fixture
def folder(family, tmp_path):
    return shutil.copytree(family("gemma4_text"), tmp_path / "model")


@pytest.fixture(scope="module")
def file(family, tmp_path_factory):
    return converted(family("gemma4_text"), tmp_path_factory.mktemp("gemma4"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(PROSE.replace("\r", "") * 13)
    return path


@pytest.mark.parametrize("size", [size if size == "12B" else slow(size) for size in SIZES])
def test_the_heads_of_each_published_size_match_transformers(tmp_path, size):
    folder = save_size(tmp_path / "model", size)
    file = converted(folder, tmp_path)
    model = with_f32_cache(file)
    got = np.vstack([model.eval(IDS[:-8]), *(model.eval([id_]) for id_ in IDS[-8:])])
    assert logit_error(got, source_logits(folder, IDS)) < F32_BOUND
    ids, logits = stock_last_logits(file, PROSE)
    assert logit_error(logits, source_logits(folder, ids)[-1]) < F16_BOUND


def test_the_published_fields_and_names_give_the_same_file(folder, file, tmp_path):
    assert ggsmith.convert(as_published(folder), tmp_path, type="f32", mmproj=False).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "fields",
    [
        by_layer_type({"rope_type": "default", "partial_rotary_factor": 0.5}),
        slow(by_layer_type(LINEAR)),
        slow(by_layer_type(LLAMA3)),
        {"layer_types": [SLIDING, FULL, SLIDING, SLIDING]},  # of which transformers makes the last a full one
    ],
    ids=str,
)
def test_other_settings_match_transformers(folder, tmp_path, fields):
    edit_json(folder / "config.json", **fields)
    assert_runs_as(converted(folder, tmp_path), folder)


@pytest.mark.slow
def test_without_a_cap_llama_cpp_does_not_apply_its_own(tmp_path):
    plain = {"final_logit_softcapping": None, "enable_moe_block": False, "vocab_size_per_layer_input": VOCAB + 9}
    folder = save_family(tmp_path / "model", "gemma4_text", **plain)
    edit_weights(folder, lambda weights: weights["model.norm.weight"].mul_(8))
    assert_both_engines_match(folder, converted(folder, tmp_path), PROSE)


def test_sharing_that_llama_cpp_gets_wrong_has_a_warning_and_runs_here(tmp_path, caplog):
    folder = save_family(tmp_path / "model", "gemma4_text", layer_types=[FULL, SLIDING, SLIDING, FULL])
    assert_runs_as(converted(folder, tmp_path), folder)
    assert "llama.cpp will not run this num_kv_shared_layers correctly" in caplog.text


@pytest.mark.slow
def test_layers_share_a_ring(tmp_path):
    folder = save_family(tmp_path / "model", "gemma4_text", max_position_embeddings=4096, enable_moe_block=False)
    file, ids = converted(folder, tmp_path), np.random.default_rng(0).integers(4, 390, 1300).tolist()
    in_a_ring = with_f32_cache(file, context=4096).eval(ids)
    assert logit_error(in_a_ring, with_f32_cache(file, context=1300).eval(ids)) < F32_BOUND
    assert logit_error(in_a_ring, source_logits(folder, ids)) < F16_BOUND


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": VOCAB - 1}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"head_dim": 16}, "3": {"head_dim": 32}}}, "per_layer_config"),
        ({"per_layer_config": {layer: {"intermediate_size": 8} for layer in "13"}}, "per_layer_config"),
        ({"top_k_experts": 5}, "top_k_experts"),
        ({"num_experts": None}, "num_experts"),
        (by_layer_type(YARN | {"partial_rotary_factor": 0.25}), "rope_type"),
        (by_layer_type({}, LINEAR), "rope_type"),
        ({"rope_parameters": {"rope_theta": 300.0}}, "rope_parameters"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_run_is_refused_by_name(folder, tmp_path, fields, named):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: {named} is "):
        converted(folder, tmp_path)


@pytest.mark.parametrize("fuses_qkv", [slow(False), True])
def test_the_layouts_of_llama_cpps_converter_run_and_are_verified(family, file, tmp_path, fuses_qkv):
    foreign = as_llama_cpp_writes(file, tmp_path / "foreign.gguf", fuses_qkv)
    assert_runs_as(foreign, family("gemma4_text"))
    assert ggsmith.verify(family("gemma4_text"), foreign)["faults"] == []


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"gemma4.attention.shared_kv_layers": 3}, {}, "no earlier one whose cache"),
        ({"gemma4.attention.shared_kv_layers": 5}, {}, "shared_kv_layers"),
        ({"gemma4.attention.head_count_kv": [2, 1, 1, 1]}, {}, "other heads than the cache"),
        ({}, {"blk.1.ffn_gate_inp.scale": None}, r"blk\.1\.ffn_gate_inp\.scale"),
    ],
    ids=str,
)
def test_a_damaged_file_is_refused(file, tmp_path, keys, tensors, words):
    with pytest.raises(ggsmith.Error, match=words):
        ggsmith.Model(rewrite(file, tmp_path / "damaged.gguf", keys, tensors))


NEW_TENSORS = ["rope_freqs.weight", "blk.1.ffn_gate_inp.scale", "blk.1.ffn_down_exps.scale"]
NEW_TENSORS += [f"per_layer_{name}.weight" for name in ("token_embd", "model_proj", "proj_norm")]
NEW_TENSORS += [f"blk.2.{name}.weight" for name in ("inp_gate", "proj", "post_norm", "layer_output_scale")]
NEW_TENSORS += [f"blk.3.{name}.weight" for name in ("post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2")]


def test_verify_names_a_fault_in_each_new_tensor(family, file, tmp_path):
    weights = weights_of(file)
    planted = {name: (weights[name] * 1.05, None) for name in NEW_TENSORS}
    planted["rope_freqs.weight"] = (np.where(weights["rope_freqs.weight"] < 1e9, 1, 1e30).astype(np.float32), None)
    faults = ggsmith.verify(family("gemma4_text"), rewrite(file, tmp_path / "bad.gguf", None, planted), logits=False)
    assert [name for name in NEW_TENSORS if not any(f" {name} " in fault for fault in faults["faults"])] == []


@pytest.mark.slow
def test_verify_takes_a_count_for_each_layer_where_one_would_do(tmp_path):
    folder = save_family(tmp_path / "model", "gemma4_text", num_global_key_value_heads=2)
    listed = rewrite(converted(folder, tmp_path), tmp_path / "listed.gguf", {"gemma4.attention.head_count_kv": [2] * 4})
    assert ggsmith.verify(folder, listed, logits=False)["faults"] == []


def test_verify_names_a_fault_in_each_new_key(family, file, tmp_path):
    planted = {"attention.shared_kv_layers": 1, "embedding_length_per_layer_input": 16, "rope.dimension_count_swa": 4}
    planted |= {"attention.key_length_swa": 16, "attention.value_length_swa": 16, "rope.freq_base_swa": 1e4}
    planted |= {"attention.head_count_kv": [2, 2, 2, 1], "attention.sliding_window_pattern": [True, False] + [True] * 2}
    bad = rewrite(file, tmp_path / "bad.gguf", {f"gemma4.{key}": value for key, value in planted.items()})
    faults = ggsmith.verify(family("gemma4_text"), bad, logits=False)["faults"]
    assert [key for key in planted if not any(f"gemma4.{key} " in fault for fault in faults)] == []


@pytest.fixture(scope="module", params=[True, slow(False)], ids=["tied", "untied"])
def wide_gemma(request, tmp_path_factory):
    """With rows of whole K-quant blocks."""
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "hidden_size_per_layer_input")
    fields = dict.fromkeys(widths, 256) | {"head_dim": 64, "global_head_dim": 64, "num_experts": 3}
    folder = save_family(tmp_path_factory.mktemp("wide"), "gemma4_text", **fields, tie_word_embeddings=request.param)
    return ggsmith.convert(folder, folder / "m.gguf", type="f16")


def assert_planned_as_by_llama_quantize(source, type_name, *flags, imatrix=None, **options):
    flags += ("--imatrix", imatrix) if imatrix else ()
    result = run(stock_tool("llama-quantize"), "--dry-run", *flags, source, type_name)
    listed = re.findall(r"\] (\S+) +- \[.*type = +(\w+),.*MiB(?: \((\w+)\))?$", result.stderr + result.stdout, re.M)
    own = requantizing.plan(source, None, type_name, Options(imatrix=imatrix), **options).text.types
    assert {name: own[name].name for name in own} == {name: (new or old).upper() for name, old, new in listed}


@pytest.mark.parametrize(
    "type_name", [name if name in ("q4_k_m", "q2_k") else slow(name) for name in MIXES if name != "nvfp4"]
)
def test_every_tensor_gets_llama_quantizes_type(wide_gemma, type_name, tmp_path):
    imatrix = save_even_imatrix(wide_gemma, tmp_path / "imatrix.dat") if type_name in LOW_BIT_MIXES else None
    assert_planned_as_by_llama_quantize(wide_gemma, type_name, imatrix=imatrix)


def test_the_embeddings_type_is_that_of_the_per_layer_table_too(wide_gemma):
    assert_planned_as_by_llama_quantize(wide_gemma, "q4_0", "--token-embedding-type", "q5_1", embedding_type="q5_1")


@pytest.mark.slow
def test_an_imatrix_is_llama_cpps_and_serves_either_layout(file, text, tmp_path):
    fused, stock = as_llama_cpp_writes(file, tmp_path / "fused.gguf"), tmp_path / "stock.gguf"
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    output_of(
        stock_tool("llama-imatrix"), *exact, "-m", fused, "-f", text, "-c", 512, "--chunks", 3, "-t", 1, "-o", stock
    )
    own = ggsmith.imatrix(fused, text, tmp_path / "own.gguf", chunks=3, context=512)
    want = weights_of(stock)
    for name, sums in weights_of(own).items():
        if "_exps" not in name or name.startswith("blk.0."):  # later, near ties send a few tokens to other experts
            assert np.abs(sums - want[name]).max() < 0.02 * want[name].max(), name
    by_stock = ggsmith.quantize(file, tmp_path / "by-stock.gguf", "q4_0", imatrix=stock)
    in_its_layout = ggsmith.quantize(fused, tmp_path / "in-its-layout.gguf", "q4_0", imatrix=stock)
    gate, up = (weights_of(by_stock)[f"blk.1.ffn_{part}_exps.weight"] for part in ("gate", "up"))
    assert np.array_equal(np.hstack([gate, up]), weights_of(in_its_layout)["blk.1.ffn_gate_up_exps.weight"])


@pytest.mark.slow
def test_calibration_resumes_among_the_layers_that_share_a_cache(file, text, tmp_path):
    """The file is in llama.cpp's layout, where some matrices multiply nothing."""
    source, starts = as_llama_cpp_writes(file, tmp_path / "source.gguf", fuses_qkv=True), []

    def calibrate(name, stop_at=None):
        def progress(stage, done, total):
            starts.extend([done] * (stage == "calibrating"))
            if starts[-1:] == [stop_at]:
                raise KeyboardInterrupt

        starts.clear()
        pipeline.write(requantizing.plan(source, tmp_path / name, "q4_0", Options(calibrate=text)), 1, progress)
        return (tmp_path / name).read_bytes()

    whole = calibrate("whole.gguf")
    with pytest.raises(KeyboardInterrupt):
        calibrate("resumed.gguf", stop_at=3)
    assert calibrate("resumed.gguf") == whole and starts[0] == 3


def test_the_costs_for_a_size_count_every_path_to_the_logits(file):
    """Layer by layer they are what one backward pass through the whole model gives."""
    network, chunks = Network(file, LoadedModel(file)), [IDS]
    names = ["token_embd.weight", "per_layer_token_embd.weight", "blk.0.attn_v.weight", "blk.1.attn_k.weight"]
    found, whole = {}, {}

    def look_up(table, numbers):
        return whole.setdefault(table.name, network.rows(table, numbers).requires_grad_())

    def multiply(part, inputs):
        if (outputs := network.exactly(part, inputs)).requires_grad and part.name in names[2:]:
            whole.setdefault(part.name, outputs).retain_grad()
        return outputs

    memory = network.begin(chunks, look_up)
    for layer in network.layers:
        memory = network.run(layer, memory, multiply)
    logits = network.logits(memory, multiply)[0]
    torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum").backward()
    with (
        mock.patch.object(sensitivity._Survey, "draw", lambda _, logits: logits.argmax(-1)),
        mock.patch.object(sensitivity._Survey, "add", lambda _, name, __, by_row, ___: found.update({name: by_row})),
    ):
        sensitivity.measure_costs(network, chunks, {name: [] for name in names}, False, lambda *_: None)
    for name in names:
        squares = whole[name].grad.square()
        want = squares[0].sum(1) if name in names[:2] else squares.sum(0) / squares.sum()
        assert torch.allclose(found[name], want, rtol=1e-3), name


@pytest.mark.slow
@PEFT_WARNINGS
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens_per_layer", "embed_tokens", "per_layer_projection"], "use_dora": True},
        {"target_modules": ["proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        {"target_modules": ["k_proj"], "modules_to_save": ["router", "per_layer_projection_norm"]},
    ],
    ids=str,
)
def test_an_adapter_of_its_own_modules_matches_peft(family, tmp_path, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("gemma4_text"), dtype=torch.float32)
    with torch.no_grad():
        want = save_trained(model, tmp_path / "adapter", **options)(torch.tensor([IDS])).logits[0].numpy()
    assert logit_error(with_f32_cache(converted(tmp_path / "adapter", tmp_path)).eval(IDS), want) < F32_BOUND


@PEFT_WARNINGS
def test_an_adapter_with_new_tokens_needs_their_per_layer_rows(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("gemma4_text"))
    model.resize_token_embeddings(VOCAB + 4, mean_resizing=False)
    save_trained(model, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(ggsmith.Error, match=r"lacks the new rows of model\.embed_tokens_per_layer"):
        converted(tmp_path / "adapter", tmp_path)
