"""A broken or unsupported checkpoint is refused with its cause, and leaves nothing behind."""

import json
import random

import pytest
import torch

import ggsmith
from tests.support.checkpoints import edit_json, edit_weights, save_checkpoint
from tests.support.commands import GGSMITH, assert_refused, run
from tests.support.marks import slow

UP = "model.layers.1.mlp.up_proj.weight"


def refusal(folder, type_name="f16"):
    output = folder.parent / "out"
    output.mkdir(exist_ok=True)
    with pytest.raises(ggsmith.Error) as caught:
        ggsmith.convert(folder, output, type=type_name)
    assert not list(output.iterdir())
    assert folder.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "mamba"}, 'model_type is "mamba"'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear"}}, "partial_rotary_factor is 0.5"),
        ({"hadamard_config": "signs.json"}, 'hadamard_config is "signs.json"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'type is "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "long_factor is missing"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ({"quantization_config": {"quant_method": "aqlm"}}, 'quant_method is "aqlm"'),
        ({"intermediate_size": 128}, "intermediate_size 128"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"hidden_size": "64"}, 'hidden_size is "64"'),
        ({"attention_bias": True}, "q_proj.bias, which is missing"),
        ({"vocab_size": 300}, "395 tokens, but the model's embedding has 300 rows"),
    ],
    ids=str,
)
def test_config_fault_is_named(checkpoint, fields, cause):
    edit_json(checkpoint / "config.json", **fields)
    assert cause in refusal(checkpoint)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "is truncated"),
        ("model.safetensors", lambda data: data[:100], "is truncated"),
        ("model.safetensors", lambda data: b"", "is truncated"),
        ("model.safetensors", lambda data: data + b"x", "stray data"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", lambda data: b"{}", "'model' is missing"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_file_is_named(checkpoint, name, change, cause):
    (checkpoint / name).write_bytes(change((checkpoint / name).read_bytes()))
    message = refusal(checkpoint)
    assert name in message and cause in message


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(checkpoint, name):
    (checkpoint / name).unlink()
    assert name in refusal(checkpoint)


def test_rotated_weights_are_refused_by_their_files_name(checkpoint):
    (checkpoint / "hadamard_packing.json").write_text('{"kind": "hadamard-weight-fold"}')
    assert "has hadamard_packing.json" in refusal(checkpoint)


@pytest.mark.parametrize(("code", "warns"), [("modeling_llama.LlamaForCausalLM", False), ("looped.Model", True)])
def test_a_checkpoints_own_code_gets_a_warning(checkpoint, tmp_path, caplog, code, warns):
    edit_json(checkpoint / "config.json", auto_map={"AutoModelForCausalLM": code})
    ggsmith.convert(checkpoint, tmp_path)
    assert (code in caplog.text) == warns


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("model-00001-of-00001.safetensors", "need their index"), ("flax_model.msgpack", "flax_model.msgpack is not")],
)
def test_weights_under_another_name_are_pointed_out(checkpoint, name, remedy):
    (checkpoint / "model.safetensors").rename(checkpoint / name)
    assert remedy in refusal(checkpoint)


def test_missing_or_escaping_shard_is_named(tmp_path):
    folder = save_checkpoint(tmp_path / "model", shard_size="60KB")
    shard = max(folder.glob("*.safetensors"))
    shard.rename(tmp_path / shard.name)
    assert f"has no {shard.name}" in refusal(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={UP: f"../{shard.name}"})
    assert "outside the checkpoint" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "type_name", "cause"),
    [
        (lambda weights: weights.pop(UP), "f16", "missing"),
        (lambda weights: weights.update({UP: weights[UP].to(torch.float8_e4m3fn)}), "f16", "no quantization_config"),
        (lambda weights: weights.update({f"{UP}_scale": torch.ones(1)}), "f16", "has no place"),
        (lambda weights: weights[UP][5, 9].fill_(torch.nan), "f32", "NaN"),
        (lambda weights: weights[UP][5, 9].fill_(torch.inf), "q4_k_m", "infinite"),
        (lambda weights: weights[UP][5, 9].fill_(7e4), "f16", "too large"),
        (lambda weights: weights[UP][5, 9].fill_(1e30), "q4_0", "too large"),
    ],
)
def test_tensor_fault_is_named(checkpoint, change, type_name, cause):
    edit_weights(checkpoint, change)
    message = refusal(checkpoint, type_name)
    assert UP in message and cause in message


def test_the_command_prints_one_line_for_a_fault_found_midway(checkpoint, tmp_path):
    edit_weights(checkpoint, lambda weights: weights[UP][0, 0].fill_(torch.nan))
    assert_refused(run(*GGSMITH, "convert", checkpoint, "-o", tmp_path / "out.gguf"), UP)
    assert list(tmp_path.iterdir()) == [checkpoint]


def _damage(content, generator):
    """Replaces or removes one value, somewhere in nested JSON."""
    key = generator.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if isinstance(content[key], dict | list) and content[key] and generator.random() < 0.8:
        _damage(content[key], generator)
    elif generator.random() < 0.2:
        del content[key]
    else:
        content[key] = generator.choice(
            [None, True, -1, 0, 3, 10**30, 0.5, 1e400, "", "x", "\ud800", [], [1], {}, {"a": 1}]
        )


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
)
@pytest.mark.parametrize("trials", [30, slow(200)])
def test_any_damaged_field_is_refused_or_gives_a_file_that_loads(checkpoint, tmp_path, name, trials):
    original, generator, refused = (checkpoint / name).read_bytes(), random.Random(name), 0
    end = 8 + int.from_bytes(original[:8], "little")
    text, data = (original, b"") if name.endswith(".json") else (original[8:end], original[end:])
    for _ in range(trials):
        _damage(content := json.loads(text), generator)
        damaged = json.dumps(content).encode()
        (checkpoint / name).write_bytes(len(damaged).to_bytes(8, "little") + damaged + data if data else damaged)
        try:
            file = ggsmith.convert(checkpoint, tmp_path / "out.gguf", force=True)
        except ggsmith.Error:
            refused += 1
        else:
            ggsmith.Model(file).close()
    assert refused > 0
