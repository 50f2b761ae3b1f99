"""`scons gguf`."""

import shutil

import pytest

from tests.support.checkpoints import edit_weights
from tests.support.commands import SHARED_OPTIONS, assert_refused, built, scons
from tests.support.files import metadata_of


@pytest.mark.slow
def test_files_are_made_verified_and_again_only_when_an_input_changes(tiny, tiny_as, tmp_path):
    model, out = shutil.copytree(tiny, tmp_path / "my $model"), tmp_path / "out"

    def verified(types):
        return built("gguf", f"model={model}", f"types={types}", f"build_dir={out}").count(" matches ")

    assert verified("q4_k_m,q8_0") == 2
    assert (out / "gguf/my $model-q8_0.gguf").read_bytes() == tiny_as("q8_0").read_bytes()
    (model / "notes.md").write_text("no input")
    (model / "config.json").touch()
    assert verified("q8_0,q4_k_m") == 0
    (model / "chat_template.jinja").write_text("new")
    assert verified("q8_0") == 1
    assert metadata_of(out / "gguf/my $model-q8_0.gguf")["tokenizer.chat_template"] == "new"
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    assert verified("q8_0") == 1
    assert metadata_of(out / "gguf/my $model-q8_0.gguf")["general.license"] == "mit"
    edit_weights(model, lambda weights: weights["lm_head.weight"].fill_(float("nan")))
    failed = scons(*SHARED_OPTIONS, "gguf", f"model={model}", "types=q8_0", f"build_dir={out}")
    assert failed.returncode and "lm_head.weight" in failed.stderr
    assert not (out / "gguf/my $model-q8_0.gguf").exists()


@pytest.mark.parametrize(
    ("options", "cause"), [([], "model="), (["model=./absent"], "not a folder"), (["model=.", "types=q9"], "'q9'")]
)
def test_a_bad_option_gets_one_message(options, cause):
    assert_refused(scons("gguf", *options), cause)
