import pytest
from gguf import TokenType
from tokenizers import AddedToken, models, normalizers, processors

import ggsmith
from tests.support.checkpoints import (
    END,
    PAD,
    START,
    TURN,
    VOCAB,
    edit_json,
    pieces_tokenizer,
    split_by,
    train_sentencepiece,
    train_tokenizer,
)
from tests.support.files import metadata_of
from tests.support.judges import source_ids, stock_ids


def converted(folder, tokenizer=None):
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    return ggsmith.convert(folder, folder.parent, type="f16", force=True)


def assert_ids_agree(folder, file, text):
    assert ggsmith.Model(file).tokenize(text) == stock_ids(file, text) == source_ids(folder, text)


def test_added_tokens_are_matched_and_spare_rows_get_unique_padding(checkpoint):
    tokenizer = train_tokenizer()
    tokenizer.add_tokens(["keeper", "keepers", "two words", "é", "[PAD440]"])
    file = converted(checkpoint, tokenizer)
    assert_ids_agree(checkpoint, file, "keepers<|end|> bookkeeper, two words [PAD441] [PAD440] café")
    metadata = metadata_of(file)
    assert len(set(metadata["tokenizer.ggml.tokens"])) == VOCAB
    kinds = metadata["tokenizer.ggml.token_type"]
    assert [kinds[i] for i in (END, 100, tokenizer.token_to_id("two words"), VOCAB - 1)] == [
        TokenType.CONTROL,
        TokenType.NORMAL,
        TokenType.USER_DEFINED,
        TokenType.UNUSED,
    ]
    assert ggsmith.Model(file).tokenize("韩") == source_ids(checkpoint, "韩")  # its first byte is spelled é


@pytest.mark.parametrize("single", ["<|start|> $A", "$A <|end|>", "<|turn|> $A <|end|>"])
def test_post_processor_decides_what_wraps_a_text(checkpoint, single):
    tokenizer, specials = train_tokenizer(), [("<|start|>", START), ("<|end|>", END), ("<|turn|>", TURN)]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(single, special_tokens=specials)]
    )
    file = converted(checkpoint, tokenizer)
    assert ggsmith.Model(file).tokenize("storms") == source_ids(checkpoint, "storms")
    if not single.startswith("$A"):  # llama-tokenize adds an EOS only where it adds a BOS
        assert stock_ids(file, "storms") == source_ids(checkpoint, "storms")
    assert not {START, END, TURN} & set(ggsmith.Model(file).tokenize("storms", add_special=False))


def test_every_end_token_is_kept(checkpoint, caplog):
    edit_json(checkpoint / "generation_config.json", eos_token_id=[TURN, PAD, 50])
    metadata = metadata_of(converted(checkpoint))
    assert [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")] == [END, TURN, PAD]
    assert metadata["tokenizer.ggml.eos_token_ids"] == [END, TURN, PAD, 50]
    assert "may not stop at [50]" in caplog.text


def test_an_end_token_marked_as_normal_becomes_a_control_token(checkpoint):
    edit_json(checkpoint / "tokenizer.json", lambda content: content["added_tokens"][END].update(special=False))
    assert metadata_of(converted(checkpoint))["tokenizer.ggml.token_type"][END] == TokenType.CONTROL


def test_merges_as_strings_equal_merges_as_pairs(checkpoint, tiny_as):
    edit_json(
        checkpoint / "tokenizer.json", lambda t: t["model"].update(merges=list(map(" ".join, t["model"]["merges"])))
    )
    assert converted(checkpoint).read_bytes() == tiny_as("f16").read_bytes()


def test_template_file_wins_and_loses_its_byte_order_mark(checkpoint):
    (checkpoint / "chat_template.jinja").write_bytes("\ufeff«a»\r\nb".encode())
    assert metadata_of(converted(checkpoint))["tokenizer.chat_template"] == "«a»\nb"


def test_default_template_is_taken_from_a_named_list(checkpoint):
    templates = [{"name": "rag", "template": "other"}, {"name": "default", "template": "wanted"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=templates)
    assert metadata_of(converted(checkpoint))["tokenizer.chat_template"] == "wanted"


def test_further_templates_and_a_processors_template_are_found(checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=None)
    (checkpoint / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    assert metadata_of(converted(checkpoint))["tokenizer.chat_template"] == "of the processor"
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (checkpoint / "chat_template.jinja").write_text("plain")
    metadata = metadata_of(converted(checkpoint))
    assert [metadata[f"tokenizer.chat_template{end}"] for end in ("", ".tool_use", "s")] == [
        "plain",
        "tools",
        ["tool_use"],
    ]


def test_a_special_token_past_the_embedding_is_left_out(checkpoint, caplog):
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens([f"<extra{i}>" for i in range(VOCAB + 1 - tokenizer.get_vocab_size())])
    assert len(metadata_of(converted(checkpoint, tokenizer))["tokenizer.ggml.tokens"]) == VOCAB
    assert tokenizer.id_to_token(VOCAB) in caplog.text


def test_added_tokens_that_the_settings_keep_from_another_vocabulary_change_nothing(checkpoint, tiny_as):
    stale = {"0": {"content": "<unk>", "special": True}, "32000": {"content": "<|end|>", "special": True}}
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder=stale)
    assert converted(checkpoint).read_bytes() == tiny_as("f16").read_bytes()
    edit_json(checkpoint / "tokenizer_config.json", chat_template="<unk>")
    with pytest.raises(ggsmith.Error, match=r"tokenizer_config\.json: the chat template writes '<unk>'"):
        converted(checkpoint)


@pytest.fixture
def merges(checkpoint):
    """Of a checkpoint with vocab.json and merges.txt."""
    (checkpoint / "tokenizer.json").unlink()
    train_tokenizer().model.save(str(checkpoint))
    return checkpoint / "merges.txt"


@pytest.mark.parametrize(
    ("text", "fault"),
    [("", " is empty: line 1"), ("#version: 0.2\n", " is empty: line 2"), ("#version: 0.2\n\nzz", ", line 3: .*'zz'")],
)
def test_an_empty_or_broken_merges_txt_is_refused_with_its_line(checkpoint, merges, text, fault):
    merges.write_text(text)
    with pytest.raises(ggsmith.Error, match=rf"merges\.txt{fault}"):
        converted(checkpoint)


def test_spaces_at_the_ends_of_merges_change_nothing(checkpoint, merges):
    want = converted(checkpoint).read_bytes()
    merges.write_text(merges.read_text().replace("\n", " \r\n"))
    assert converted(checkpoint).read_bytes() == want


def test_a_merges_txt_that_is_cut_short_gets_a_warning(checkpoint, merges, caplog):
    converted(checkpoint)
    assert not caplog.text
    merges.write_text("\n".join(merges.read_text().split("\n")[:40]))
    converted(checkpoint)
    assert "merges.txt ends at line 40" in caplog.text


def test_phi3s_tokens_take_the_spaces_after_them_in_both_engines(checkpoint):
    pieces = train_sentencepiece(
        unk_piece="<unk>", bos_piece="<s>", eos_piece="</s>", control_symbols=["<|endoftext|>"]
    )
    tokenizer = pieces_tokenizer(pieces)
    tokenizer.add_special_tokens([AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>", "<|end|>")])
    assert_ids_agree(checkpoint, converted(checkpoint, tokenizer), "<|user|>\nstorms<|end|>\n count")


@pytest.mark.parametrize(
    "options", [{"byte_fallback": False}, {"remove_extra_whitespaces": True}, {"model_type": "char"}], ids=str
)
def test_a_tokenizer_model_that_would_give_other_ids_is_refused(checkpoint, options):
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "tokenizer.model").write_bytes(train_sentencepiece(hard_vocab_limit=False, **options))
    with pytest.raises(ggsmith.Error, match=rf"tokenizer\.model.*{next(iter(options))}"):
        converted(checkpoint)


def test_two_tokens_before_a_text_as_in_glm4(checkpoint, caplog):
    tokenizer, tokens = train_tokenizer(), [("<|start|>", START), ("<|turn|>", TURN)]
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> <|turn|> $A", special_tokens=tokens)
    assert ggsmith.Model(converted(checkpoint, tokenizer)).tokenize("a") == tokenizer.encode("a").ids
    assert "llama.cpp adds only the first" in caplog.text


TWO_SUFFIXES = processors.TemplateProcessing("$A <|start|> <|start|>", special_tokens=[("<|start|>", START)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: setattr(t, "pre_tokenizer", split_by(r"\w+|\W")), r"pre-tokenizer \\w\+"),
        (lambda t: setattr(t.pre_tokenizer, "add_prefix_space", True), "add_prefix_space"),
        (lambda t: setattr(t, "normalizer", normalizers.Lowercase()), "normalizer Lowercase"),
        (lambda t: setattr(t, "post_processor", TWO_SUFFIXES), "post_processor"),
        (lambda t: setattr(t, "model", models.Unigram([("a", 0.0)], 0, False)), "Unigram"),
        (lambda t: setattr(t, "model", models.BPE(t.get_vocab(), [], ignore_merges=True)), "ignore_merges"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(checkpoint, change, cause):
    change(tokenizer := train_tokenizer())
    with pytest.raises(ggsmith.Error, match=rf"tokenizer\.json.*{cause}"):
        converted(checkpoint, tokenizer)
