"""ggsmith-run and `ggsmith run`, which take the same flags and give the same text."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.judges import source_ids
from tests.support.marks import slow


@pytest.fixture(params=["native", "python"])
def program(request, build):
    return [build / "bin/ggsmith-run"] if request.param == "native" else [*GGSMITH, "run"]


@pytest.fixture(scope="module")
def smol_in_transformers(smol):
    return transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.mark.parametrize(
    "prompt",
    [
        slow("- eggs\n- flour\n-"),
        "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n",
        slow("你好，世界。你好，"),
    ],
)
def test_greedy_text_equals_transformers_in_both_programs(build, smol, smol_as, smol_in_transformers, prompt):
    ids = source_ids(smol, prompt)
    generated = smol_in_transformers.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)
    want = Tokenizer.from_file(str(smol / "tokenizer.json")).decode(generated[0, len(ids) :].tolist())
    for program in ([build / "bin/ggsmith-run"], [*GGSMITH, "run"]):
        assert output_of(*program, "-m", smol_as("f16"), "-p", prompt, "-n", 20, "--temp", 0) == f"{want}\n"


@pytest.mark.parametrize(
    "flags",
    [[], ["--temp=1.2", "--top-k", 9, "--top-p", 0.9, "--min-p", 0.02, "--repeat-penalty", 1.3, "--repeat-last-n", 8]],
    ids=["defaults", "all"],
)
def test_a_seed_gives_one_text_in_both_programs(build, smol_as, flags):
    common = ["-m", smol_as("q4_k_m"), "-p", "Once upon a time", "-n", 30, *flags]
    text = output_of(build / "bin/ggsmith-run", *common, "--seed", 5, "-t", 1)
    assert text == output_of(*GGSMITH, "run", *common, "--seed", 5, "-t", 3)
    assert text != output_of(build / "bin/ggsmith-run", *common, "--seed", 6)


def test_a_prompt_longer_than_the_context_is_refused_with_both_numbers(program, smol_as):
    assert_refused(run(*program, "-m", smol_as("q4_k_m"), "-p", "1" * 40, "-c", 32), "40 tokens", "holds 32")


def test_generation_stops_with_a_warning_when_the_context_is_full(program, smol_as):
    result = run(*program, "-m", smol_as("q4_k_m"), "-p", "1 2 3 4 5", "-c", 12, "--temp", 0)
    assert (result.returncode, result.stdout) == (0, " 6 7\n")
    assert "context of 12 tokens is full" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", ""], "no tokens"),
        (["-p", b"caf\xe9"], "UTF-8"),
        (["-p", "a", "--top-p", 7], "top-p is 7"),
        (["-p", "a", "-t", 5000], "threads is 5000"),
        (["-p", "a", "-c", 2**32 + 8], "4294967304"),
        (["-p", "a", "-c", 2**30], "from 1 to 16777216"),
    ],
)
def test_bad_arguments_get_one_message(program, tiny_as, flags, cause):
    assert_refused(run(*program, "-m", tiny_as("f16"), *flags), cause)


def test_the_native_programs_need_only_the_c_library(build):
    for product in [*build.glob("bin/*"), *build.glob("lib/*.so")]:
        needed = {
            line.split()[0].rpartition("/")[2].partition(".")[0] for line in output_of("ldd", product).splitlines()
        }
        assert needed <= {"linux-vdso", "ld-linux-x86-64", "libc", "libm", "libdl", "libpthread", "libggsmith"}
