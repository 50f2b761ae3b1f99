import json
import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ggsmith
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import metadata_of, rewrite
from tests.support.vocabularies import unigram_tokenizer, wordpiece_tokenizer


def assert_mutants_are_survived(build, file, seed, count, *model):
    limits = {"ASAN_OPTIONS": "max_allocation_size_mb=128:allocator_may_return_null=0"}
    outcome = json.loads(output_of(build / "lib/load-mutants", file, seed, count, *model, env=limits))
    assert outcome["loaded"] > count / 20 and outcome["refused"] > count / 2


@pytest.mark.parametrize(
    ("model", "type_name"),
    [
        ("llama", "f16"),
        ("gemma3_text", "q4_k_m"),
        ("phi3", "f16"),
        ("gpt2", "q8_0"),
        ("qwen3_moe", "q4_0"),
        ("deepseek_v3", "q8_0"),
        ("nemotron_h", "f16"),
        ("lfm2_moe", "f16"),
        ("wide", "q4_k_m"),
    ],
)
def test_mutated_files_are_refused_or_run_under_the_sanitizers(
    sanitized_build, family, wide, tmp_path, model, type_name
):
    file = ggsmith.convert(wide if model == "wide" else family(model), tmp_path, type=type_name)
    assert_mutants_are_survived(sanitized_build, file, len(type_name), 1000)


@pytest.mark.slow
@pytest.mark.parametrize("make", [wordpiece_tokenizer, unigram_tokenizer])
def test_mutated_wordpiece_and_unigram_are_refused_or_run_under_the_sanitizers(sanitized_build, tmp_path, make):
    tokenizer = make()
    tokenizer.add_tokens(["Naïve"])
    file = ggsmith.convert(save_checkpoint(tmp_path / "model", tokenizer, vocab_size=2560), tmp_path, type="q8_0")
    assert_mutants_are_survived(sanitized_build, file, 1, 200)


@pytest.mark.parametrize(
    "kind",
    ["llava-1.6-clip", "qwen2.5-vl", "qwen3-vl", "smolvlm", "minicpm", "gemma3-crops", "gemma4-small", "mistral3"],
)
def test_mutated_projectors_are_refused_or_run_under_the_sanitizers(sanitized_build, vision_model, kind, tmp_path):
    small = rewrite(vision_model(kind).mmproj, tmp_path / "p.gguf", {"clip.vision.image_size": 56})
    assert_mutants_are_survived(sanitized_build, small, 1, 250, vision_model(kind).text)


def test_inspect_agrees_with_the_gguf_library(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "all.gguf", "unknown")
    values = {"UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -5, "UINT32": 2**32 - 1, "INT32": -7, "BOOL": True}
    values |= {"UINT64": 2**64 - 1, "INT64": 1 - 2**63, "FLOAT32": 0.1, "FLOAT64": 1e-300, "STRING": 'é "\\\n\0,['}
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 2, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name])
    writer.add_custom_alignment(64)
    for type_ in set(Type) - {Type.Q8_1}:  # which no file holds
        writer.add_tensor(type_.name, np.zeros((2, 3, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    described = json.loads(output_of(*GGSMITH, "inspect", path, "--json"))
    assert described["metadata"] == {key: value for key, value in metadata_of(path).items() if key[:5] != "GGUF."}
    assert described["tensors"] == [
        {
            "name": t.name,
            "type": t.tensor_type.name,
            "shape": list(t.shape),
            "offset": t.data_offset,
            "bytes": t.n_bytes,
        }
        for t in gguf.GGUFReader(path).tensors
    ]


def after_name(data, name, skip, value):
    at = data.index(name) + len(name) + skip
    return data[:at] + struct.pack("<Q", value) + data[at + 8 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:2000], "truncated"),
        (lambda data: data[:-1], "truncated: tensor output.weight"),
        (lambda data: after_name(data, b"GGUF", 4, 2**40), "the limits are 65536"),
        (lambda data: after_name(data, b"tokenizer.ggml.tokens", 8, 2**62), "runs past the file"),
        (lambda data: after_name(data, b"token_embd.weight", 4, 2**60), "past the limit"),
        (lambda data: after_name(data, b"blk.1.attn_q.weight", 24, 0), "overlaps"),
        (lambda data: after_name(data, b"blk.1.attn_q.weight", 24, 2**64 - 32), "truncated"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "appears twice"),
    ],
)
def test_damaged_file_gets_one_message(build, tiny_as, tmp_path, change, cause):
    (path := tmp_path / "bad.gguf").write_bytes(change(tiny_as("f16").read_bytes()))
    assert_refused(run(build / "bin/ggsmith-run", "-m", path, "-p", "a"), path, cause)
    assert_refused(run(*GGSMITH, "inspect", path), path, cause)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: None], ids=["folder", "pipe", "nothing"])
def test_what_is_not_a_file_is_refused(tmp_path, make):
    make(tmp_path / "model")
    assert_refused(run(*GGSMITH, "run", "-m", tmp_path / "model", "-p", "a", timeout=60), tmp_path / "model")


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, 'architecture "mamba"'),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count is missing"),
        ({"split.count": 2}, {}, "split"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "dynamic RoPE"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": "2"}, {}, "llama.block_count should be a single number"),
        ({"llama.block_count": 1}, {}, "blk.1.attn_norm.weight is not part"),
        ({"llama.feed_forward_length": 128}, {}, "is 64 x 96, but the metadata implies 64 x 128"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, 'tokenizer "rwkv"'),
        ({"tokenizer.ggml.pre": "heron"}, {}, 'pre-tokenizer "heron"'),
        ({"tokenizer.ggml.eos_token_id": 448}, {}, "is 448; it must be a whole number from 0 to 447"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.1.ffn_up.weight": (np.zeros((96, 64), np.int8), Type.I8)}, "type I8"),
    ],
)
def test_a_model_that_we_cannot_run_right_is_refused_by_name(tiny_as, tmp_path, metadata, tensors, cause):
    with pytest.raises(ggsmith.Error, match=rf"changed\.gguf: .*{cause}"):
        ggsmith.Model(rewrite(tiny_as("f16"), tmp_path / "changed.gguf", metadata, tensors))


@pytest.mark.parametrize("type_name", ["f16", "q8_0"])
def test_nan_weights_give_an_error_not_text(tiny_as, tmp_path, type_name):
    gain = np.ones(64, np.float32)
    gain[3] = np.nan
    file = rewrite(tiny_as(type_name), tmp_path / "nan.gguf", tensors={"blk.0.ffn_norm.weight": (gain, Type.F32)})
    with pytest.raises(ggsmith.Error, match=r"nan\.gguf.*not finite"):
        ggsmith.Model(file).generate("storms")
