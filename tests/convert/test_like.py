"""`convert --like`, on families of transformers that no list here has."""

import json
import re
import shlex
import sys

import pytest
import transformers

import ggsmith
from ggsmith._convert.families import MODEL_TYPES
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.commands import GGSMITH, assert_refused, run
from tests.support.families import MULTIPLIERS
from tests.support.hubs import running_hub
from tests.support.in_process import in_process
from tests.support.judges import assert_both_engines_match
from tests.support.marks import slow

LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8}
HEADS = {"head_dim": 16}


def advised_command(folder):
    with pytest.raises(ggsmith.Error, match="That is not listed") as raised:
        ggsmith.convert(folder, folder.parent)
    return shlex.split(re.search("`(.*)`", str(raised.value))[1])


@pytest.mark.parametrize(
    ("model_type", "config", "like"),
    [
        ("seed_oss", HEADS, "qwen2"),
        slow("ministral", HEADS | {"sliding_window": 1024, "max_position_embeddings": 2048}, "mistral"),
        slow("cwm", HEADS, "llama"),
        slow("youtu", LATENT, "deepseek_v3"),
    ],
)
def test_the_advised_command_gives_a_right_file(tmp_path, model_type, config, like):
    assert model_type not in MODEL_TYPES
    folder, file = save_checkpoint(tmp_path / "my model", model_type=model_type, **config), tmp_path / "m.gguf"
    command = advised_command(folder)
    assert command == ["ggsmith", "convert", str(folder), "--like", like]
    in_process("convert", folder, "--like", like, "-o", file, "--type", "f32")
    assert_both_engines_match(folder, file)
    assert ggsmith.verify(folder, file)["faults"] == []
    assert "m.gguf" in in_process("compare", folder, file)


def test_the_advice_prefers_a_family_that_reads_more_of_the_config(tmp_path):
    folder = save_checkpoint(tmp_path / "model", model_type="granite", **MULTIPLIERS)
    edit_json(folder / "config.json", model_type="basalt")
    assert advised_command(folder)[-1] == "granite"


@pytest.mark.parametrize(
    ("model_type", "config", "like", "cause"),
    [
        ("ernie4_5", HEADS, "llama", "logits are off"),  # its RoPE pairs other values
        slow("granite", {"attention_multiplier": 0.25, "logits_scaling": 1.001}, "llama", "off by 0.10%"),
        (
            "cwm",
            HEADS | {"sliding_window": 512, "layer_types": ["full_attention", "sliding_attention"]},
            "llama",
            "sliding_window",
        ),
    ],
)
def test_tensors_that_fit_with_other_answers_leave_no_file(tmp_path, model_type, config, like, cause):
    folder = save_checkpoint(tmp_path / "model", model_type=model_type, **config)
    with pytest.raises(ggsmith.Error, match=f"was not written.*{cause}"):
        ggsmith.convert(folder, tmp_path / "m.gguf", type="q8_0", like=like)
    assert list(tmp_path.iterdir()) == [folder]


def test_each_type_of_a_set_is_verified(tmp_path):
    folder = save_checkpoint(tmp_path / "model", model_type="ernie4_5", **HEADS)
    with pytest.raises(ggsmith.Error, match=r"F16\.gguf was not written.*logits are off"):
        in_process("convert", folder, "-o", tmp_path, "--type", "f16,q8_0", "--like", "llama")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_checkpoints_own_code_is_no_judge(checkpoint, tmp_path):
    (checkpoint / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(checkpoint / "config.json", model_type="heron", auto_map=classes)
    with pytest.raises(ggsmith.Error, match="no such language model"):
        ggsmith.convert(checkpoint, tmp_path / "m.gguf", like="llama")
    assert list(tmp_path.iterdir()) == [checkpoint] and "own" not in sys.modules


def test_no_advice_where_nothing_fits_and_no_family_by_a_wrong_name(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", model_type="heron", intermediate_size=32)
    with pytest.raises(ggsmith.Error, match="supported type"):
        ggsmith.convert(checkpoint, tmp_path)
    with pytest.raises(ggsmith.Error, match=r"not 'lama'.* llama, "):
        ggsmith.convert(checkpoint, tmp_path, like="lama")


@pytest.mark.slow
@PEFT_WARNINGS
def test_an_adapter_of_an_unlisted_model(tmp_path):
    base = save_checkpoint(tmp_path / "base", model_type="seed_oss", **HEADS)
    save_trained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    assert ggsmith.convert(tmp_path / "adapter", tmp_path, type="f16", like="qwen2").exists()


@pytest.mark.slow
def test_the_advice_on_a_hub_model_downloads_no_weights(checkpoint, tmp_path):
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"model_type": "heron"}).encode()
    with running_hub() as hub:
        hub.publish("owner/model", files)
        result = run(*GGSMITH, "convert", "owner/model", env={"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub"})
    assert_refused(result, "`ggsmith convert owner/model --like llama`")
    assert hub.downloads == ["config.json"]
