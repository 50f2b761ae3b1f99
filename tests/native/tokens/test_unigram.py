"""Unigram and its normalizers, judged by `tokenizers`, by transformers and by stock llama.cpp."""

import base64
import json

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import ggsmith
from tests.support.checkpoints import PROSE, edit_json
from tests.support.judges import stock_ids
from tests.support.marks import slow
from tests.support.vocabularies import (
    assert_same_ids,
    odd_texts,
    unigram_model,
    unigram_tokenizer,
    vocabulary_file,
)


def test_xlm_robertas_form_equals_tokenizers_in_both_engines(tmp_path, caplog):
    judge, text = unigram_tokenizer(), f" {PROSE}  Ａ™ <mask> \u2603\u2603 "
    assert stock_ids(vocabulary_file(tmp_path / "plain", judge), text) == judge.encode(text).ids
    judge.add_tokens([AddedToken("²Z", normalized=True)])
    assert_same_ids(ggsmith.Model(vocabulary_file(tmp_path, judge)), judge, [text, "2Z", *odd_texts(1, 1500)])
    assert not caplog.text


def test_a_control_token_stays_text_unless_asked_for(tmp_path):
    model = ggsmith.Model(vocabulary_file(tmp_path, unigram_tokenizer()))
    assert 2 not in model.tokenize("a</s> ＜/s＞", add_special=False, parse_special=False)


RUNS = Regex(" {2,}")
FORMS = {
    "spaces kept": ([], {}),
    "no prefix, no split": ([], {"prepend_scheme": "never", "split": False}),
    "merged": ([normalizers.Replace(RUNS, " ")], {}),
    "marked": ([normalizers.Strip(left=False), normalizers.Replace(RUNS, "▁")], {}),
    "NFKC": ([normalizers.NFKC(), normalizers.Strip()], {}),
    "NFKD": ([normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()], {}),
    "NFD": ([normalizers.NFD()], {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_normalizers_with_byte_fallback_equal_tokenizers(tmp_path, form):
    judge, (steps, options) = unigram_tokenizer(byte_fallback=True), FORMS[form]
    judge.normalizer, judge.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Metaspace(**options)
    assert_same_ids(ggsmith.Model(vocabulary_file(tmp_path, judge)), judge, odd_texts(1, 400))


@pytest.mark.slow
def test_every_character_is_normalized_as_tokenizers_does(tmp_path):
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    texts = [" a".join(characters[start : start + 64]) for start in range(0, len(characters), 64)]
    judge = unigram_tokenizer(byte_fallback=True)
    for index, step in enumerate([judge.normalizer, normalizers.NFKC(), normalizers.Sequence(FORMS["NFKD"][0])]):
        judge.normalizer = step
        assert_same_ids(ggsmith.Model(vocabulary_file(tmp_path / str(index), judge)), judge, texts)


def test_scores_with_more_than_32_bits_keep_them(tmp_path):
    judge = Tokenizer(models.Unigram([("<unk>", 0.0), ("▁", -1.0), ("a", -1.0), ("aa", -2.0 - 1e-9)], 0, False))
    judge.pre_tokenizer = pre_tokenizers.Metaspace()
    assert ggsmith.Model(vocabulary_file(tmp_path, judge)).tokenize("aa") == judge.encode("aa").ids == [1, 2, 2]


@pytest.mark.slow
def test_sentencepiece_bpe_model_alone_equals_transformers(tmp_path):
    (tmp_path / "sentencepiece.bpe.model").write_bytes(unigram_model())
    judge = transformers.XLMRobertaTokenizer.from_pretrained(tmp_path)
    model = ggsmith.Model(vocabulary_file(tmp_path, rows=len(judge)))
    for text in odd_texts(1, 200):
        assert model.tokenize(text) == judge.encode(text), ascii(text)


@pytest.mark.slow
def test_a_megabyte_of_one_word_equals_tokenizers(tmp_path):
    judge = unigram_tokenizer()
    assert_same_ids(ggsmith.Model(vocabulary_file(tmp_path, judge)), judge, ["the" * 333_333])


@pytest.mark.parametrize("kept", [slow(3), 1000, slow(-1)])
def test_a_charsmap_that_is_cut_short_is_refused_by_the_converter_and_by_the_engine(tmp_path, kept):
    file = vocabulary_file(tmp_path, judge := unigram_tokenizer())
    charsmap = base64.b64decode(json.loads(judge.to_str())["normalizer"]["precompiled_charsmap"])
    cut = base64.b64encode(charsmap[:kept]).decode()
    edit_json(tmp_path / "tokenizer.json", lambda t: t["normalizer"].update(precompiled_charsmap=cut))
    with pytest.raises(ggsmith.Error, match=r"tokenizer\.json: precompiled_charsmap is cut short"):
        vocabulary_file(tmp_path, rows=1000)
    size, new_size = (len(each).to_bytes(8, "little") for each in (charsmap, charsmap[:kept]))
    file.write_bytes(file.read_bytes().replace(size + charsmap, new_size + charsmap[:kept]) + bytes(32))
    with pytest.raises(ggsmith.Error, match=r"vocabulary\.gguf: tokenizer\.ggml\.precompiled_charsmap is cut short"):
        ggsmith.Model(file)
