"""-ngl, -ot and --device where there is no GPU, or one that fails."""

import shutil

import pytest

import ggsmith
from tests.support.commands import CHECKOUT, GGSMITH, assert_refused, output_of, run
from tests.support.gpus import ggsmith_in


@pytest.fixture(scope="module")
def asking(tiny_as):
    return ["-m", tiny_as("f16"), "-p", "storms", "-n", 4, "--temp", 0]


@pytest.fixture(scope="module")
def answer(build, asking):
    return output_of(build / "bin/ggsmith-run", *asking)


@pytest.fixture(scope="module")
def failing(build, tmp_path_factory):
    tree = tmp_path_factory.mktemp("failing")
    for name in ("bin", "lib"):
        shutil.copytree(build / name, tree / name)
    flags = [
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
        f"-I{CHECKOUT}/native",
        f"-I{CHECKOUT}/native/include",
        f'-DGS_VERSION="{ggsmith.info()["version"]}"',
    ]
    sources = ["tests/native/runtime/failing_backend.c", "native/plan/reference.c"]
    sources += ["native/format/blocks.c", "native/format/codebooks.c"]
    output_of(
        "cc", *flags, f"-I{build}/generated", *sources, "-lm", "-o", tree / "lib/libggsmith-cuda.so", cwd=CHECKOUT
    )
    return tree


FAULTS = [
    ({"FAILS_AT": "list"}, ["CUDA: it broke."]),
    ({"FAILS_AT": "open"}, ["CUDA0 (Pretend GPU): it broke."]),
    ({"FAILS_AT": "copy"}, ["CUDA0 (Pretend GPU): it broke."]),
    ({"FAILS_AT": "allocate"}, ["CUDA0 has too little free memory for the weights", "-ngl"]),
    ({"FAILS_AT": "answers"}, ["CUDA0 (Pretend GPU) failed its self-check", "the attention step on 9 tokens"]),
    ({"MEMORY": 200_000}, ["for the weights", "0.2 MB in all"]),
    ({"MEMORY": 700_000}, ["for the KV cache", "-c"]),
]
WORKING = {"FAILS_AT": "", "MEMORY": 10**12}


@pytest.mark.parametrize(("env", "words"), FAULTS)
def test_the_cpu_takes_over_only_if_no_gpu_was_asked_for(failing, asking, answer, env, words):
    command = [failing / "bin/ggsmith-run", *asking]
    result = run(*command, env=WORKING | env)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (0, answer, 1)
    assert all(word in result.stderr for word in ["warning: ", "The CPU runs instead", *words])
    for demand in (["-ngl", 99], ["--device", "CUDA0"], ["-ot", "ffn=cuda0"]):
        assert_refused(run(*command, *demand, env=WORKING | env), *words)
    for refusal in (["-ngl", 0], ["--device", "CPU"], ["-dev", "none", "-ngl", 99]):
        result = run(*command, *refusal, env=WORKING | env)
        assert (result.stdout, result.stderr) == (answer, "")


def test_the_python_command_warns_once_and_info_says_why(failing, asking, answer):
    env = WORKING | {"FAILS_AT": "list"}
    result = run(*ggsmith_in(failing), "run", *asking, env=env)
    assert (result.stdout, result.stderr.count("warning: CUDA: it broke.")) == (answer, 1)
    assert "it broke." in output_of(*ggsmith_in(failing), "info", env=env)


def test_a_gpu_is_used_unasked_and_a_fault_in_a_step_is_an_error(failing, asking):
    assert_refused(run(failing / "bin/ggsmith-run", *asking, env=WORKING), "CUDA0 (Pretend GPU): it broke.")
    assert_refused(run(failing / "bin/ggsmith-run", *asking, "-ot", "ffn=CUDA1", env=WORKING), "CUDA1 (Pretend GPU)")


def test_the_first_matching_rule_wins(failing, asking, answer):
    command = [failing / "bin/ggsmith-run", *asking, "-ngl", 0]
    assert output_of(*command, "-ot", "ffn=CPU;ffn_down=CUDA0", env=WORKING) == answer
    assert_refused(run(*command, "-ot", "ffn_down=CUDA0;ffn=CPU", env=WORKING), "it broke.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-ot", "ffn=GPU"], ['buffer "GPU"', "CPU, CUDA0, CUDA1"]),
        (["--device", "CUDA2"], ['"CUDA2"', "CPU, CUDA0, CUDA1"]),
        (["--device", "CUDA0", "-ot", "ffn=CUDA1"], ["one device"]),
        (["-ot", "exps=CPU"], ['"exps" matches no tensor', "f16.gguf"]),
        (["-ot", "ffn=CPU", "-ot", "ffn;attn=CPU"], ['"ffn" is not PATTERN=BUFFER']),
        (["-ot", "=CPU"], ["not PATTERN=BUFFER"]),
        (["-ot", "ffn="], ['buffer ""']),
        (["-ot", "(ffn=CPU"], ['"(ffn" cannot be used']),
        (["-ot", "ffn=CPU;" * 257], ["256 rules"]),
        (["-ngl", "-2"], ["-ngl"]),
    ],
)
def test_a_bad_placement_gets_one_message(failing, asking, flags, words):
    assert_refused(run(failing / "bin/ggsmith-run", *asking, *flags, env=WORKING), *words)


@pytest.mark.parametrize("demand", [["-ngl", 1], ["-ngl", "all"], ["--device", "CUDA0"], ["-ot", "ffn=SYCL0"]])
def test_a_build_without_back_ends_says_how_to_get_one(asking, demand):
    assert_refused(run(*GGSMITH, "run", *asking, *demand), "no GPU back end", "cuda=1")


@pytest.mark.parametrize(
    "rules",
    ["", ";", " ffn = cpu ;;, attn=CPU;", r"blk\.\d{1,2}\.(?:ffn|attn)_=CPU", r"^blk\.[\d]+\.ffn_.*weight$=CPU"],
)
def test_rules_as_people_write_them_are_taken(build, asking, answer, rules):
    assert output_of(build / "bin/ggsmith-run", *asking, "-ot", rules) == answer
