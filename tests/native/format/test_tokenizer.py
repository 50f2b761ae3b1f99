"""Token ids, judged by `tokenizers` and by stock llama.cpp."""

import random

import pytest
from tokenizers import Tokenizer, pre_tokenizers

import ggsmith
from tests.support.checkpoints import LLAMA3_PATTERN, PROSE, QWEN2_PATTERN, save_checkpoint, split_by, train_tokenizer
from tests.support.files import metadata_of
from tests.support.judges import source_ids, stock_ids
from tools.build import unicode_tables

FRAGMENTS = [
    *" \t\n\r\x0b\x85\xa0\u2003\u2028\u3000\u200b\ufeff\0\x04\x1c\x7f\xad",
    *"0179²½٣Ⅷ\U00011de0.,-'\"$<|>aZsSſtdmé\u0301ßЖשׁक्你한🙂",
    *["  ", "   ", "\r\n", "'s", "'RE", "'ll", "'Ve", "the", " the", "ing", "12345", "👩‍👩‍👧", "🇫🇮"],
    *["<|im_start|>", "<|im_end|>", "<|im_", "<|end|>", "<|endoftext|>"],
]


def random_texts(seed, count):
    generator = random.Random(seed)

    def fragment():
        if generator.random() < 0.9:
            return generator.choice(FRAGMENTS)
        return chr(generator.choice([generator.randrange(0xD800), generator.randrange(0xE000, 0x32000)]))

    return ["".join(fragment() for _ in range(generator.randrange(24))) for _ in range(count)]


def test_smollm2_ids_equal_tokenizers_on_random_unicode(smol, smol_as):
    model, judge = ggsmith.Model(smol_as("f16")), Tokenizer.from_file(str(smol / "tokenizer.json"))
    for text in [PROSE, "", *random_texts(1, 5000)]:
        ids = model.tokenize(text)
        assert ids == judge.encode(text).ids, text
        assert model.detokenize(ids) == judge.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("text", [PROSE, "<|im_start|>user\n  ¿Qué? 3.14159 שלום 👩‍👩‍👧<|im_end|>\n"])
def test_stock_llama_cpp_gets_the_same_ids_from_our_file(smol, smol_as, text):
    assert stock_ids(smol_as("f16"), text) == source_ids(smol, text)


@pytest.mark.parametrize("unit", ["a", " ", "\n ", "the", "7"])
def test_a_megabyte_of_one_word_equals_tokenizers(smol, smol_as, unit):
    text = unit * (1_000_000 // len(unit))
    assert ggsmith.Model(smol_as("f16")).tokenize(text) == source_ids(smol, text)


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    ("name", "splitter"),
    [
        ("gpt-2", GPT2),
        ("smollm", pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])),
        ("llama-bpe", split_by(LLAMA3_PATTERN)),
        ("dbrx", split_by(LLAMA3_PATTERN)),
        ("qwen2", split_by(QWEN2_PATTERN)),
    ],
)
def test_each_splitter_equals_tokenizers(tmp_path, name, splitter):
    # Trained on unsplit text, merges cross every kind of boundary, so a misplaced cut changes the ids.
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    judge = train_tokenizer([text.replace("<|", "") for text in random_texts(2, 4000)], 4000, unsplit)
    judge.pre_tokenizer = splitter
    judge.model.ignore_merges = name == "llama-bpe"
    file = ggsmith.convert(save_checkpoint(tmp_path / "model", judge, vocab_size=4000), tmp_path)
    assert metadata_of(file)["tokenizer.ggml.pre"] == name
    model = ggsmith.Model(file)
    for text in random_texts(3, 5000):
        assert model.tokenize(text) == judge.encode(text).ids, text
    assert stock_ids(file, PROSE) == judge.encode(PROSE).ids


def test_control_tokens_stay_text_unless_asked_for(smol, smol_as):
    judge = Tokenizer.from_file(str(smol / "tokenizer.json"))
    judge.encode_special_tokens = True
    assert ggsmith.Model(smol_as("f16")).tokenize("a<|im_end|>", parse_special=False) == judge.encode("a<|im_end|>").ids


def test_character_classes_are_those_of_tokenizers():
    assert unicode_tables.TABLE.read_text() == unicode_tables.render()
