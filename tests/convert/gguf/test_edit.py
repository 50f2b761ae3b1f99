"""`ggsmith edit`, judged by the gguf library."""

import inspect
import json
import shutil

import gguf
import numpy as np
import pytest

import ggsmith
from ggsmith._convert.gguf.edit import edit
from tests.support.checkpoints import PROSE
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import metadata_of
from tests.support.in_process import in_process
from tests.support.judges import stock_last_logits


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {
        name: (field.types, b"".join(part.tobytes() for part in field.parts)) for name, field in reader.fields.items()
    }
    return fields, [(t.name, t.tensor_type, list(t.shape), t.data.tobytes()) for t in reader.tensors]


def test_only_what_is_named_changes(tiny_as, tmp_path):
    (template := tmp_path / "chat.jinja").write_bytes("\ufeff«{{ messages[0].content }}»\r\nstr:".encode())
    old, new, before = tiny_as("q8_0"), tmp_path / "new.gguf", tiny_as("q8_0").read_bytes()
    output_of(*GGSMITH, "edit", old, "-o", new, "--set", "llama.context_length=2048", "--chat-template", template)
    (old_fields, old_tensors), (new_fields, new_tensors) = contents(old), contents(new)
    assert {key for key in new_fields if old_fields[key] != new_fields[key]} == {
        "llama.context_length",
        "tokenizer.chat_template",
    }
    assert metadata_of(new)["tokenizer.chat_template"] == "«{{ messages[0].content }}»\nstr:"
    assert (new_tensors, old.read_bytes()) == (old_tensors, before)
    assert np.array_equal(stock_last_logits(new, PROSE)[1], stock_last_logits(old, PROSE)[1])


def test_values_get_the_types_that_llama_cpp_expects(tiny_as, tmp_path):
    wanted = {
        "llama.rope.freq_base=500000": ("FLOAT32", 5e5),
        "llama.rope.scaling.factor=4": ("FLOAT32", 4),
        "llama.attention.sliding_window=4096": ("UINT32", 4096),
        "tokenizer.ggml.add_bos_token=True": ("BOOL", True),
        "tokenizer.ggml.eos_token_ids=[2, 3]": ("INT32", [2, 3]),
        "general.version=1.10": ("STRING", "1.10"),
        "general.name=a=b: «c»": ("STRING", "a=b: «c»"),
        'general.tags=["x", "y"]': ("STRING", ["x", "y"]),
        "general.license=": ("STRING", ""),
        "own.a=str:7": ("STRING", "7"),
        "own.b=int:-7": ("INT32", -7),
        "own.c=float:7": ("FLOAT32", 7),
    }
    flags = [word for setting in wanted for word in ("--set", setting)]
    result = run(*GGSMITH, "edit", tiny_as("f16"), "-o", tmp_path / "new.gguf", *flags, "--remove", "general.type")
    fields = gguf.GGUFReader(tmp_path / "new.gguf").fields
    found = {setting: fields[setting.partition("=")[0]] for setting in wanted}
    assert {setting: (field.types[-1].name, field.contents()) for setting, field in found.items()} == wanted
    assert "general.type" not in fields
    assert "has no key own.a, so it is added" in result.stderr


def test_another_writers_types_and_alignment_are_kept(tmp_path):
    writer = gguf.GGUFWriter(old := tmp_path / "old.gguf", "unknown")
    writer.add_custom_alignment(256)
    writer.add_uint8("small", 1)
    writer.add_float64("odd", float("nan"))
    writer.add_array("bytes", b"\xff\0")
    for name in "ab":
        writer.add_tensor(name, np.arange(6, dtype=np.int16).reshape(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    output_of(*GGSMITH, "edit", old, "-o", tmp_path / "new.gguf", "--set", "small=1")
    assert (tmp_path / "new.gguf").read_bytes() == old.read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "nothing to change"),
        (["--set", "llama.block_count"], "KEY=VALUE"),
        *(
            (["--set", f"llama.block_count={text}"], "takes UINT32")
            for text in ("-1", "2.5", "many", "true", "[1]", 2**32)
        ),
        *((["--set", f"llama.rope.freq_base={text}"], "takes FLOAT32") for text in ("NaN", "1e39")),
        (["--set", "tokenizer.ggml.tokens=a"], "a JSON list of STRING"),
        (["--set", "general.alignment=64"], "cannot be changed"),
        (["--set", "a=1", "--set", "a=2"], "changed twice"),
        (["--remove", "general.nmae"], "has no key general.nmae"),
        (["--chat-template", "broken.jinja"], "broken.jinja: the chat template is broken at line 2"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
    ],
    ids=str,
)
def test_a_bad_change_is_refused_and_writes_nothing(tiny_as, tmp_path, flags, cause):
    (tmp_path / "broken.jinja").write_text("a\n{% if %}")
    assert_refused(run(*GGSMITH, "edit", tiny_as("f16"), "-o", "new.gguf", *flags, cwd=tmp_path), cause)
    assert [path.name for path in tmp_path.iterdir()] == ["broken.jinja"]


def test_a_template_with_an_unknown_filter_is_refused(tiny_as, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages | shout }}")
    result = run(*GGSMITH, "edit", tiny_as("f16"), "-o", tmp_path / "new.gguf", "--chat-template", template)
    assert_refused(result, template, "line 1", "shout")


def test_the_input_is_never_the_output(tiny, tmp_path):
    file = ggsmith.convert(tiny, tmp_path)
    (link := tmp_path / "link.gguf").symlink_to(file)
    assert_refused(run(*GGSMITH, "edit", file, "-o", link, "--force", "--set", "a=1"), "one of the inputs")


def test_a_new_key_has_the_type_that_the_gguf_library_gives_it(tiny_as, tmp_path):
    """The library has a method for each key. Each one that takes a number is tried with 1."""
    writer = gguf.GGUFWriter(None, "other")
    for name, method in inspect.getmembers(writer, inspect.ismethod):
        takes = [str(parameter.annotation) for parameter in inspect.signature(method).parameters.values()]
        if name.startswith("add_") and takes in (["int"], ["float"], ["Sequence[float]"]) and "alignment" not in name:
            method([1.0] if "Sequence" in takes[0] else 1)
    known = metadata_of(tiny_as("f16"))
    wanted = {key: each for key, each in writer.kv_data[0].items() if key not in known}
    assert len(wanted) > 100
    edit(
        tiny_as("f16"),
        new := tmp_path / "new.gguf",
        [f"{key}={'[1]' if isinstance(each.value, list) else 1}" for key, each in wanted.items()],
        (),
        None,
        False,
    )
    fields = gguf.GGUFReader(new).fields
    assert {key: fields[key].types[-1].name for key in wanted} == {
        key: "FLOAT32" if each.type.name == "ARRAY" else each.type.name for key, each in wanted.items()
    }


def test_a_file_of_keys_edits_in_place_whole_or_not_at_all(tiny_as, tmp_path):
    (file := shutil.copy(tiny_as("q8_0"), tmp_path / "m.gguf")).chmod(0o640)
    keys = {"general.name": "str:1", "general.type": None, "llama.rope.freq_base": 5, "general.tags": ["a"]}
    (path := tmp_path / "keys.json").write_text(json.dumps(keys | {"llama.block_count": "two"}))
    with pytest.raises(ggsmith.Error, match=r"keys\.json: llama\.block_count takes UINT32"):
        in_process("edit", file, "--in-place", "--metadata", path)
    assert file.read_bytes() == tiny_as("q8_0").read_bytes()
    path.write_text("\ufeff" + json.dumps(keys))
    in_process("edit", file, "--in-place", "--metadata", path)
    assert {key: metadata_of(file).get(key) for key in keys} == keys and contents(file)[1] == contents(tiny_as("q8_0"))[
        1
    ]
    assert contents(file)[0]["llama.rope.freq_base"][0] == [gguf.GGUFValueType.FLOAT32]
    assert file.stat().st_mode & 0o777 == 0o640 and sorted(tmp_path.iterdir()) == [path, file]


def test_a_script_edits_as_the_command_does(tiny_as, tmp_path):
    old, keys = tiny_as("f16"), {"general.license": "mit"}
    in_process("edit", old, "-o", tmp_path / "a.gguf", "--set", "general.license=mit", "--remove", "general.type")
    new = ggsmith.edit(old, tmp_path / "b.gguf", metadata=keys, remove="general.type")
    assert new.read_bytes() == (tmp_path / "a.gguf").read_bytes()
    with pytest.raises(ggsmith.Error, match="either an output, or in_place"):
        ggsmith.edit(old, metadata=keys)
