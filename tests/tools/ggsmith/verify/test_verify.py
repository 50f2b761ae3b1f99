"""Sound files pass, whoever wrote them, and each planted fault is named."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._convert import decoder
from ggsmith._convert.families.llama import LLAMA
from tests.support.checkpoints import END, TEMPLATE, TURN, edit_json, save_checkpoint, train_sentencepiece
from tests.support.commands import GGSMITH, assert_refused, run
from tests.support.families import FAMILY_CASES
from tests.support.files import metadata_of, rewrite, weights_of
from tests.support.judges import stock_quantized

Q, K, UP, GATE = (f"blk.1.{name}.weight" for name in ("attn_q", "attn_k", "ffn_up", "ffn_gate"))


@pytest.mark.parametrize("type_name", ["f16", "q4_k_m"])
@pytest.mark.parametrize("model_type", FAMILY_CASES)
def test_a_sound_file_passes(family, tmp_path, model_type, type_name):
    report = ggsmith.verify(family(model_type), ggsmith.convert(family(model_type), tmp_path, type=type_name))
    assert (report["faults"], report["notes"]) == ([], [])
    assert (report["logits"]["kl_divergence"] < 1e-3) == (type_name == "f16")


@pytest.mark.slow
def test_the_command_passes_a_real_model(smol, smol_as):
    result = run(*GGSMITH, "verify", smol, smol_as("q4_k_m"))
    assert (result.returncode, result.stderr) == (0, "")
    assert all(
        words in result.stdout for words in ("largest logit error", "KL divergence", "same top token", " matches ")
    )


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["BF16", "Q2_K", "Q3_K_S", "IQ3_S", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q8_0"])
def test_llama_quantizes_files_pass(wide, wide_as, tmp_path, type_name):
    assert ggsmith.verify(wide, stock_quantized(wide_as("f16"), type_name, tmp_path))["faults"] == []


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2"])
def test_a_file_with_only_the_usual_keys_and_a_tie_stored_twice_passes(family, tmp_path, model_type):
    file = ggsmith.convert(family(model_type), tmp_path, type="f32")
    optional = ("ggsmith", "eos_token_ids", "vocab_size", "add_eos", *(("merges",) if model_type == "mistral" else ()))
    absent = {key: None for key in metadata_of(file) if any(word in key for word in optional)}
    output = weights_of(file).get("output.weight", weights_of(file)["token_embd.weight"])
    foreign = rewrite(file, tmp_path / "foreign.gguf", absent, {"output.weight": (output, Type.F32)})
    assert ggsmith.verify(family(model_type), foreign)["faults"] == []


def test_tokenizer_model_is_judged_by_sentencepiece(checkpoint, tmp_path):
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "tokenizer.model").write_bytes(train_sentencepiece())
    file = ggsmith.convert(checkpoint, tmp_path, verify=True)
    unspaced = rewrite(file, tmp_path / "bad.gguf", {"tokenizer.ggml.add_space_prefix": False})
    assert "the ids of 'word' differ" in ggsmith.verify(checkpoint, unspaced)["faults"][0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("source"))
    edit_json(folder / "generation_config.json", eos_token_id=[END, TURN])
    return folder


def first_fault(source, tmp_path, metadata=None, tensors=lambda weights: {}, type_name="f16"):
    file = ggsmith.convert(source, tmp_path, type=type_name)
    changed = {
        name: None if values is None else (values.astype(np.float32), Type.F32)
        for name, values in tensors(weights_of(file)).items()
    }
    return ggsmith.verify(source, rewrite(file, tmp_path / "planted.gguf", metadata, changed))["faults"][0]


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"llama.rope.freq_base": 1e6}, "llama.rope.freq_base is 1000000, and should be 10000"),
        ({"llama.rope.scaling.factor": 2.0}, "llama.rope.scaling.factor"),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-5}, "layer_norm_rms_epsilon"),
        ({"llama.attention.head_count_kv": None}, "head_count_kv"),
        ({"llama.attention.sliding_window": 500}, "sliding_window"),
        ({"llama.block_count": None}, "block_count is absent"),
        ({"general.architecture": "qwen2"}, "general.architecture"),
        ({"tokenizer.ggml.pre": "qwen2"}, "tokenizer.ggml.pre is qwen2"),
        ({"tokenizer.ggml.pre": None}, "tokenizer.ggml.pre is absent"),
        ({"tokenizer.ggml.add_bos_token": True}, "the ids of '' differ"),
        ({"tokenizer.ggml.eot_token_id": None}, "end token '<|turn|>'"),
        ({"tokenizer.ggml.eot_token_id": None, "tokenizer.ggml.eos_token_ids": None}, "end token '<|turn|>'"),
        ({"tokenizer.ggml.eos_token_ids": [END]}, "end token '<|turn|>'"),
        ({"tokenizer.ggml.eom_token_id": 50}, "token 50 ends a text"),
        ({"tokenizer.chat_template": TEMPLATE.replace(" | trim", "")}, "tokenizer.chat_template renders"),
        ({"tokenizer.chat_template": "{% if %}"}, "tokenizer.chat_template renders"),
        ({"tokenizer.chat_template": None}, "tokenizer.chat_template is absent"),
        ({"tokenizer.ggml.token_type": [1] * 448}, "tokenizer.ggml.token_type"),
        ({"tokenizer.ggml.tokens": 5}, "tokenizer.ggml.tokens"),
    ],
    ids=str,
)
def test_a_wrong_key_is_named(source, tmp_path, metadata, named):
    assert named in first_fault(source, tmp_path, metadata)


def with_row(values, row, value):
    values = values.copy()
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (lambda w: {UP: w[GATE], GATE: w[UP]}, f"it holds the values of {UP}"),
        (lambda w: {UP: w[UP] * 1.01}, f"{UP} is off by 1.0"),
        (lambda w: {UP: with_row(w[UP], 9, np.nan)}, "not finite, in row 9"),
        (lambda w: {UP: w[UP].T}, f"{UP} has the shape [64, 96]"),
        (lambda w: {UP: None}, f"{UP} is missing"),
        (lambda w: {"rope_freqs.weight": np.ones(8)}, "rope_freqs.weight is not in the source"),
    ],
)
def test_a_wrong_tensor_is_named(source, tmp_path, tensors, named):
    assert named in first_fault(source, tmp_path, tensors=tensors)


def test_q_and_k_left_unpermuted_are_named(source, tmp_path):
    stored = safetensors.torch.load_file(source / "model.safetensors")
    raw = {
        name: stored[f"model.layers.1.self_attn.{x}_proj.weight"].float().numpy() for name, x in ((Q, "q"), (K, "k"))
    }
    fault = first_fault(source, tmp_path, tensors=lambda weights: raw)
    assert Q in fault and "not permuted" in fault


def test_faults_show_through_quantizing(wide, wide_as, tmp_path):
    places = {
        t["name"]: slice(t["offset"], t["offset"] + t["bytes"]) for t in ggsmith.inspect(wide_as("q4_k_m"))["tensors"]
    }
    data, row = bytearray(wide_as("q4_k_m").read_bytes()), places["token_embd.weight"].start + 7 * 144
    data[places[UP]], data[places[GATE]] = data[places[GATE]], data[places[UP]]
    data[row : row + 144] = bytes(144)
    (tmp_path / "planted.gguf").write_bytes(data)
    result = run(*GGSMITH, "verify", wide, tmp_path / "planted.gguf", "--json", "--no-logits")
    lost_row, swapped, _ = json.loads(result.stdout)["faults"]
    assert result.returncode == 1
    assert "token_embd.weight" in lost_row and "from row 7" in lost_row
    assert swapped.startswith(f"the tensor {GATE}") and swapped.endswith(UP)


@pytest.mark.parametrize("type_name", ["f16", "q4_k_m"])
def test_transformers_catches_a_fault_of_our_own_converter_and_nothing_is_written(tmp_path, monkeypatch, type_name):
    def halved(tensors):
        return tensors[0].derive(lambda *rows: tensors[0].floats(*rows) / 2, np.float32)

    def layer(sizes, index):
        *others, down = LLAMA.layer(sizes, index)
        return [*others, dataclasses.replace(down, combine=halved) if index == 2 else down]

    monkeypatch.setattr(decoder, "FAMILIES", [dataclasses.replace(LLAMA, layer=layer)])
    folder = save_checkpoint(tmp_path / "model", num_hidden_layers=5)
    with pytest.raises(ggsmith.Error, match="layer 2 is the first to differ"):
        ggsmith.convert(folder, tmp_path, type=type_name, verify=True)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_checkpoints_own_code_is_not_run(checkpoint, tmp_path):
    (checkpoint / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    edit_json(checkpoint / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert ggsmith.convert(checkpoint, tmp_path, verify=True).is_file()
    assert not (tmp_path / "ran").exists()


def test_a_padding_token_past_the_embedding_does_not_stop_transformers(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", pad_token_id=32000)
    assert ggsmith.convert(checkpoint, tmp_path, verify=True).is_file()


def test_json_as_windows_saves_it_passes(tmp_path):
    folder = save_checkpoint(tmp_path / "model", shard_size="60KB")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert ggsmith.convert(folder, tmp_path, verify=True).is_file()


def test_what_is_no_gguf_file_is_refused(tiny):
    assert_refused(run(*GGSMITH, "verify", tiny, tiny / "config.json"), "config.json", "not a GGUF file")
