"""GGUF files from other tools: keys that we do not read, files without weights, and types that are too new."""

import struct

import gguf
import numpy as np
import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.families import EVERY_FEATURE
from tests.support.files import rewrite, types_of, weights_of
from tests.support.judges import source_ids, with_f32_cache

IDS = [5, 6, 7]


@pytest.mark.parametrize(
    ("key", "changing", "usual"),
    [
        ("llama.attention.causal", False, True),
        ("llama.attention.max_alibi_bias", 8.0, 0.0),
        ("llama.attention.clamp_kqv", 8.0, 0.0),
        ("llama.attn_logit_softcapping", 50.0, 0.0),
        ("llama.logit_scale", 0.5, 1.0),
        ("llama.expert_gating_func", 2, 1),
        ("llama.expert_weights_norm", False, True),
        ("llama.rope.scaling.yarn_beta_fast", 16.0, 32.0),
        ("llama.swiglu_clamp_exp", [0.0, 7.0], [0.0, 0.0]),
        ("llama.hidden_activation", "relu", "silu"),
        ("prism.hadamard.block_size", 1024, None),
    ],
)
def test_a_key_that_changes_the_answer_is_refused_by_name(tiny_as, tmp_path, caplog, key, changing, usual):
    source = tiny_as("f32")
    with pytest.raises(ggsmith.Error, match=f"its key {key} "):
        ggsmith.Model(rewrite(source, tmp_path / "changing.gguf", {key: changing}))
    logits = ggsmith.Model(rewrite(source, tmp_path / "usual.gguf", {key: usual})).eval(IDS)
    assert np.array_equal(logits, ggsmith.Model(source).eval(IDS)) and not caplog.messages


def test_unknown_keys_of_the_architecture_get_one_warning(build, tiny_as, tmp_path):
    keys = {f"llama.new_{i}\x1b": i for i in range(8)} | {
        "llama4.other": 1,
        "own.note": "x",
        "general.note": "hadamard",
    }
    file = rewrite(tiny_as("f32"), tmp_path / "m.gguf", keys)
    for program in ([*GGSMITH, "run"], [build / "bin/ggsmith-run"]):
        result = run(*program, "-m", file, "-p", "a", "-n", 1)
        (warning,) = (line for line in result.stderr.splitlines() if line.startswith("warning: "))
        assert result.returncode == 0 and "llama.new_0?, llama.new_1?" in warning and "and 2 more" in warning


def test_a_projectors_keys(vision_model, tmp_path, caplog):
    model = vision_model("qwen2.5-vl")
    with pytest.raises(ggsmith.Error, match=r"its key clip\.vision\.window_size"):
        ggsmith.Model(model.text, mmproj=rewrite(model.mmproj, tmp_path / "a.gguf", {"clip.vision.window_size": 56}))
    caplog.clear()
    ggsmith.Model(model.text, mmproj=rewrite(model.mmproj, tmp_path / "b.gguf", {"clip.vision.new": 1}))
    assert len(caplog.messages) == 1 and "clip.vision.new." in caplog.messages[0]


@pytest.mark.parametrize("model_type", EVERY_FEATURE)
def test_our_own_files_have_no_unknown_key(family, tmp_path, caplog, model_type):
    file = ggsmith.convert(family(model_type), tmp_path, type="f16")
    caplog.clear()
    ggsmith.Model(file)
    assert not caplog.messages


def without_weights(source, target, keys):
    return rewrite(source, target, keys, dict.fromkeys(types_of(source)))


@pytest.mark.parametrize("architecture", ["llama", "falcon"])
def test_a_vocabulary_alone_tokenizes_and_does_not_run(build, tiny, tiny_as, tmp_path, architecture):
    file = without_weights(tiny_as("f32"), tmp_path / "vocabulary.gguf", {"general.architecture": architecture})
    assert ggsmith.Model(file).tokenize(PROSE) == source_ids(tiny, PROSE)
    with pytest.raises(ggsmith.Error, match="no weights"):
        ggsmith.Model(file).generate("a")
    for program, flags in (("ggsmith-run", ["-p", "a"]), ("ggsmith-bench", [])):
        assert_refused(run(build / "bin" / program, "-m", file, *flags), file, "no weights")


def write(path, architecture, kind, tensor):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_tensor(tensor, np.zeros((2, 64), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("llama", "adapter", "an adapter"), ("none", "imatrix", "importance"), ("controlvector", "model", "control")],
)
def test_what_is_not_a_model_is_named(tmp_path, architecture, kind, cause):
    with pytest.raises(ggsmith.Error, match=cause) as raised:
        ggsmith.Model(write(tmp_path / "m.gguf", architecture, kind, "blk.0.attn_q.weight.lora_a"))
    assert "again" not in str(raised.value)


def with_type(path, number):
    content, described = path.read_bytes(), struct.pack("<I2Q", 2, 64, 2)
    path.write_bytes(content.replace(described + struct.pack("<I", 0), described + struct.pack("<I", number)))
    return path


@pytest.mark.parametrize(("number", "name", "size"), [(42, "Q2_0", 36), (43, "F8_E4M3", 128)])
def test_new_tensor_types_are_inspected(tmp_path, number, name, size):
    file = with_type(write(tmp_path / "m.gguf", "llama", "model", "token_embd.weight"), number)
    assert [(tensor["type"], tensor["bytes"]) for tensor in ggsmith.inspect(file)["tensors"]] == [(name, size)]
    assert name in output_of(*GGSMITH, "inspect", file)
    with pytest.raises(ggsmith.Error, match=name):
        ggsmith.quantize(file, tmp_path / "out.gguf", "q8_0")


@pytest.mark.parametrize(
    ("version", "type_", "cause"),
    [(3, 200, "type 200, which is newer"), (4, 0, "newer ggsmith"), (3 << 24, 0, "big-endian")],
)
def test_what_is_too_new_is_not_called_damaged(tmp_path, version, type_, cause):
    file = with_type(write(tmp_path / "m.gguf", "llama", "model", "token_embd.weight"), type_)
    file.write_bytes(b"GGUF" + struct.pack("<I", version) + file.read_bytes()[8:])
    with pytest.raises(ggsmith.Error, match=cause) as raised:
        ggsmith.Model(file)
    assert "again" not in str(raised.value)


def test_values_that_overflow_the_cache_are_told_from_damaged_weights(tiny_as, tmp_path):
    weights, values, output = weights_of(tiny_as("f32")), "blk.0.attn_v.weight", "blk.0.attn_output.weight"
    scaled = {values: (weights[values] * 2**22, None), output: (weights[output] / 2**22, None)}
    large = rewrite(tiny_as("f32"), tmp_path / "large.gguf", tensors=scaled)
    with pytest.raises(ggsmith.Error, match="-ctv f32") as raised:
        ggsmith.Model(large).eval(IDS)
    assert "damaged" not in str(raised.value)
    assert np.array_equal(with_f32_cache(large).eval(IDS), with_f32_cache(tiny_as("f32")).eval(IDS))
    damaged = rewrite(tiny_as("f32"), tmp_path / "damaged.gguf", tensors={values: (weights[values] * np.nan, None)})
    with pytest.raises(ggsmith.Error, match=f"{values} is damaged"):
        ggsmith.Model(damaged).eval(IDS)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["blk.0.ffn_down.weight", "output_norm.weight"])
def test_a_prompt_does_not_round_one_damaged_value_away(tiny_as, tmp_path, name, value):
    weights = weights_of(tiny_as("bf16"))[name].copy()
    weights.flat[3] = value
    stored = (weights, gguf.GGMLQuantizationType.BF16 if weights.ndim > 1 else None)
    damaged = rewrite(tiny_as("bf16"), tmp_path / "damaged.gguf", tensors={name: stored})
    with pytest.raises(ggsmith.Error, match=f"{name} is damaged"):
        ggsmith.Model(damaged).eval(IDS * 3)


def test_a_bf16_prompt_is_exact_with_an_f32_cache(tiny_as, tmp_path):
    file = tiny_as("bf16")
    widened = rewrite(file, tmp_path / "f32.gguf", tensors={name: (w, None) for name, w in weights_of(file).items()})
    assert np.array_equal(with_f32_cache(file).eval(IDS * 9), with_f32_cache(widened).eval(IDS * 9))
