"""Added tokens, their flags and the normalizers around them, judged by `tokenizers`."""

import itertools
import random

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

import ggsmith
from tests.support.checkpoints import (
    LLAMA3_PATTERN,
    PROSE,
    QWEN2_PATTERN,
    pieces_tokenizer,
    split_by,
    train_sentencepiece,
    train_tokenizer,
)
from tests.support.files import metadata_of, rewrite
from tests.support.judges import stock_ids

FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")
FILLERS = [*" \n\t\u3000▁_.a7é²你\u0301\u200d", "e\u0301", "  ", " the", "count"]


def convert(checkpoint, tokenizer):
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    return ggsmith.convert(checkpoint, checkpoint.parent, type="f16", force=True)


def assert_same_ids(file, judge, count=1500):
    """On random texts of added tokens and of all that may touch them."""
    model, generator = ggsmith.Model(file), random.Random(0)
    added = [token.content for token in judge.get_added_tokens_decoder().values()]
    for _ in range(count):
        text = "".join(generator.choice(generator.choice([added, FILLERS])) for _ in range(generator.randrange(10)))
        for parses in (True, False):
            judge.encode_special_tokens = not parses
            assert model.tokenize(text, parse_special=parses) == judge.encode(text).ids, (text, parses)
    judge.encode_special_tokens = False


def pieces(spaces, **options):
    return pieces_tokenizer(train_sentencepiece([PROSE, "a    b   c     d"] * 3, 390, **options), spaces)


def bytes_split_by(pattern, normalizer=None):
    tokenizer = train_tokenizer(size=390, pre_tokenizer=split_by(pattern))
    tokenizer.normalizer = normalizer
    return tokenizer


@pytest.mark.parametrize("spaces", ["normalizer", "gemma", "first", "always", None])
def test_every_mix_of_flags(checkpoint, spaces):
    judge = pieces(spaces) if spaces else bytes_split_by(QWEN2_PATTERN, normalizers.NFC())
    texts = [*(f"<{n}>" for n in range(16)), *(f"w{n}" for n in range(12)), "the", "你", "two words", "ñu"]
    random.Random(spaces).shuffle(texts)
    for text, values in zip(texts, itertools.product((False, True), repeat=len(FLAGS)), strict=True):
        judge.add_tokens([AddedToken(text, **dict(zip(FLAGS, values, strict=True)))])
    judge.add_tokens([AddedToken("\n", normalized=False), AddedToken("\t\t"), AddedToken("1>", normalized=False)])
    file = convert(checkpoint, judge)
    assert_same_ids(file, judge)
    assert stock_ids(file, "Storms by night") == judge.encode("Storms by night").ids


def gemma3():
    """Runs of marks, of new lines and of tabs are added tokens, and so are HTML tags."""
    runs = [unit * count for unit in "▁\n\t" for count in range(1 + (unit == "▁"), 8)]
    judge = pieces("gemma", user_defined_symbols=runs)
    judge.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    judge.add_tokens([AddedToken(text, normalized=False) for text in (*runs, "<table>", "</b>", "<unused0>")])
    judge.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    return judge


def llama2_tuned():
    """Older versions of transformers marked every added token as normalized."""
    judge = pieces("normalizer")
    judge.add_tokens([AddedToken(text, special=True, normalized=True) for text in ("<|im_start|>", "<|im_end|>")])
    judge.add_tokens(["你", "你好", "[PAD]"])
    judge.add_special_tokens(["▁<PRE>", "▁<EOT>"])
    return judge


def mistral():
    judge = pieces("first")
    judge.add_special_tokens(["[INST]", "[/INST]", "[TOOL_CALLS]", "[control_8]"])
    judge.add_tokens([AddedToken("<0x0A>", normalized=False)])
    return judge


def phi3():
    judge = pieces("normalizer")
    judge.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    judge.add_tokens([AddedToken("</s>", rstrip=True, normalized=False)])
    judge.add_special_tokens([AddedToken(text, rstrip=True) for text in ("<|user|>", "<|assistant|>", "<|end|>")])
    return judge


def phi4():
    judge = bytes_split_by(LLAMA3_PATTERN)
    judge.add_special_tokens([AddedToken(text, lstrip=True, rstrip=True) for text in ("<|im_sep|>", "<|im_end|>")])
    return judge


def qwen3():
    judge = bytes_split_by(QWEN2_PATTERN, normalizers.NFC())
    judge.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    judge.add_tokens([AddedToken(text, normalized=False) for text in ("<tool_call>", "<think>", "</think>")])
    return judge


def deepseek():
    judge = bytes_split_by(LLAMA3_PATTERN, normalizers.Sequence([]))
    judge.add_special_tokens(["<\uff5cend▁of▁sentence\uff5c>"])
    judge.add_tokens(["<\uff5cUser\uff5c>", "<\uff5ctool▁call▁begin\uff5c>"])
    return judge


def olmo():
    """Runs of spaces are added tokens, as in GPT-NeoX and Phi-2."""
    judge = train_tokenizer(size=390)
    judge.normalizer = normalizers.NFC()
    judge.add_tokens(["|||EMAIL_ADDRESS|||", *(" " * count for count in range(2, 9)), "\t\t"])
    return judge


@pytest.mark.parametrize("model", [gemma3, llama2_tuned, mistral, phi3, phi4, qwen3, deepseek, olmo])
def test_the_added_tokens_of_popular_models(checkpoint, model):
    file = convert(checkpoint, judge := model())
    assert_same_ids(file, judge, 500)
    report = ggsmith.verify(checkpoint, file, logits=False)
    assert (report["faults"], report["notes"]) == ([], [])
    text = "The keeper    counted\n\n1,204 storms."
    assert stock_ids(file, text) == judge.encode(text).ids


def test_runs_of_marks_are_spaces_in_a_reply(checkpoint):
    judge = gemma3()
    judge.add_tokens([AddedToken("▁" * 8, normalized=False)])  # which no merge makes
    model = ggsmith.Model(convert(checkpoint, judge))
    ids = [judge.token_to_id("▁" * count) for count in range(2, 9)]
    assert [model.detokenize([id_]) for id_ in ids] == [judge.decode([id_]) for id_ in ids]


def test_a_gemma_file_with_only_the_usual_keys_gets_a_note_and_no_fault(checkpoint, tmp_path):
    file = convert(checkpoint, gemma3())
    usual = rewrite(file, tmp_path / "usual.gguf", {key: None for key in metadata_of(file) if ".ggsmith." in key})
    report = ggsmith.verify(checkpoint, usual, logits=False)
    assert report["faults"] == [] and "llama.cpp's keys cannot express" in report["notes"][0]


@pytest.mark.parametrize(
    ("spaces", "token", "text", "warning"),
    [
        ("gemma", AddedToken("<m>", normalized=False), "a <m> a<m>", None),
        ("gemma", AddedToken("<m>", normalized=False, lstrip=True), "a <m>", "lstrip"),
        ("gemma", AddedToken("<m>", normalized=False, rstrip=True), "<m> a", "rstrip"),
        ("gemma", AddedToken("<m>", normalized=False, single_word=True), "a<m>", "single_word"),
        ("gemma", AddedToken("▁▁", normalized=False), "a ▁▁ a", "in every text"),
        ("normalizer", AddedToken("<m>"), "a <m>", "normalized"),
    ],
)
def test_convert_warns_where_llama_cpp_gives_other_ids(checkpoint, caplog, spaces, token, text, warning):
    judge = pieces(spaces)
    judge.add_tokens([token])
    file = convert(checkpoint, judge)
    assert ggsmith.Model(file).tokenize(text) == judge.encode(text).ids
    assert (stock_ids(file, text) != judge.encode(text).ids) == bool(warning)
    assert [warning in message and token.content in message for message in caplog.messages] == [True] * bool(warning)


def test_a_megabyte_of_spaces_that_are_tokens_and_take_spaces(checkpoint):
    """Quadratic time would outlast any run of the tests."""
    judge = train_tokenizer()
    judge.add_tokens([AddedToken("\n", rstrip=True)])
    model = ggsmith.Model(convert(checkpoint, judge))
    assert model.tokenize("\n" * 1_000_000) == judge.encode("\n" * 1000).ids * 1000
