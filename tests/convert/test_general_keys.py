"""The keys that say what a model is. The judge is the gguf library's Metadata, which llama.cpp's converter uses."""

import json
import logging
import random
import shutil

import gguf
import pytest

import ggsmith
from tests.support.checkpoints import PROSE, edit_json
from tests.support.commands import output_of
from tests.support.files import metadata_of
from tests.support.hub_caches import cache_repository, go_offline
from tests.support.in_process import in_process
from tests.support.judges import source_ids, stock_ids, stock_tool

CARD = """---
license: other
license_name: harbour-1.0
license_link: https://example.com/licence
language:
- en
- no
tags: [tides, unsloth]
pipeline_tag: text-generation
model_creator: Harbour Lab
base_model:
- harbour/Keeper-v2-Base
- https://huggingface.co/harbour/tide-tables
datasets:
- name: Storm logs
  url: https://example.com/logs
---
# A keeper
"""
SAMPLING = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}


def general_keys(file):
    fields = gguf.GGUFReader(file).fields
    return {key: (each.types[0], each.contents()) for key, each in fields.items() if key.startswith("general.")}


def converters_keys(folder, file, overrides=None):
    weights = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(file).tensors)
    metadata, writer = gguf.Metadata.load(overrides, folder, None, weights), gguf.GGUFWriter(None, "llama")
    metadata.size_label = metadata.size_label or gguf.size_label(weights, weights, 0, 0)
    metadata.set_gguf_meta_model(writer)
    return {key: (each.type, each.value) for key, each in writer.kv_data[0].items()}


def converted(folder, **options):
    return ggsmith.convert(folder, folder.parent / "m.gguf", type="f16", force=True, **options)


@pytest.fixture
def described(checkpoint):
    (checkpoint / "README.md").write_text(CARD)
    edit_json(checkpoint / "generation_config.json", **SAMPLING)
    edit_json(checkpoint / "config.json", _name_or_path="harbour/Keeper-0.1M-Instruct-v1.5")
    return checkpoint


def test_the_keys_cover_those_of_llama_cpps_converter(described):
    file = converted(described)
    wanted = converters_keys(described, file)
    assert len(wanted) > 25 and {key: general_keys(file).get(key) for key in wanted} == wanted


def test_a_file_of_keys_is_taken_as_that_converter_takes_it(described, tmp_path):
    keys = {"general.name": "Mine", "general.quantized_by": "«me»", "general.tags": ["a"], "general.sampling.temp": 1}
    keys |= {"general.base_models": [{"name": "Other", "version": "2"}], "general.sampling.top_k": 7}
    (path := tmp_path / "keys.json").write_text(json.dumps(keys))
    in_process("convert", described, "-o", file := tmp_path / "m.gguf", "--metadata", path)
    wanted, found = converters_keys(described, file, path), general_keys(file)
    assert {key: found.get(key) for key in wanted} == wanted and "general.base_model.1.name" not in found
    assert metadata_of(converted(described, metadata=path, model_name="Wins"))["general.name"] == "Wins"
    assert "general.license" not in metadata_of(converted(described, metadata={"general.license": None}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([1], "not an object of keys"),
        ({"general.architecture": "x"}, "general.architecture is not one of"),
        ({"llama.block_count": 1}, "ggsmith edit"),
        ({"general.tags": "one"}, "takes a JSON list of STRING"),
        ({"general.name": 7}, "takes STRING"),
        ({"general.sampling.top_k": 0.5}, "takes INT32"),
        ({"general.datasets": ["a"]}, "not a list of objects"),
    ],
    ids=str,
)
def test_bad_keys_are_refused(tiny, tmp_path, keys, cause):
    (path := tmp_path / "keys.json").write_text(json.dumps(keys))
    with pytest.raises(ggsmith.Error, match=f"keys.json.*{cause}"):
        ggsmith.convert(tiny, tmp_path, metadata=path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_card_with_a_bom_and_crlf_in_another_folder_gives_the_same_bytes(described, tmp_path):
    wanted, other = converted(described).read_bytes(), described.rename(tmp_path / "Other-7B-Chat")
    (other / "README.md").write_bytes(f"\ufeff{CARD}".replace("\n", "\r\n").encode())
    assert converted(other).read_bytes() == wanted


def test_a_hub_id_names_the_model(checkpoint, tmp_path, monkeypatch):
    cache_repository(tmp_path / "hub", "harbour/Keeper-0.1M-Chat", main=checkpoint)
    go_offline(monkeypatch, tmp_path / "hub")
    file = ggsmith.convert("harbour/Keeper-0.1M-Chat", tmp_path / "m.gguf")
    wanted, found = converters_keys(checkpoint.rename(tmp_path / "Keeper-0.1M-Chat"), file), general_keys(file)
    assert {key: found.get(key) for key in wanted} == wanted
    assert found["general.source.repo_url"][1] == "https://huggingface.co/harbour/Keeper-0.1M-Chat"


def test_no_folder_of_the_trainers_machine_is_written(checkpoint):
    (checkpoint / "README.md").write_text(
        "---\nbase_model: /home/secret/base\ntags: [base_model:adapter:/home/secret/base, lora]\n---\n"
    )
    edit_json(checkpoint / "config.json", _name_or_path="C:\\secret\\run-3")
    assert b"secret" not in converted(checkpoint).read_bytes()


def test_a_broken_card_gets_a_warning_and_an_odd_one_does_no_harm(checkpoint, tiny_as, caplog):
    (card := checkpoint / "README.md").write_text("---\nlicense: [mit\n---\n")
    with caplog.at_level(logging.WARNING):
        assert converted(checkpoint).read_bytes() == tiny_as("f16").read_bytes()
    assert "README.md cannot be read" in caplog.text
    chance, values = random.Random(0), [None, "", "/", "-", "a/-", "1-7B_", 3, [], [[1]], {"name": [1]}, "\0\ud800"]
    for _ in range(10):
        names = ("license", "name", "tags", "base_model", "datasets", "language", "model-index")
        card.write_text(f"---\n{json.dumps({name: chance.choice(values) for name in names})}\n---\n")
        edit_json(checkpoint / "config.json", _name_or_path=chance.choice(values))
        assert metadata_of(converted(checkpoint))["general.name"]


def test_a_name_does_not_make_llama_cpp_take_another_tokenizer_for_phi3s(checkpoint):
    (checkpoint / "README.md").write_text("---\nmodel_name: My-Phi-3-student\n---\n")
    assert stock_ids(converted(checkpoint), f"<|turn|> {PROSE}") == source_ids(checkpoint, f"<|turn|> {PROSE}")


def test_a_projector_has_the_keys_too(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("smolvlm").folder, tmp_path / "model")
    (folder / "README.md").write_text(CARD)
    converted(folder, model_name="Mine")
    found = metadata_of(tmp_path / "mmproj-m.gguf")
    assert (found["general.name"], found["general.license.name"]) == ("Mine", "harbour-1.0")


def recorded(file):
    fields = gguf.GGUFReader(file).fields
    return {key: (each.types, each.contents()) for key, each in fields.items() if key.startswith("quantize.imatrix.")}


def test_an_imatrix_and_a_calibration_are_recorded_as_llama_quantize_does(tiny_as, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # its build 9222 records the path as it is given
    imatrix = ggsmith.imatrix(tiny_as("f16"), texts[0], "mine.gguf", chunks=3)
    output_of(stock_tool("llama-quantize"), "--imatrix", imatrix, tiny_as("f16"), "stock.gguf", "q4_0")
    own = ggsmith.quantize(tiny_as("f16"), "own.gguf", "q4_0", imatrix=imatrix.absolute())
    assert len(recorded(own)) == 4 and recorded(own) == recorded("stock.gguf")
    found = metadata_of(ggsmith.quantize(tiny_as("f16"), "calibrated.gguf", "q4_0", calibrate=texts[0], chunks=3))
    assert (found["quantize.imatrix.dataset"], found["quantize.imatrix.chunks_count"]) == (texts[0].name, 3)
    assert not recorded(ggsmith.quantize(own, "again.gguf", "q8_0", allow_requantize=True))
