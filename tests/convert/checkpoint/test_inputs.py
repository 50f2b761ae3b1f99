"""Files of torch.save, and which files a folder's weights come from."""

import os
import random
import zipfile

import pytest
import safetensors.torch
import torch
import torch.utils.serialization

import ggsmith
from tests.support.checkpoints import edit_json

UP = "model.layers.1.mlp.up_proj.weight"


def take_weights(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    return weights


def converted(folder):
    return ggsmith.convert(folder, folder.parent, type="f16", force=True).read_bytes()


def as_views(weights):
    """A transposed matrix, a slice of a larger storage, and a Parameter."""
    weights[UP] = weights[UP].T.contiguous().T
    weights["lm_head.weight"] = torch.cat([weights["lm_head.weight"].flip(0), weights["lm_head.weight"]]).chunk(2)[1]
    weights["model.norm.weight"] = torch.nn.Parameter(weights["model.norm.weight"])
    return weights


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("change", [dict, as_views])
def test_a_bin_file_gives_the_same_bytes(checkpoint, tiny_as, is_zip, change):
    torch.save(
        change(take_weights(checkpoint)), checkpoint / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip
    )
    assert converted(checkpoint) == tiny_as("f16").read_bytes()


def test_a_bin_file_without_checksums_gives_the_same_bytes(checkpoint, tiny_as):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(take_weights(checkpoint), checkpoint / "pytorch_model.bin")
    assert zipfile.ZipFile(checkpoint / "pytorch_model.bin").testzip()
    assert converted(checkpoint) == tiny_as("f16").read_bytes()


def test_a_checksum_that_was_saved_is_checked(checkpoint):
    torch.save(take_weights(checkpoint), path := checkpoint / "pytorch_model.bin")
    path.write_bytes(path.read_bytes().replace(b"up_proj", b"up_prok", 1))
    with pytest.raises(ggsmith.Error, match=r"data\.pkl does not match its checksum"):
        converted(checkpoint)


def test_a_trainers_file_is_not_called_damaged(checkpoint):
    torch.save({"model": take_weights(checkpoint), "step": 9}, checkpoint / "pytorch_model.bin")
    with pytest.raises(ggsmith.Error, match=r"'model' is not a tensor\. Save model\.state_dict\(\) alone\.$"):
        converted(checkpoint)


def test_bin_shards_are_taken_by_their_index_alone(checkpoint, tiny_as):
    weights = take_weights(checkpoint)
    homes = {name: f"part-{len(name) % 2}.bin" for name in weights}
    for home in set(homes.values()):
        torch.save({name: weights[name] for name in weights if homes[name] == home}, checkpoint / home)
    (checkpoint / "pytorch_model.bin.index.json").write_text("{}")
    edit_json(checkpoint / "pytorch_model.bin.index.json", weight_map=homes)
    for stray in ("training_args.bin", "part-2.bin", "model-old.safetensors"):
        (checkpoint / stray).write_bytes(b"left over")
    assert converted(checkpoint) == tiny_as("f16").read_bytes()


def test_safetensors_win_over_a_bin_file(checkpoint, tiny_as):
    (checkpoint / "pytorch_model.bin").write_bytes(b"an older copy")
    assert converted(checkpoint) == tiny_as("f16").read_bytes()


@pytest.mark.parametrize("is_zip", [True, False])
def test_code_in_a_bin_file_is_refused_and_not_run(checkpoint, tmp_path, is_zip):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        take_weights(checkpoint) | {"extra": MakesFolder()},
        checkpoint / "pytorch_model.bin",
        _use_new_zipfile_serialization=is_zip,
    )
    with pytest.raises(ggsmith.Error, match=r"pytorch_model\.bin holds more than weights.*mkdir"):
        converted(checkpoint)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_cut_bin_file_is_refused(checkpoint, is_zip):
    torch.save(
        take_weights(checkpoint), path := checkpoint / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip
    )
    whole, generator = path.read_bytes(), random.Random(0)
    for length in [0, len(whole) - 1, *generator.sample(range(4000), 10), *generator.sample(range(len(whole)), 10)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ggsmith.Error, match=r"pytorch_model\.bin is truncated"):
            converted(checkpoint)
