"""Where a reply ends, whatever the configs say."""

import shutil

import pytest
import torch
import transformers
from tokenizers import AddedToken

import ggsmith
from tests.support.checkpoints import END, START, TURN, VOCAB, edit_json, edit_weights, save_checkpoint, train_tokenizer
from tests.support.files import metadata_of, rewrite
from tests.support.servers import serving
from tests.support.stock_server import stock_greedy_reply

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = ggsmith.Sampling(temperature=0)
ENDS = "tokenizer.ggml.eos_token_ids"


def turns(body):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"


CLOSED = turns("{{ m.role }}: {{ m.content }}<|turn|>\n")


def convert(folder):
    return ggsmith.convert(folder, folder.parent, type="f32", force=True)


def set_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)


def make_it_say(folder, first, then):
    """The model follows any token with `first`, and that one with `then`."""

    def change(weights):
        for name, tensor in weights.items():
            tensor.fill_(float("norm" in name))
        embedding, output = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embedding[:, 0] = 1
        embedding[first] = torch.eye(embedding.shape[1])[1]
        output[first, 0] = output[then, 1] = 1

    edit_weights(folder, change)


@pytest.fixture
def tuned(checkpoint):
    """It says "a" and closes its turn, again and again. Its configs name only <|end|>."""
    set_template(checkpoint, CLOSED)
    make_it_say(checkpoint, train_tokenizer().token_to_id("a"), TURN)
    return checkpoint


def reply_of(file, **options):
    model = ggsmith.Model(file)
    return model.generate(model.chat_prompt(HELLO), max_tokens=6, sampling=GREEDY, **options)


def stock_reply_of(file):
    return stock_greedy_reply("x", 6, "-m", file)


def without_turn_end(file):
    return rewrite(file, file.with_name("older.gguf"), {ENDS: [END], "tokenizer.ggml.eot_token_id": None})


def test_convert_warns_and_both_engines_stop_where_the_template_closes_a_turn(tuned, caplog):
    file = convert(tuned)
    assert f"closes a reply with '<|turn|>' ({TURN})" in caplog.text
    assert reply_of(file) == stock_reply_of(file) == "a"
    assert stock_reply_of(without_turn_end(file)) == "aaa"


def test_a_file_that_does_not_list_the_token_stops_there_too(tuned):
    older = without_turn_end(convert(tuned))
    assert reply_of(older) == reply_of(older, grammar='root ::= "a"+') == "a"
    report = ggsmith.verify(tuned, older, logits=False)
    assert report["faults"] == [] and "closes a reply with '<|turn|>'" in report["notes"][0]
    assert reply_of(rewrite(older, older.with_name("other.gguf"), {"tokenizer.chat_template": turns("x")})) == "aaa"


@pytest.mark.slow
def test_the_server_stops_there_too(tuned):
    with serving("-m", without_turn_end(convert(tuned))) as server:
        (choice,) = server.chat(*HELLO, max_tokens=6).choices
    assert (choice.message.content, choice.finish_reason) == ("a", "stop")


@pytest.mark.parametrize(
    ("body", "closing"),
    [
        ("{{ m.content }} <|turn|>", "<|turn|>"),
        ("{{ m.content }}<|turn|>\n{% if loop.last %}{{ eos_token }}{% endif %}", "<|turn|>"),
        ("{{ '<|turn|>' if m.role == 'user' else '<reply>' }}{{ m.content }}", "<|turn|>"),
        ("{{ m.content }}{{ '<reply>' if m.role == 'user' else '<|turn|>' }}", "<|turn|>"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}<|turn|>", "<|turn|>"),
        ("{{ m.content }}<plain>", "<plain>"),
        ("{{ m.content }}{% if m.role == 'assistant' %}<plain>{% endif %}{{ eos_token }}", None),
        ("{{ m.content }}{{ eos_token }}<|turn|>", None),
        ("{{ m.content }}\n\n### <|turn|>", None),
        ("{% if m.thinking %}{{ m.thinking }}<|turn|>{% endif %}{{ m.content }}<|turn|>", None),
        ("{{ raise_exception('no') }}", None),
    ],
)
def test_the_closing_token_of_each_style_of_template(checkpoint, tmp_path, caplog, body, closing):
    tokenizer = train_tokenizer()
    tokenizer.add_tokens([AddedToken("<reply>", special=True), AddedToken("<plain>", special=False), "###"])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    make_it_say(
        checkpoint, tokenizer.token_to_id("a"), tokenizer.token_to_id("<plain>" if "plain" in body else "<|turn|>")
    )
    unaware = shutil.copy(convert(checkpoint), tmp_path / "unaware.gguf")
    set_template(checkpoint, turns(body))
    assert metadata_of(convert(checkpoint))[ENDS] == [END, *([tokenizer.token_to_id(closing)] if closing else [])]
    assert len(caplog.messages) == bool(closing)
    older = rewrite(unaware, tmp_path / "older.gguf", {"tokenizer.chat_template": turns(body)})
    assert (ggsmith.Model(older).generate("x", max_tokens=6, sampling=GREEDY) == "a") == bool(closing)


def test_the_closing_token_is_among_the_three_that_llama_cpp_reads(tuned):
    edit_json(tuned / "generation_config.json", eos_token_id=[END, 0, START])
    assert stock_reply_of(convert(tuned)) == "a"


def test_ids_that_are_left_from_a_larger_vocabulary_change_nothing(tmp_path, caplog):
    defaults = transformers.GPT2Config()
    stale = {"bos_token_id": defaults.bos_token_id, "eos_token_id": defaults.eos_token_id}
    folder = save_checkpoint(tmp_path / "model", model_type="gpt2", **stale)
    edit_json(folder / "tokenizer_config.json", bos_token=None)
    caplog.clear()
    assert metadata_of(ggsmith.convert(folder, tmp_path, type="f16", verify=True))[ENDS] == [END]
    assert not [record for record in caplog.records if record.name == "ggsmith"]
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: eos_token_id is 50256.*below {VOCAB}"):
        convert(folder)


def test_an_ordinary_token_that_ends_a_text_gets_a_warning(checkpoint, caplog):
    edit_json(checkpoint / "generation_config.json", eos_token_id=50)
    assert metadata_of(convert(checkpoint))[ENDS] == [END, 50]
    assert f"ordinary token {train_tokenizer().id_to_token(50)!r}" in caplog.text
