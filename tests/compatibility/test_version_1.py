"""What users wrote and stored with version 1 of the API and the formats keeps working.

v1/ has that release's header, a program for it, and what the release wrote and answered. None of it may change.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import ggsmith
from tests.support.commands import CHECKOUT, output_of
from tests.support.consumer import STRICT
from tests.support.files import weights_of
from tests.support.judges import logit_error, with_f32_cache
from tests.support.repositories import Repository
from tests.support.vision import picture

V1 = Path(__file__).with_name("v1")
IDS = list(range(5, 395, 5))
RECORDED = np.load(V1 / "logits.npz")  # the last two rows, with an F32 cache


def test_a_program_for_its_header_runs_with_this_library(build, tmp_path):
    flags = [f"-L{build}/lib", f"-Wl,-rpath,{build}/lib", "-lggsmith", "-lm"]
    output_of("cc", V1 / "program.c", *STRICT, *flags, "-o", tmp_path / "program")
    printed = output_of(tmp_path / "program", V1 / "qwen2.5-vl.gguf", V1 / "mmproj-qwen2.5-vl.gguf")
    assert printed == (V1 / "program.txt").read_text()


@pytest.mark.parametrize("name", RECORDED.files)
def test_its_models_give_the_recorded_logits(name):
    """Variants differ in the order of their sums, and in no more."""
    mmproj = V1 / f"mmproj-{name}.gguf"
    model = with_f32_cache(V1 / f"{name}.gguf", mmproj=mmproj if mmproj.exists() else None)
    if mmproj.exists():
        model.eval(model.prompt("a <__media__>", [picture(130, 75)]))
    assert logit_error(model.eval(IDS)[-2:], RECORDED[name]) < 1e-5


def test_its_calibrated_and_split_file_answers_as_its_source():
    logits = ggsmith.Model(V1 / "calibrated-00001-of-00003.gguf").eval(IDS)
    assert logit_error(logits[-2:], RECORDED["llama"]) < 0.03


def test_its_imatrix_guides_every_matrix_that_it_measured(tmp_path, caplog):
    measured = {name.removesuffix(".in_sum2") for name in weights_of(V1 / "imatrix.gguf") if name.endswith("in_sum2")}
    plain = weights_of(ggsmith.quantize(V1 / "llama.gguf", tmp_path / "plain.gguf", "q4_0"))
    guided = weights_of(
        ggsmith.quantize(V1 / "llama.gguf", tmp_path / "guided.gguf", "q4_0", imatrix=V1 / "imatrix.gguf")
    )
    assert len(measured) == 7 and "has nothing for" not in caplog.text
    assert all(not np.array_equal(plain[name], guided[name]) for name in measured)


def test_its_manifest_stages(tmp_path, monkeypatch):
    sources = shutil.copytree(V1 / "sources", tmp_path / "sources")
    for role in ("AUTHOR", "COMMITTER"):  # with these, the commit is the one that the manifest pins
        monkeypatch.setenv(f"GIT_{role}_DATE", "2026-01-01T00:00:00Z")
    Repository(shutil.copytree(sources / "notes", sources / "upstream")).commit({})
    output_of(
        sys.executable, CHECKOUT / "prepare.py", "--manifest", sources / "manifest.toml", "--output", tmp_path / "out"
    )
    for name in ("by_path", "by_commit"):
        assert (tmp_path / "out" / name / "list.txt").read_text() == "one\nTWO\nthree\n"
