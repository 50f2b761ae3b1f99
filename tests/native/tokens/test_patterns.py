"""The table of pre-tokenizers and the matcher behind it, judged by `tokenizers`."""

import functools
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers

import ggsmith
from ggsmith._convert.gguf.writer import entries_of, header_of
from ggsmith._convert.tokens.splitters import patterns_of, splitters
from tests.support.checkpoints import QWEN2_PATTERN, split_by, train_tokenizer
from tests.support.files import metadata_of
from tests.support.judges import stock_ids
from tests.support.marks import slow
from tests.support.vocabularies import assert_same_ids, odd_texts, training_texts, vocabulary_file

POSSESSIVE = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
TO_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@functools.cache
def _crossing_json():
    return train_tokenizer(training_texts(), 1500, TO_BYTES).to_str()


def crossing_tokenizer(*patterns):
    """Trained on unsplit text, its merges cross every kind of boundary, so a misplaced cut changes the ids."""
    judge = Tokenizer.from_str(_crossing_json())
    digits = pre_tokenizers.Digits(individual_digits=True)
    steps = [digits if each == r"\p{Numeric}" else pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    judge.pre_tokenizer = pre_tokenizers.Sequence([*steps, TO_BYTES])
    return judge


@pytest.fixture(scope="module")
def with_keys(tmp_path_factory):
    """Gives a file with the crossing vocabulary and some keys changed."""
    folder = tmp_path_factory.mktemp("patterns")
    metadata = metadata_of(vocabulary_file(folder, crossing_tokenizer(QWEN2_PATTERN)))
    metadata = {key: value for key, value in metadata.items() if not key.startswith("GGUF.")}

    def write(changes):
        (file := folder / "changed.gguf").unlink(missing_ok=True)
        file.write_bytes(header_of(entries_of(metadata | {f"tokenizer.{k}": v for k, v in changes.items()}), []))
        return file

    return write


def test_every_row_converts_and_equals_tokenizers(tmp_path, caplog):
    for index, row in enumerate(row for row in splitters() if row.patterns and row.names != ("default",)):
        caplog.clear()
        judge = crossing_tokenizer(*row.patterns)
        judge.model.ignore_merges = row.whole_words
        model = ggsmith.Model(vocabulary_file(tmp_path / str(index), judge))
        assert_same_ids(model, judge, [*odd_texts(2, 150), " " * 1100 + "a"])
        assert row.is_recent or "later llama.cpp" not in caplog.text


@pytest.mark.slow
def test_a_row_is_recent_if_stock_llama_cpp_does_not_know_its_first_name(with_keys):
    for row in (row for row in splitters() if row.patterns):
        file = with_keys({"ggml.pre": row.names[0]})
        if row.is_recent:
            with pytest.raises(AssertionError):
                stock_ids(file, "a")
        else:
            assert stock_ids(file, "a") == ggsmith.Model(file).tokenize("a")


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("qwen2", [POSSESSIVE]),
        ("qwen2", [QWEN2_PATTERN.replace(r"\r\n", "\r\n").replace(r"|\p{N}|", r"|\p{N}{1}|")]),
        ("bloom", [r" ?[^(\s|[.,!?…。，、।۔،])]+"]),
        ("tiny_aya", [r"\d{1,3}(?=(?:\d{3})*\b)", *patterns_of("gpt-4o")]),
        ("smollm", [r"\p{N}", patterns_of("gpt-2")[0].removesuffix(r"|\s+")]),
    ],
)
def test_other_spellings_get_the_name_and_keep_their_ids(tmp_path, name, patterns):
    file = vocabulary_file(tmp_path, judge := crossing_tokenizer(*patterns))
    assert metadata_of(file)["tokenizer.ggml.pre"] == name
    assert_same_ids(ggsmith.Model(file), judge, odd_texts(2, 400))


def test_a_split_that_would_remove_text_is_refused(tmp_path):
    judge = crossing_tokenizer()
    kept = pre_tokenizers.Split(Regex(patterns_of("bloom")[0]), "removed", invert=True)
    judge.pre_tokenizer = pre_tokenizers.Sequence([kept, TO_BYTES])
    with pytest.raises(ggsmith.Error, match=r"pre-tokenizer.*Removed"):
        vocabulary_file(tmp_path, judge)


def random_pattern(generator, depth=0):
    """Every repeat takes a character, since libraries differ in what an empty one means."""

    def part():
        if depth < 2 and generator.random() < 0.3:
            opening, inner = generator.choice(["(", "(?:", "(?=", "(?!"]), random_pattern(generator, depth + 1)
            return f"{opening}{inner})" + ("" if opening[-1] in "=!" else generator.choice(["", "?", "*", "{2}"]))
        return generator.choice(sets) + generator.choice(["", "", "?", "*", "+", "{1,3}", "{2,}", "?+", "++", "*+"])

    def alternative():
        parts = [generator.choice(sets), *(part() for _ in range(generator.randrange(3)))]
        return "".join(generator.sample(parts, len(parts)))

    sets = ["a", "t", " ", r"\s", r"\S", r"\d", r"\w", r"\p{L}", r"[^\p{Lu}\n]", "[e-t1]", r"[\p{L}&&[^\p{Han}]]"]
    return "|".join(alternative() for _ in range(generator.randint(1, 3)))


@pytest.mark.parametrize("count", [25, slow(300)])
def test_random_patterns_match_as_in_tokenizers(with_keys, count):
    generator, judge = random.Random(count), crossing_tokenizer()
    for pattern in (random_pattern(generator) for _ in range(count)):
        judge.pre_tokenizer = split_by(pattern)
        with ggsmith.Model(with_keys({"ggsmith.patterns": [pattern]})) as model:
            for text in (text[:10] for text in odd_texts(2, 80)):  # the judge can take exponential time
                assert model.tokenize(text) == judge.encode(text).ids, (pattern, text)


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "a{2,1}", "a+?", r"\p{Thai}", "(?<=a)", "a.", "(a{999}){999}"])
def test_a_pattern_that_the_matcher_does_not_read_is_refused(with_keys, pattern):
    with pytest.raises(ggsmith.Error, match=r"changed\.gguf: the pre-tokenizer's pattern .* is not supported"):
        ggsmith.Model(with_keys({"ggsmith.patterns": [pattern]}))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unit"), [("tiny_aya", "1"), ("deepseek-llm", " "), ("exaone-moe", "a ")])
def test_a_megabyte_that_backtracking_would_read_again_and_again(with_keys, name, unit):
    """Quadratic time would outlast any run of the tests."""
    model, text = ggsmith.Model(with_keys({"ggml.pre": name})), unit * (1_000_000 // len(unit)) + "x"
    ids = model.tokenize(text)
    assert sum(len(model.detokenize([id_])) * count for id_, count in Counter(ids).items()) == len(text)


def test_the_manual_lists_the_names_of_the_table():
    page = (Path(__file__).parents[3] / "docs/tokenizers.md").read_text()
    table = page[page.index("| Pre-tokenizer (splitter)") :].split("\n\n")[0]
    assert sorted(re.findall("`(.*?)`", table)) == sorted({name for row in splitters() for name in row.names})
