"""WordPiece, judged by `tokenizers`, by transformers and by stock llama.cpp."""

import itertools
import json

import pytest
import transformers
from tokenizers import AddedToken, pre_tokenizers

import ggsmith
from tests.support.checkpoints import PROSE, edit_json, save_checkpoint
from tests.support.files import metadata_of, rewrite
from tests.support.judges import stock_ids
from tests.support.vocabularies import assert_same_ids, odd_texts, vocabulary_file, wordpiece_tokenizer


def test_every_form_of_the_normalizer_equals_tokenizers(tmp_path, caplog):
    both = (True, False)
    for clean, chinese, accents, lowercase in itertools.product(both, both, (*both, None), both):
        caplog.clear()
        options = {"clean_text": clean, "handle_chinese_chars": chinese, "strip_accents": accents}
        judge = wordpiece_tokenizer(lowercase=lowercase, **options)
        with ggsmith.Model(vocabulary_file(tmp_path, judge)) as model:
            assert_same_ids(model, judge, odd_texts(1, 120))
        assert ("llama.cpp" in caplog.text) != (clean and chinese and lowercase and accents is not False)


def test_stock_llama_cpp_gets_the_same_ids(tmp_path):
    judge, text = wordpiece_tokenizer(), f"{PROSE} [MASK] Élan 你你 \u2603"
    file = vocabulary_file(tmp_path, judge, mask_token="[MASK]")
    assert_same_ids(model := ggsmith.Model(file), judge, [text])
    assert stock_ids(file, text) == model.tokenize(text)
    assert model.detokenize(model.tokenize("The things", add_special=False)) == "the things"
    assert [metadata_of(file)[f"tokenizer.ggml.{role}_token_id"] for role in ("cls", "seperator", "mask")] == [2, 3, 4]


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_file_with_only_llama_cpps_keys_gives_the_same_ids(tmp_path, lowercase):
    file = vocabulary_file(tmp_path, judge := wordpiece_tokenizer(lowercase=lowercase))
    changes = {key: None for key in metadata_of(file) if "ggsmith" in key or "bos" in key or "eos" in key}
    assert_same_ids(ggsmith.Model(rewrite(file, tmp_path / "other.gguf", changes)), judge, odd_texts(1, 120))


def test_added_tokens_and_the_longest_word_equal_tokenizers(tmp_path):
    judge = wordpiece_tokenizer()
    judge.model.max_input_chars_per_word = 7
    judge.add_tokens(["ÉZ", "ing", AddedToken("the", single_word=True), AddedToken("aaas", normalized=False)])
    assert_same_ids(ggsmith.Model(vocabulary_file(tmp_path, judge)), judge, ["ez AAAS aaas", *odd_texts(1, 500)])


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False, "strip_accents": True}], ids=str)
def test_vocab_txt_equals_transformers_also_with_a_bom_and_crlf(tmp_path, settings):
    (path,) = wordpiece_tokenizer().model.save(str(tmp_path))
    judge = transformers.BertTokenizer.from_pretrained(tmp_path, **settings)
    lines = (tmp_path / path).read_bytes()
    (tmp_path / path).write_bytes(b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n"))
    model = ggsmith.Model(vocabulary_file(tmp_path, rows=len(judge), **settings))
    for text in odd_texts(1, 120):
        assert model.tokenize(text) == judge.encode(text), ascii(text)


def test_a_megabyte_of_one_word_is_one_unknown_token(tmp_path):
    model = ggsmith.Model(vocabulary_file(tmp_path, wordpiece_tokenizer()))
    assert model.tokenize("a" * 1_000_000) == [2, 1, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t["model"].update(continuing_subword_prefix="@@"), "continuing_subword_prefix"),
        (lambda t: t["model"].update(unk_token="?!"), "unk_token"),
        (lambda t: t["model"]["vocab"].update({"##▁the": 2500}), "means another token"),
        (lambda t: t.update(pre_tokenizer=json.loads(pre_tokenizers.Whitespace().__getstate__())), "Whitespace"),
        (lambda t: t.update(normalizer={"type": "Nmt"}), "normalizer Nmt"),
    ],
)
def test_what_would_give_other_ids_is_refused(tmp_path, change, cause):
    wordpiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer.json", change)
    with pytest.raises(ggsmith.Error, match=rf"tokenizer\.json.*{cause}"):
        vocabulary_file(tmp_path, rows=2600)


@pytest.mark.slow
def test_verify_finds_a_normalizer_that_is_not_the_sources(tmp_path):
    folder = save_checkpoint(tmp_path / "model", wordpiece_tokenizer(lowercase=False), vocab_size=2560)
    file = ggsmith.convert(folder, tmp_path, type="f32")
    assert ggsmith.verify(folder, file)["faults"] == []
    wrong = rewrite(file, tmp_path / "wrong.gguf", {"tokenizer.ggsmith.normalizers": ["lowercase"]})
    assert "the ids of" in str(ggsmith.verify(folder, wrong)["faults"])
