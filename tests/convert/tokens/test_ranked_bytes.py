"""tiktoken.model and tekken.json, judged by the tokenizer that they were made from."""

import base64
import json

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

import ggsmith
from tests.support.checkpoints import PROSE, save_checkpoint, split_by, train_tokenizer
from tests.support.files import metadata_of
from tests.support.judges import stock_ids
from tests.support.vocabularies import odd_texts, training_texts, vocabulary_file


def by_case(but, after):
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    return [rf"[^\r\n\p{{L}}\p{{N}}]?{word}{after}" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]


SPACES = [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
KIMI = [r"[\p{Han}]+", *by_case(r"&&[^\p{Han}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"), r"\p{N}{1,3}"]
KIMI += [r" ?[^\s\p{L}\p{N}]+[\r\n]*", *SPACES]
TEKKEN = [*by_case("", ""), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", *SPACES]
SPECIALS, SIZE = 4, 900  # of `train_tokenizer`, whose special tokens come first
SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "eos_token": "[EOS]",
    "added_tokens_decoder": {str(SIZE - SPECIALS + 1): {"content": "[EOS]", "special": True}},
}


def trained(alternatives):
    """A tokenizer, and its tokens in base64 by rank."""
    judge = train_tokenizer(training_texts(), SIZE, split_by("|".join(alternatives)))
    bytes_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = [bytes(map(bytes_of.get, judge.id_to_token(id_))) for id_ in range(SPECIALS, SIZE)]
    return judge, [base64.b64encode(token).decode() for token in tokens]


@pytest.fixture
def kimi(tmp_path):
    judge, tokens = trained(KIMI)
    (tmp_path / "tiktoken.model").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit\n" + "\n".join(f'r"""{each}""",' for each in KIMI))
    return judge


def test_kimis_file_gives_the_ids_of_its_ranks(kimi, tmp_path):
    model = ggsmith.Model(file := vocabulary_file(tmp_path, rows=SIZE + 256, **SETTINGS))
    assert metadata_of(file)["tokenizer.ggml.pre"] == "kimi-k2"
    for text in odd_texts(1, 500):
        assert model.tokenize(text) == [id_ - SPECIALS for id_ in kimi.encode(text).ids], ascii(text)
    ranks = SIZE - SPECIALS
    assert model.tokenize(f"[EOS]<|reserved_token_{ranks + 2}|>") == [ranks + 1, ranks + 2]
    assert stock_ids(file, f"{PROSE}你你[EOS]") == model.tokenize(f"{PROSE}你你[EOS]")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tiktoken.model", lambda text: text[:-9], "line 896"),
        ("tiktoken.model", lambda text: text[: text.index(" 500\n") + 5], "has 501 tokens"),
        ("tokenization_kimi.py", lambda text: text.replace("{1,3}", ""), "another pattern"),
    ],
)
def test_kimis_files_are_refused_when_cut_or_changed(kimi, tmp_path, name, change, cause):
    (tmp_path / name).write_text(change((tmp_path / name).read_text()))
    with pytest.raises(ggsmith.Error, match=rf"{name}.*{cause}"):
        vocabulary_file(tmp_path, rows=SIZE + 256, **SETTINGS)


@pytest.mark.slow
def test_a_checkpoint_with_kimis_files_converts_and_verifies(kimi, tmp_path):
    (save_checkpoint(tmp_path, vocab_size=SIZE + 256, bos_token_id=None, eos_token_id=None) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    assert ggsmith.verify(tmp_path, ggsmith.convert(tmp_path, tmp_path / "out.gguf", type="f32"))["faults"] == []


def test_tekken_json_gives_the_ids_of_its_ranks(tmp_path):
    judge, tokens = trained(TEKKEN)
    content = {
        "config": {"pattern": "|".join(TEKKEN), "default_vocab_size": SIZE, "default_num_special_tokens": SPECIALS},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate([*tokens, "dW51c2Vk"])],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    model = ggsmith.Model(file := vocabulary_file(tmp_path, rows=SIZE))
    for text in (text for text in odd_texts(1, 500) if "<s>" not in text and "<unk>" not in text):
        assert model.tokenize(text) == [1, *judge.encode(text).ids], ascii(text)
    assert stock_ids(file, f"{PROSE}<SPECIAL_3></s>") == [1, *judge.encode(PROSE).ids, 3, 2]
