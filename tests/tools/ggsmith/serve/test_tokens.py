"""/tokenize, /detokenize and /props."""

import pytest
import transformers

from tests.support.checkpoints import VOCAB

TEXT = "naïve 北极星<|end|> keeper"


@pytest.fixture(scope="module")
def judge(wide):
    return transformers.AutoTokenizer.from_pretrained(wide)


def test_ids_are_those_of_transformers(quick, judge):
    def ids(content, **options):
        return quick.answer("/tokenize", {"content": content} | options)["tokens"]

    plain = judge.encode(TEXT, add_special_tokens=False)
    assert ids(TEXT) == plain and ids("") == []
    assert ids(TEXT, parse_special=False) == judge.encode(TEXT, add_special_tokens=False, split_special_tokens=True)
    assert ids([TEXT, 9, TEXT]) == [*plain, 9, *plain]
    assert quick.answer("/detokenize", {"tokens": plain}) == {"content": TEXT}


def test_a_piece_that_is_part_of_a_character_comes_as_bytes(quick):
    pieces = [each["piece"] for each in quick.answer("/tokenize", {"content": "a🦉", "with_pieces": True})["tokens"]]
    assert pieces[0] == "a" and b"".join(map(bytes, pieces[1:])).decode() == "🦉"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {"content": [VOCAB]}, f"content has the token {VOCAB}"),
        ("/tokenize", {"prompt": "a"}, "prompt is not supported"),
        ("/tokenize", {"content": "a" * (2**23 + 1)}, "the limit is 8,388,608"),
        ("/detokenize", {"tokens": [VOCAB]}, f"tokens has the token {VOCAB}"),
        ("/detokenize", {"tokens": [-1]}, "tokens.0"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_requests_are_refused(quick, route, body, words):
    status, message = quick.refusal(route, body)
    assert status == 400 and words in message


def test_the_properties_are_those_of_the_model_and_the_flags(quick, judge):
    properties = quick.answer("/props")
    assert [properties[name] for name in ("chat_template", "bos_token", "eos_token")] == [
        judge.chat_template,
        judge.bos_token,
        judge.eos_token,
    ]
    defaults = properties["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["temperature"], properties["total_slots"]) == (512, 1, 4)
    assert not properties["modalities"]["vision"]
