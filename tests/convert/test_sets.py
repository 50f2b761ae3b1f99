"""Several types in one run."""

import os

import pytest

import ggsmith
from ggsmith._convert.calibration import stages
from tests.support.checkpoints import edit_weights
from tests.support.in_process import in_process
from tests.support.repositories import snapshot


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def inodes_of(paths):
    return [path.stat().st_ino for path in paths]


def test_each_file_is_the_one_that_its_type_alone_gives(checkpoint, tiny_as, tmp_path):
    in_process("convert", checkpoint, "-o", out := tmp_path / "out", "--type", "q8_0, Q4_K,auto,bf16,q4_k_m")
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        f"model-{name.upper()}.gguf": tiny_as(name).read_bytes() for name in ("q8_0", "q4_k_m", "bf16")
    }


def test_the_names_follow_the_models_name_or_a_pattern_and_one_type_keeps_its_own(checkpoint, tmp_path):
    def names(output, **options):
        return [str(path.relative_to(tmp_path)) for path in ggsmith.convert(checkpoint, tmp_path / output, **options)]

    assert names("a", type="f16,q8_0", model_name="../My Model") == ["a/My-Model-F16.gguf", "a/My-Model-Q8_0.gguf"]
    assert names("b/x.{ftype}.gguf", type=["f16", "q8_0"]) == ["b/x.f16.gguf", "b/x.q8_0.gguf"]
    assert names("c", type=["q8_0"]) == ["c/model-q8_0.gguf"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"type": "q8_0,q9"}, "'q9' is not a file type"),
        ({"type": []}, "is empty"),
        ({"output": "m.gguf"}, "only one file"),
        ({"size": "1MB"}, "--size"),
        ({"mmproj": True}, "--mmproj"),
        ({"adapter": True}, "--adapter"),
        ({"tensor_types": "nothing=q8_0"}, "matches no matrix"),
        ({"extras": "cards"}, "'cards' is not one of"),
        ({"test_text": "a.txt"}, "Add card"),
        ({"extras": "card", "test_text": "a.txt"}, "a.txt is not a file"),
        ({"extras": "checksums", "output": 'a"{ftype}.gguf'}, "quote"),
    ],
    ids=str,
)
def test_a_fault_is_found_before_the_first_file(tiny, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ggsmith.Error, match=cause):
        ggsmith.convert(tiny, **{"type": "f16,q8_0"} | options)
    assert not names_in(tmp_path)


def test_an_interrupted_run_goes_on_and_calibrates_from_one_copy(checkpoint, texts, tmp_path, monkeypatch):
    def convert(output, type_="f16,q8_0,q4_0", **options):
        return ggsmith.convert(checkpoint, output, type=type_, calibrate=texts[0], chunks=2, **options)

    def interrupt(done, total):
        if len(list(out.glob("*.gguf"))) == 2:
            raise KeyboardInterrupt

    out, copies, write_file = tmp_path / "out", [], stages.write_file
    monkeypatch.setattr(stages, "write_file", lambda *given, **named: copies.append(write_file(*given, **named)))
    with pytest.raises(KeyboardInterrupt):
        convert(out, progress=interrupt)
    assert len(copies) == 1
    before, files = inodes_of(sorted(out.glob("*.gguf"))), convert(out)
    assert inodes_of(files[:2]) == before and names_in(out) == sorted(path.name for path in files)
    assert files[2].read_bytes() == convert(tmp_path / "alone.gguf", "q4_0").read_bytes()
    os.utime(checkpoint / "model.safetensors", (0, files[2].stat().st_mtime + 1))
    with pytest.raises(ggsmith.Error, match=r"Q8_0\.gguf exists, and is not what this command would write"):
        convert(out)


def test_a_file_of_other_weights_or_keys_is_not_taken_for_done(checkpoint, tmp_path):
    def convert(**options):
        return ggsmith.convert(checkpoint, tmp_path / "out", type="q8_0,q4_0", split_max_tensors=15, **options)

    files = convert()
    before = inodes_of(files)
    assert inodes_of(convert()) == before and convert(dry_run=True) == []
    with pytest.raises(ggsmith.Error, match="is not what this command would write"):
        convert(metadata={"general.license": "mit"})
    edit_weights(checkpoint, lambda weights: weights["model.layers.1.self_attn.v_proj.weight"].mul_(1.02))
    with pytest.raises(ggsmith.Error, match="is not what this command would write"):
        convert()
    assert inodes_of(files) == before and not set(inodes_of(convert(force=True)[:1])) & set(before)


def test_a_file_of_a_chosen_size_is_kept_when_extras_are_added(tiny, tiny_as, texts, tmp_path):
    options = {"size": tiny_as("q5_0").stat().st_size, "calibrate": texts[0], "chunks": 1}
    before = inodes_of([ggsmith.convert(tiny, tmp_path, **options)])
    assert inodes_of([ggsmith.convert(tiny, tmp_path, extras="checksums", **options)]) == before
    assert len(names_in(tmp_path)) == 2


def test_the_types_share_a_projector_that_run_and_verify_find(vision_model, tmp_path):
    made = vision_model("smolvlm")
    files = ggsmith.convert(made.folder, tmp_path / "m-{FTYPE}.gguf", type="q8_0,q4_0")
    assert names_in(tmp_path) == ["m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-m-F16.gguf"]
    (tmp_path / "mmproj-m-F16.gguf").unlink()
    assert ggsmith.convert(made.folder, tmp_path / "m-{FTYPE}.gguf", type="q8_0,q4_0") == files
    assert (tmp_path / "mmproj-m-F16.gguf").read_bytes() == made.mmproj.read_bytes()
    assert ggsmith.verify(made.folder, files[1], logits=False)["projector_tensors"]


def test_a_dry_run_tells_what_inspect_later_finds(tiny, tiny_as, tmp_path):
    planned = ggsmith.convert(tiny, tmp_path, type="q8_0,q4_0", dry_run=True)
    planned += ggsmith.quantize(tiny_as("bf16"), tmp_path, "q4_0", dry_run=True)
    assert not names_in(tmp_path) and planned[0]["file"] == tmp_path / f"{tiny.name}-Q8_0.gguf"
    for file, found in zip(planned, map(ggsmith.inspect, map(tiny_as, ("q8_0", "q4_0", "q4_0"))), strict=True):
        assert file["bytes"] == found["bytes"]
        assert [t | {"offset": 0} for t in file["tensors"]] == [t | {"offset": 0} for t in found["tensors"]]
    assert in_process("convert", tiny, "-o", tmp_path, "--type", "q8_0,q4_0", "--dry-run").count("would write") == 2


def test_a_script_quantizes_as_the_command_does(tiny_as, tmp_path):
    flags = ["--pure", "--leave-output-tensor", "--split-max-tensors", 15, "--no-tensor-first-split"]
    in_process("quantize", *flags, tiny_as("f16"), f"{tmp_path}/a/", "q4_0")
    options = {"pure": True, "leave_output_tensor": True, "split_max_tensors": 15, "no_tensor_first_split": True}
    ggsmith.quantize(tiny_as("f16"), f"{tmp_path}/b/", "q4_0", **options)
    assert len(snapshot(tmp_path / "a")) == 3 and snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
