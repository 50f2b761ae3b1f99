"""What a Llama checkpoint can say, judged by transformers, through both our engine and stock llama.cpp."""

import shutil

import pytest
import torch

import ggsmith
from tests.support.checkpoints import edit_json, edit_weights, save_checkpoint
from tests.support.commands import GGSMITH, output_of
from tests.support.families import LINEAR, LLAMA3, YARN, longrope, rope
from tests.support.files import types_of
from tests.support.judges import assert_both_engines_match

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_matches_transformers(folder):
    return assert_both_engines_match(folder, ggsmith.convert(folder, folder.parent / "model.gguf", type="f32"))


def converted_bytes(folder, tmp_path):
    return ggsmith.convert(folder, tmp_path / "again.gguf", type="f16").read_bytes()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4, "dtype": torch.float16},
        {"num_key_value_heads": 1, "dtype": torch.float32},
        {"head_dim": 24, "intermediate_size": 75},
        {"attention_bias": True, "mlp_bias": True},
        {"rms_norm_eps": 0.05},
        rope({"rope_type": "default"}),
        rope(LINEAR),
        rope(LLAMA3, rope_theta=1e4),
        rope(YARN),
        rope(YARN, mscale=2.0, mscale_all_dim=0.5),
        rope(YARN, beta_fast=4.0, beta_slow=0.5, truncate=False),
        rope(longrope(8), original_max_position_embeddings=64),
    ],
    ids=str,
)
def test_config_matches_transformers(tmp_path, config):
    assert_matches_transformers(save_checkpoint(tmp_path / "model", **config))


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2}, LLAMA3, YARN], ids=str)
def test_rope_in_the_older_layout_matches_transformers(checkpoint, scaling):
    edit_json(checkpoint / "config.json", lambda c: c.pop("rope_parameters"), rope_theta=300, rope_scaling=scaling)
    assert_matches_transformers(checkpoint)


def test_absent_fields_take_transformers_defaults(checkpoint):
    optional = ["rope_parameters", "rms_norm_eps", "head_dim", "hidden_act", "tie_word_embeddings", "attention_bias"]
    edit_json(checkpoint / "config.json", lambda config: [config.pop(name) for name in optional])
    assert_matches_transformers(checkpoint)


@pytest.mark.parametrize(
    ("change", "has_output"),
    [
        (lambda weights: weights.update({HEAD: weights[EMBEDDING].clone()}), False),
        (lambda weights: weights.pop(EMBEDDING), False),
        (lambda weights: None, True),
    ],
    ids=["stored twice", "stored as the head", "stored apart"],
)
def test_tied_weights_follow_transformers(checkpoint, change, has_output):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    edit_weights(checkpoint, change)
    assert ("output.weight" in types_of(assert_matches_transformers(checkpoint))) == has_output


def test_shards_give_the_same_bytes_as_one_file(tmp_path, tiny_as):
    folder = save_checkpoint(tmp_path / "sharded", shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert converted_bytes(folder, tmp_path) == tiny_as("f16").read_bytes()


def test_leftovers_that_transformers_ignores_change_nothing(checkpoint, tmp_path, tiny_as):
    edit_weights(checkpoint, lambda w: w.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}))
    (checkpoint / "consolidated.safetensors").write_bytes(b"another copy")
    assert converted_bytes(checkpoint, tmp_path) == tiny_as("f16").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_changes_nothing(checkpoint, tmp_path, tiny_as, encoding):
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert converted_bytes(checkpoint, tmp_path) == tiny_as("f16").read_bytes()


def test_unusual_folder_name_in_an_ascii_locale(tiny, tiny_as, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "модель [v2] 100%")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    output_of(*GGSMITH, "convert", folder, "--type", "f16", env=ascii_locale, cwd=tmp_path)
    assert (tmp_path / "модель [v2] 100%-f16.gguf").read_bytes() == tiny_as("f16").read_bytes()
