"""Checkpoints larger than memory. Tiny ones take the same ways, once the sizes that count as large are lowered."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest
import torch

import ggsmith
from ggsmith._convert import decoder
from ggsmith._convert.checkpoint.hub import open_source
from ggsmith._convert.families.llama import LLAMA
from ggsmith._convert.gguf.reader import GgufFile
from ggsmith._convert.source_model import Checkpoint
from ggsmith._verify import copies, images, lazy_weights, logits, reference, runs
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import output_of
from tests.support.families import EVERY_FEATURE
from tests.support.judges import source_model
from tests.support.marks import slow

PLAIN_FAMILIES = ("qwen3_moe", "gemma3_text", "gpt2")
FAMILIES = [name if name in PLAIN_FAMILIES else slow(name) for name in EVERY_FEATURE]


@pytest.fixture
def as_if_large(monkeypatch):
    """Gives the bytes of weights in each temporary copy."""
    sizes, write_file = [], copies.write_file

    def recorded(path, layout, threads):
        sizes.append(sum(copies.bytes_of(placed.type, placed.tensor.size) for placed in layout.tensors))
        write_file(path, layout, threads)

    monkeypatch.setattr(copies, "write_file", recorded)
    monkeypatch.setattr(copies, "LARGEST_FLOAT_COPY", 0)
    monkeypatch.setattr(runs, "LARGEST_CACHED_FILE", 0)
    monkeypatch.setattr(lazy_weights, "BAND_VALUES", 5000)
    return sizes


@pytest.mark.parametrize("model_type", FAMILIES)
def test_weights_on_disk_give_the_logits_of_weights_in_memory(family, as_if_large, monkeypatch, model_type):
    monkeypatch.setattr(reference, "TOKENS_IN_PASS", 80)
    judge = reference.Reference(Checkpoint(open_source(family(model_type))), with_tower=False)
    assert all(isinstance(each, lazy_weights.LazyWeight) for each in judge._model.parameters() if each.ndim > 1)
    texts = [list(range(first, first + 40)) for first in (5, 100, 300)]
    in_memory = source_model(family(model_type))
    with torch.no_grad():
        want = np.stack([in_memory(torch.tensor([ids])).logits[0] for ids in texts])
    np.testing.assert_allclose(judge.logits(texts[0]), want[0], atol=1e-4)
    np.testing.assert_allclose(list(judge.last_logits_of_each(texts, 7)), want[:, -7:], atol=1e-4)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_quantized_file_passes_its_second_run_with_no_copy(family, as_if_large, tmp_path, model_type):
    report = ggsmith.verify(family(model_type), ggsmith.convert(family(model_type), tmp_path, type="q4_0"))
    assert report["faults"] == [] and report["logits"]["largest_relative_error"] > 0.05 and not as_if_large


@pytest.mark.parametrize("model_type", FAMILIES)
def test_idle_layers_give_the_logits_of_a_model_without_them(family, tmp_path, model_type):
    file = GgufFile(ggsmith.convert(family(model_type), tmp_path, type="f32"))
    checkpoint, ids = Checkpoint(open_source(family(model_type))), list(range(5, 25))
    with copies.exact_copy(file, copies.first_layers(checkpoint.tensors, 1), threads=1) as path:
        got = runs.logits_of_copy(path, file, ids, threads=1)
    want = reference.Reference(checkpoint, with_tower=False).logits(ids, layers=1)
    assert logits.relative_errors(got, want).mean() < logits.TOLERANCE


def test_the_first_wrong_layer_is_found_with_no_copy(as_if_large, tmp_path, monkeypatch):
    def layer(sizes, index):
        *others, down = LLAMA.layer(sizes, index)
        negated = dataclasses.replace(down, combine=lambda t: t[0].derive(lambda *rows: -t[0].read(*rows)))
        return [*others, negated if index == 3 else down]

    monkeypatch.setattr(decoder, "FAMILIES", [dataclasses.replace(LLAMA, layer=layer)])
    folder = save_checkpoint(tmp_path / "model", num_hidden_layers=5)
    with pytest.raises(ggsmith.Error, match="layer 3 is the first to differ"):
        ggsmith.convert(folder, tmp_path, type="q4_0", verify=True)
    assert not as_if_large


def test_a_picture_runs_again_through_a_copy_of_the_first_layers(vision_model, as_if_large, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "EXACT_LAYERS", 1)
    made = vision_model("qwen2-vl")
    report = ggsmith.verify(made.folder, ggsmith.convert(made.folder, tmp_path, type="q4_0"))
    assert report["faults"] == [] and "only the first 1 layers" in report["notes"][0]
    tensors = ggsmith.inspect(made.text)["tensors"]
    assert as_if_large[0] == sum(each["bytes"] for each in tensors if not each["name"].startswith("blk.1."))


# RLIMIT_DATA counts all memory but mapped files, whose pages the system takes back as it needs them.
LIMITED = """
import json, re, resource, sys
import ggsmith, ggsmith._verify.images, transformers.models.qwen3_moe.modeling_qwen3_moe

ggsmith._verify.copies.LARGEST_FLOAT_COPY = 0
folder, file, text, room = sys.argv[1:]
limit = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) + int(room)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
verified = ggsmith.verify(folder, file, threads=1)
print(json.dumps([verified, ggsmith.compare(folder, file, text, chunks=2, context=8, threads=1)]))
"""


@pytest.mark.slow
def test_a_checkpoint_larger_than_the_memory_limit_is_verified_and_compared(texts, tmp_path):
    """The embedding, the output matrix and the one layer's experts would each overfill the room alone."""
    room = 250_000_000
    sizes = {"vocab_size": 262_144, "hidden_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 8}
    sizes |= {"num_experts": 256, "moe_intermediate_size": 384, "norm_topk_prob": True}
    folder = save_checkpoint(tmp_path / "model", dtype=torch.float32, model_type="qwen3_moe", **sizes)
    assert (folder / "model.safetensors").stat().st_size > 3 * room
    file = ggsmith.convert(folder, tmp_path, type="q4_0")
    printed = output_of(sys.executable, "-c", LIMITED, folder, file, texts[1], room, env={"OMP_NUM_THREADS": 1})
    shutil.rmtree(tmp_path)
    verified, compared = json.loads(printed)
    assert verified["faults"] == [] and verified["logits"]["largest_relative_error"] > 0.05
    assert compared["tokens"] == 6 and compared["files"][0]["kl_divergence"] > 0
