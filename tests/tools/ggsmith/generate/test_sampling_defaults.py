"""A file's sampling defaults, stop strings, and a template's arguments."""

import dataclasses

import pytest

import ggsmith
from ggsmith import Sampling
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import rewrite
from tests.support.servers import serving

OWN = {"temp": 1.7, "top_k": 5, "top_p": 0.9, "min_p": 0.0, "penalty_repeat": 1.3, "penalty_last_n": 8}
SAME = Sampling(temperature=1.7, top_k=5, top_p=0.9, min_p=0, repeat_penalty=1.3, repeat_last_n=8)


def with_defaults(source, target, settings):
    return rewrite(source, target, {f"general.sampling.{name}": value for name, value in settings.items()})


@pytest.fixture(scope="module")
def advised(tiny_as, tmp_path_factory):
    return with_defaults(tiny_as("f16"), tmp_path_factory.mktemp("advised") / "m.gguf", OWN)


@pytest.fixture(scope="module")
def plain(tiny_as):
    with ggsmith.Model(tiny_as("f16"), threads=1) as model:
        yield model


def reply(model, sampling=SAME, **changes):
    return model.generate("The", max_tokens=30, sampling=dataclasses.replace(sampling, seed=3, **changes))


def test_a_model_takes_from_its_file_what_the_caller_leaves_out(advised, plain):
    with ggsmith.Model(advised, threads=1) as model:
        assert (model.sampling, plain.sampling) == (SAME, Sampling())
        assert reply(model, Sampling()) == reply(plain) != reply(plain, Sampling())
        assert reply(model, Sampling(top_k=40)) == reply(plain, top_k=40) != reply(plain)  # 40 is also the default


def test_defaults_that_cannot_be_followed_are_passed_over(tiny_as, tmp_path):
    odd = {"temp": float("nan"), "top_k": -1, "top_p": 7.0, "min_p": "low", "penalty_repeat": 0.0}
    with ggsmith.Model(with_defaults(tiny_as("f16"), tmp_path / "m.gguf", odd)) as model:
        assert model.sampling == Sampling(top_k=0)


def test_both_programs_take_the_files_defaults_under_their_flags(advised, plain, build):
    flags = ["-m", advised, "-p", "The", "-n", 30, "-s", 3, "-t", 1, "--top-k", 40]
    assert output_of(*GGSMITH, "run", *flags) == reply(plain, top_k=40) + "\n"
    assert output_of(build / "bin/ggsmith-run", *flags) == reply(plain, top_k=40) + "\n"


def test_the_server_ranks_the_request_over_its_flags_over_the_file_over_openai(tiny_as, plain, tmp_path):
    file = with_defaults(tiny_as("f16"), tmp_path / "m.gguf", {"temp": 1.7, "top_k": 2})
    flags = ["--top-k", 5, "--top-p", 0.9, "--repeat-penalty", 1.3, "--repeat-last-n", 8, "-s", 3]
    with serving("-m", file, *flags) as server:
        assert server.complete("The", max_tokens=30, temperature=None).choices[0].text == reply(plain)
        assert server.complete("The", max_tokens=30, temperature=1).choices[0].text == reply(plain, temperature=1)
    assert_refused(run(*GGSMITH, "serve", "-m", file, "--temp", 1, "--seed", 1, "--min-p", 2), "min-p is 2")


def test_a_reply_ends_before_the_first_stop_string(plain):
    options = {"max_tokens": 30, "sampling": dataclasses.replace(SAME, seed=3)}
    whole = reply(plain)
    stop = next(whole[at : at + 2] for at in range(8, len(whole) - 2) if whole[at : at + 2].isascii())
    assert "".join(plain.stream("The", stop=["never said", stop], **options)) == whole.partition(stop)[0] != whole
    assert plain.generate("The", stop=f"{whole[-2:]}never said", **options) == whole
    with pytest.raises(ggsmith.Error, match="stop string is empty"):
        plain.stream("The", stop="")


def test_a_template_gets_its_arguments_and_their_text_stays_text(tiny_as, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} quick{% endif %}{{ effort }}"
    file = rewrite(tiny_as("f16"), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    with ggsmith.Model(file) as model:
        messages, end = [{"role": "user", "content": "Hi"}], "<|turn|>"
        assert model.detokenize(model.chat_prompt(messages)) == "Hi"
        assert model.detokenize(model.chat_prompt(messages, enable_thinking=False)) == "Hi quick"
        (control,) = model.tokenize(end, add_special=False)
        assert control not in model.chat_prompt(messages, effort=end)
        with pytest.raises(ggsmith.Error, match="bos_token cannot be set"):
            model.chat_prompt(messages, bos_token="x")
