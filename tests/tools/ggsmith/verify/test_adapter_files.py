"""`verify` finds what is wrong with an adapter's file."""

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._convert.families.common import parts
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.files import rewrite, weights_of

pytestmark = PEFT_WARNINGS
Q = "blk.1.attn_q.weight"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "adapter"
    save_trained(transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32), folder)
    return folder


@pytest.fixture(scope="module")
def file(folder):
    return ggsmith.convert(folder, folder.parent, adapter=True)


def with_one_value(value):
    def change(b):
        b[7, 1] = value
        return b

    return change


@pytest.mark.parametrize(
    ("keys", "change", "fault"),
    [
        ({"adapter.lora.alpha": 13.0}, np.copy, "is off by 8.3"),
        ({"general.architecture": "qwen2"}, np.copy, "general.architecture is qwen2"),
        ({"llama.block_count": 3}, np.copy, "block_count is 3"),
        ({}, np.flipud, f"{Q} is off"),
        ({}, with_one_value(0.5), "in 1 of its rows, from row 7"),
        ({}, with_one_value(np.inf), "not finite"),
        ({}, lambda b: b[:32], "has the shapes"),
    ],
)
def test_a_fault_is_named(folder, file, tmp_path, keys, change, fault):
    b = np.ascontiguousarray(change(weights_of(file)[f"{Q}.lora_b"].copy()), np.float16)
    changed = rewrite(file, tmp_path / "a.gguf", keys, {f"{Q}.lora_b": (b, Type.F16)})
    assert fault in ggsmith.verify(folder, changed, logits=False)["faults"][0]


def test_a_missing_and_a_strange_tensor_are_named(folder, file, tmp_path):
    tensors = {f"{Q}.lora_a": None, "output.weight.lora_a": (np.ones((4, 64), np.float32), Type.F32)}
    missing, strange = ggsmith.verify(folder, rewrite(file, tmp_path / "a.gguf", {}, tensors), logits=False)["faults"]
    assert f"{Q} is missing" in missing and "output.weight.lora_a is not in the source" in strange


def test_other_factors_of_the_same_product_pass(folder, file, tmp_path):
    halved = {name: (values / 2, Type.F32) for name, values in weights_of(file).items() if name.endswith("_b")}
    report = ggsmith.verify(folder, rewrite(file, tmp_path / "a.gguf", {"adapter.lora.alpha": 24.0}, halved))
    assert report["faults"] == [] and report["logits"]["largest_relative_error"] < 0.01


def test_the_logits_show_a_fault_that_the_converter_and_the_tensors_check_share(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "take_rows", lambda tensor, order: tensor)
    with pytest.raises(ggsmith.Error, match=r"was not written.*the logits are off"):
        ggsmith.convert(folder, tmp_path, adapter=True, verify=True)
    assert not list(tmp_path.iterdir())
