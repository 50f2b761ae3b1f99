"""Token ids, judged by `tokenizers` and by stock llama.cpp."""

import functools
import random
import shutil
import unicodedata

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import ggsmith
from tests.support.checkpoints import (
    LLAMA3_PATTERN,
    PROSE,
    QWEN2_PATTERN,
    pieces_tokenizer,
    save_checkpoint,
    split_by,
    train_sentencepiece,
    train_tokenizer,
)
from tests.support.files import metadata_of, rewrite
from tests.support.judges import source_ids, stock_ids
from tests.support.marks import slow
from tools.engine import unicode_tables

FRAGMENTS = [
    *" \t\n\r\x0b\x85\xa0\u2003\u2028\u3000\u200b\ufeff\0\x04\x1c\x7f\xad",
    *"0179²½٣Ⅷ\U00011de0.,-'\"$<|>aZsSſtdmé\u0301ßЖשׁक्你한🙂/▁ǅʰあ\u0323\u1100\u1161",
    *["  ", "   ", "\r\n", "'s", "'RE", "'ll", "'Ve", "the", " the", "ing", "12345", "👩‍👩‍👧", "🇫🇮"],
    *["<|im_start|>", "<|im_end|>", "<|im_", "<|end|>", "<|endoftext|>"],
]


@functools.cache
def random_texts(seed, count):
    generator = random.Random(seed)

    def fragment():
        if generator.random() < 0.9:
            return generator.choice(FRAGMENTS)
        return chr(generator.choice([generator.randrange(0xD800), generator.randrange(0xE000, 0x32000)]))

    return ["".join(fragment() for _ in range(generator.randrange(24))) for _ in range(count)]


TRAINING = [text.replace("<|", "") for text in random_texts(2, 4000)]


def test_smollm2_ids_equal_tokenizers_on_random_unicode(smol, smol_as):
    model, judge = ggsmith.Model(smol_as("f16")), Tokenizer.from_file(str(smol / "tokenizer.json"))
    for text in [PROSE, "", *random_texts(1, 5000)]:
        ids = model.tokenize(text)
        assert ids == judge.encode(text).ids, text
        assert model.detokenize(ids) == judge.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("text", [PROSE, "<|im_start|>user\n  ¿Qué? 3.14159 שלום 👩‍👩‍👧<|im_end|>\n"])
def test_stock_llama_cpp_gets_the_same_ids_from_our_file(smol, smol_as, text):
    assert stock_ids(smol_as("f16"), text) == source_ids(smol, text)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [slow("a"), " ", slow("\n "), "the", slow("7")])
def test_a_megabyte_of_one_word_equals_tokenizers(smol, smol_as, unit):
    text = unit * (1_000_000 // len(unit))
    assert ggsmith.Model(smol_as("f16")).tokenize(text) == source_ids(smol, text)


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SHORT_FORMS, _OPENING, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
TEKKEN = rf"{_OPENING}{_UPPER}*{_LOWER}+|{_OPENING}{_UPPER}+{_LOWER}*|\p{{N}}{_TAIL}"
GPT4O = (
    rf"{_OPENING}{_UPPER}*{_LOWER}+{_SHORT_FORMS}?|{_OPENING}{_UPPER}+{_LOWER}*{_SHORT_FORMS}?|\p{{N}}{{1,3}}{_TAIL}"
)
QWEN35 = _SHORT_FORMS + "|" + _OPENING + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)
SPLITTERS = {
    "gpt-2": GPT2,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]),
    **dict.fromkeys(("llama-bpe", "dbrx"), split_by(LLAMA3_PATTERN)),
    "qwen2": split_by(QWEN2_PATTERN),
    "qwen35": split_by(QWEN35),
    "tekken": split_by(TEKKEN),
    "gpt-4o": split_by(GPT4O),
    "deepseek-v3": split_by(*DEEPSEEK3),
}


def converted(tmp_path, judge):
    return ggsmith.convert(save_checkpoint(tmp_path / "model", judge, vocab_size=4100), tmp_path)


def assert_same_on_random_texts(file, judge, decodes=True):
    model = ggsmith.Model(file)
    for text in random_texts(3, 5000):
        ids = model.tokenize(text)
        assert ids == judge.encode(text).ids, text
        if decodes:
            ids = model.tokenize(text, add_special=False)
            assert model.detokenize(ids) == judge.decode(ids, skip_special_tokens=False), text


@functools.cache
def _crossing_json():
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return train_tokenizer(TRAINING, 4000, unsplit).to_str()


def crossing_tokenizer():
    """Trained on unsplit text, its merges cross every kind of boundary, so a misplaced cut changes the ids."""
    return Tokenizer.from_str(_crossing_json())


@pytest.mark.parametrize("name", SPLITTERS)
def test_each_splitter_equals_tokenizers(tmp_path, name):
    judge = crossing_tokenizer()
    judge.pre_tokenizer = SPLITTERS[name]
    judge.model.ignore_merges = name in ("llama-bpe", "tekken")
    file = converted(tmp_path, judge)
    assert metadata_of(file)["tokenizer.ggml.pre"] == name
    assert_same_on_random_texts(file, judge)
    assert stock_ids(file, PROSE) == judge.encode(PROSE).ids


OTHER_NAMES = ["refact", "llama3", "llama-v3", "falcon3", "pixtral", "megrez", "phi-2", "llama4"]
RARER_NAMES = """
    mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert roberta-bpe jina-es jina-de
    jina-v1-en jina-v2-es jina-v2-de jina-v2-code starcoder command-r codeshell exaone minerva-7b falcon-h1 midm-2.0
    lfm2 jina-v5-nano smaug-bpe chatglm-bpe deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 kormo f2llmv2
    bailingmoe bailingmoe2 llada-moe kanana2 minimax-m2 hunyuan-dense joyai-llm
"""
TELLING = f"{PROSE} 12345 67 zebra <mask> aZs'RE.\r\n/ 你あa " + "".join(
    random.Random(6).choices(["the", " the", "ing", "12345", "'s", "'RE", *"0179.,-/$aZsS \n"], k=400)
)


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    """A file whose ids show the pattern, whether whole words skip merging, and whether a BOS is the default."""
    judge = crossing_tokenizer()
    judge.pre_tokenizer = GPT2
    judge.add_special_tokens(["<mask>"])
    file = converted(folder := tmp_path_factory.mktemp("names"), judge)
    tokens, kinds = (metadata_of(file)[f"tokenizer.ggml.{name}"] for name in ("tokens", "token_type"))
    changes = {"tokens": [*tokens[:-1], "Ġzebra"], "token_type": [*kinds[:-1], 1], "add_bos_token": None}
    return rewrite(file, folder / "unnamed.gguf", {f"tokenizer.ggml.{key}": each for key, each in changes.items()})


@pytest.mark.parametrize("name", [*OTHER_NAMES, *map(slow, RARER_NAMES.split())])
def test_other_names_of_the_splitters_mean_what_they_do_in_stock_llama_cpp(unnamed, tmp_path, name):
    file = rewrite(unnamed, tmp_path / "named.gguf", {"tokenizer.ggml.pre": name})
    assert ggsmith.Model(file).tokenize(TELLING) == stock_ids(file, TELLING)


def test_the_text_for_other_names_tells_every_splitter_apart(unnamed, tmp_path):
    names = [name for name in SPLITTERS if name != "qwen35"]  # which differs from qwen2 only in marks
    files = (rewrite(unnamed, tmp_path / f"{name}.gguf", {"tokenizer.ggml.pre": name}) for name in [*names, "glm4"])
    assert len({tuple(ggsmith.Model(file).tokenize(TELLING)) for file in files}) == len(names) + 1


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("ggml.merges", ["a" * 5000 + " b"], "merge 0 has 5002 bytes; the limit is 4096"),
        ("ggsmith.raw_texts", ["a" * 300], "added token 9 has 300 bytes; the limit is 255"),
    ],
    ids=["merge", "added token"],
)
def test_what_is_too_long_is_not_called_damaged(tiny_as, tmp_path, key, value, fault):
    changes = {"tokenizer.ggsmith.raw_ids": [9], "tokenizer.ggsmith.raw_texts": ["a"], f"tokenizer.{key}": value}
    with pytest.raises(ggsmith.Error, match=rf"{fault}\. Use a model with shorter [a-z ]+\.$"):
        ggsmith.Model(rewrite(tiny_as("f16"), tmp_path / "long.gguf", changes))


def test_nfc_equals_tokenizers(tmp_path):
    judge = crossing_tokenizer()
    judge.pre_tokenizer, judge.normalizer = SPLITTERS["qwen2"], normalizers.NFC()
    assert_same_on_random_texts(file := converted(tmp_path, judge), judge)
    model, generator = ggsmith.Model(file), random.Random(4)
    characters = [chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000]
    marks = [c for c in characters if unicodedata.combining(c)]
    for text in (c for c in characters if unicodedata.normalize("NFD", c) != c):
        text = text + unicodedata.normalize("NFD", text) + "".join(generator.choices(marks, k=generator.randrange(3)))
        assert model.tokenize(text) == judge.encode(text).ids, text


@pytest.fixture(scope="module")
def pieces():
    return train_sentencepiece([text.replace("\0", "") for text in TRAINING], 4000, character_coverage=0.98)


@pytest.mark.parametrize("spaces", ["normalizer", "gemma", "first", "always", "never"])
def test_sentencepiece_from_tokenizer_json_equals_tokenizers(tmp_path, pieces, spaces):
    judge = pieces_tokenizer(pieces, spaces)
    assert_same_on_random_texts(file := converted(tmp_path, judge), judge)
    assert stock_ids(file, PROSE) == judge.encode(PROSE).ids


def test_metaspace_that_splits_after_a_normalizer_that_marks_as_in_mmbert(tmp_path, pieces, caplog):
    judge = pieces_tokenizer(pieces, "gemma")
    judge.pre_tokenizer = pre_tokenizers.Metaspace(split=True)
    judge.add_tokens([AddedToken(" the", normalized=True)])
    assert_same_on_random_texts(converted(tmp_path, judge), judge, decodes=False)
    assert "llama.cpp does not start a word at each space" in caplog.text


@pytest.mark.parametrize("spaces", ["normalizer", "first", None])
def test_added_tokens_of_each_kind_equal_tokenizers(tmp_path, pieces, spaces):
    judge = pieces_tokenizer(pieces, spaces) if spaces else train_tokenizer()
    judge.add_special_tokens([AddedToken("<|im_start|>", lstrip=True), AddedToken("<|im_end|>", rstrip=True)])
    judge.add_tokens([AddedToken("12345", normalized=True), AddedToken("<|im_", normalized=False), "🇫🇮"])
    assert_same_on_random_texts(converted(tmp_path, judge), judge, decodes=False)


def test_tokenizer_model_alone_equals_sentencepiece(tmp_path, pieces):
    folder = save_checkpoint(tmp_path / "model", vocab_size=4000)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(pieces)
    file, judge = ggsmith.convert(folder, tmp_path), SentencePieceProcessor(model_proto=pieces)
    model = ggsmith.Model(file)
    for text in random_texts(5, 5000):
        assert model.tokenize(text, parse_special=False) == judge.encode(text, add_bos=True), text
        assert model.detokenize(judge.encode(text)) == text.replace("▁", " ")
    assert stock_ids(file, PROSE) == judge.encode(PROSE, add_bos=True)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [slow("the"), slow(" "), "\u0301\u0323"])
def test_a_megabyte_of_one_word_in_other_tokenizers(tmp_path, pieces, unit):
    """Quadratic time would outlast any run of the tests."""
    by_case = crossing_tokenizer()
    by_case.pre_tokenizer, by_case.normalizer = SPLITTERS["gpt-4o"], normalizers.NFC()
    text = unit * (1_000_000 // len(unit.encode()))
    for index, judge in enumerate([pieces_tokenizer(pieces), by_case]):
        model = ggsmith.Model(converted(tmp_path / str(index), judge))
        assert model.detokenize(model.tokenize(text, add_special=False)) == (
            normalizers.NFC().normalize_str(text) if index else text
        )
        assert model.tokenize(text[:9000]) == judge.encode(text[:9000]).ids


def test_gpt2s_older_files_give_the_ids_of_its_tokenizer_json(gpt2, tmp_path):
    folder = save_checkpoint(
        tmp_path / "model", vocab_size=50257, model_type="gpt2", bos_token_id=50256, eos_token_id=50256
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(gpt2 / name, folder)
    assert_same_on_random_texts(ggsmith.convert(folder, tmp_path), Tokenizer.from_file(str(gpt2 / "tokenizer.json")))


def test_control_tokens_stay_text_unless_asked_for(smol, smol_as):
    judge = Tokenizer.from_file(str(smol / "tokenizer.json"))
    judge.encode_special_tokens = True
    assert ggsmith.Model(smol_as("f16")).tokenize("a<|im_end|>", parse_special=False) == judge.encode("a<|im_end|>").ids


@pytest.mark.slow
def test_character_classes_are_those_of_tokenizers():
    assert unicode_tables.TABLE.read_text() == unicode_tables.render()
