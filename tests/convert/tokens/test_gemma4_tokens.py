"""The gemma4 tokenizer model, with Gemma 4's markers and end tokens."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer, processors

import ggsmith
from ggsmith._convert import texts
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import (
    END,
    PROSE,
    START,
    edit_json,
    pieces_tokenizer,
    save_checkpoint,
    train_sentencepiece,
)
from tests.support.families import EVERY_FEATURE
from tests.support.files import metadata_of, rewrite
from tests.support.judges import source_ids, stock_ids

MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
TURNS = ["<|turn>", "<turn|>"]
TEXT = f"<|turn>model\n\n\n{PROSE}{' a'.join(MARKERS)}  <turn|>\n"


def with_newline_merge(left):
    content = json.loads(pieces_tokenizer(train_sentencepiece(PROSE.splitlines()), "gemma").to_str())
    for token in ("\n", f"{left}\n"):
        content["model"]["vocab"].setdefault(token, len(content["model"]["vocab"]))
    content["model"]["merges"].insert(0, [left, "\n"])
    return Tokenizer.from_str(json.dumps(content))


def convert(folder, tokenizer):
    tokenizer.add_special_tokens([*TURNS, *MARKERS])
    save_checkpoint(folder, tokenizer, model_type="gemma4_text", **EVERY_FEATURE["gemma4_text"])
    ends = [END, *map(tokenizer.token_to_id, ("<turn|>", "<|tool_response>"))]
    edit_json(folder / "generation_config.json", eos_token_id=ends)
    return ggsmith.convert(folder, folder / "m.gguf", type="f32")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("gemma4"), with_newline_merge("\n"))


def test_both_engines_give_the_ids_of_tokenizers(file):
    assert metadata_of(file)["tokenizer.ggml.model"] == "gemma4"
    assert ggsmith.Model(file).tokenize(TEXT) == stock_ids(file, TEXT) == source_ids(file.parent, TEXT)


def test_the_markers_are_user_defined_so_that_a_reply_shows_them(file):
    keys = metadata_of(file)
    kinds = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert [kinds[text] for text in MARKERS + TURNS] == [TokenType.USER_DEFINED] * 7 + [TokenType.CONTROL] * 2


@pytest.mark.parametrize("pieces", [["a<|channel>b"], ["a<|chan", "nel>b"]], ids=str)
def test_a_marker_is_a_token_in_an_assistants_message_and_text_in_a_users(file, pieces):
    model, parts = ggsmith.Model(file), [{"type": "text", "text": text} for text in pieces]
    (marker,) = model.tokenize("<|channel>", add_special=False)
    for role in ("user", "assistant"):
        ids = model.chat_prompt([{"role": role, "content": parts}, {"role": "user", "content": "c"}])
        assert "a<|channel>b" in model.detokenize(ids) and (marker in ids) == (role == "assistant")


def test_a_file_that_lists_one_end_token_ends_at_all_three(file, tmp_path):
    """llama.cpp's converter writes such files, and llama.cpp knows the others by their text."""
    unlisted = {f"tokenizer.ggml.{name}": None for name in ("eos_token_ids", "eot_token_id", "eom_token_id")}
    foreign = rewrite(file, tmp_path / "foreign.gguf", unlisted)
    with LoadedModel(foreign) as model:
        ends = [model.detokenize([id_]) for id_ in range(model.vocab_size) if model.handle.is_end(id_)]
    assert ends == ["<|end|>", "<turn|>", "<|tool_response>"]
    assert ggsmith.verify(file.parent, foreign, logits=False)["faults"] == []


@pytest.mark.parametrize("make", [pieces_tokenizer, lambda: with_newline_merge(".")], ids=["prefix", "line break"])
def test_a_tokenizer_that_this_model_cannot_express_stays_sentencepiece(tmp_path, make):
    file = convert(tmp_path, make())
    assert metadata_of(file)["tokenizer.ggml.model"] == "llama"
    assert stock_ids(file, PROSE) == source_ids(tmp_path, PROSE)


def test_without_a_bos_prompts_follow_the_source_and_texts_to_measure_get_one(tmp_path, caplog):
    """The published chat models leave it to their template."""
    tokenizer = with_newline_merge("\n")
    tokenizer.post_processor = processors.TemplateProcessing("$A")
    file = convert(tmp_path, tokenizer)
    assert "llama.cpp adds one whatever add_bos_token says" in caplog.text
    (text := tmp_path / "text.txt").write_text("storms by 1987")
    want = source_ids(tmp_path, "storms by 1987")
    with LoadedModel(file) as model:
        assert model.tokenize("storms by 1987") == want
        assert (
            texts.first_chunks(model, text, len(want) + 1, 1) == [stock_ids(file, "storms by 1987")] == [[START, *want]]
        )
    foreign = rewrite(file, tmp_path / "foreign.gguf", {"tokenizer.ggml.add_bos_token": True})
    report = ggsmith.verify(tmp_path, foreign, logits=False)
    assert not report["faults"] and "add_bos_token" in report["notes"][0]
