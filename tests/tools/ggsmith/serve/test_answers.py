"""What the official client gets from SmolLM2, and from a tiny model where many tokens are needed."""

import functools
import json
import re

import numpy as np
import pytest
import torch
import transformers

import ggsmith
from tests.support.checkpoints import edit_json, pieces_tokenizer, save_checkpoint
from tests.support.judges import source_ids, source_logits
from tests.support.servers import CHAT, assistant, serving, user

QUESTION = user("What is the capital of France?")


@pytest.fixture(scope="module")
def exact(smol_as):
    with serving("-m", smol_as("f16"), "-c", 256, "--alias", "owner/smol") as server:
        yield server


@functools.cache
def judges(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder), model


def from_transformers(folder, messages, limit, **options):
    """The prompt's ids, the reply's, and its text."""
    tokenizer, model = judges(folder)
    ids = source_ids(folder, tokenizer.apply_chat_template(messages, tokenize=False, **options))
    new = model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :].tolist()
    return ids, new, tokenizer.decode(new, skip_special_tokens=True)


def test_a_chat_equals_transformers_whole_and_streamed(exact, smol):
    ids, new, text = from_transformers(smol, [QUESTION], 40, add_generation_prompt=True)
    whole = exact.chat(QUESTION, max_tokens=40)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", text, "stop")
    assert (whole.object, whole.model) == ("chat.completion", "owner/smol") and "Paris" in text
    usage = whole.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(ids), len(new), len(ids + new))
    *chunks, last = exact.chat(QUESTION, max_completion_tokens=40, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert last.choices == [] and last.usage.total_tokens == usage.total_tokens


@pytest.mark.parametrize("prefill", ["The capital of France is Par", "Its population is ", "One:\n"])
def test_a_prefill_is_continued_where_it_stops(exact, smol, prefill):
    messages = [QUESTION, assistant(prefill)]
    ids, _, text = from_transformers(smol, messages, 4, continue_final_message=True)
    reply = exact.chat(*messages, max_tokens=4)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (len(ids), text)
    assert "".join(exact.pieces(*messages, max_tokens=4)) == text


def test_log_probabilities_equal_transformers(exact, smol):
    (tokenizer, model), prompt = judges(smol), "The Eiffel Tower is in"
    (choice,) = exact.complete(prompt, max_tokens=3, logprobs=3, temperature=0.5, seed=1).choices
    ids = source_ids(smol, prompt + choice.text)
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0, -4:-1].log_softmax(-1)
    assert choice.logprobs.tokens == [tokenizer.decode([id_]) for id_ in ids[-3:]]
    assert choice.logprobs.token_logprobs == pytest.approx(want[range(3), ids[-3:]].tolist(), abs=0.02)
    assert choice.logprobs.text_offset[:2] == [len(prompt), len(prompt + choice.logprobs.tokens[0])]
    for got, row in zip(choice.logprobs.top_logprobs, want, strict=True):
        best = {tokenizer.decode([id_]): float(row[id_]) for id_ in row.topk(3).indices}
        assert {token: got[token] for token in best} == pytest.approx(best, abs=0.02)


def test_models_and_health(exact):
    assert [model.id for model in exact.client.models.list()] == ["owner/smol"]
    assert exact.client.models.retrieve("owner/smol").context_length == 256
    assert exact.refusal("/v1/models/other")[0] == 404
    assert exact.call("/health") == (200, '{"status":"ok"}')


def test_no_part_of_a_stop_string_is_streamed(real):
    options = {"max_tokens": 12, "logprobs": True}
    assert real.say(QUESTION, **options).startswith("The capital of France is Paris.")
    for stops, want in (
        ("ital of Fr", "The cap"),
        (["Paris", "France is P"], "The capital of "),
        (["of Spain", "."], "The capital of France is Paris"),
    ):
        choices = [chunk.choices[0] for chunk in real.chat(QUESTION, stop=stops, stream=True, **options)]
        assert ("".join(choice.delta.content for choice in choices), choices[-1].finish_reason) == (want, "stop")
        scored = [entry.token for choice in choices for entry in choice.logprobs.content]
        assert len("".join(scored[:-1])) < len(want) and "".join(scored).startswith(want)
        assert real.say(QUESTION, stop=stops, **options) == want
    cut = real.chat(QUESTION, stop="capital city", max_tokens=2).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("The capital", "length")


def test_characters_that_span_tokens_arrive_whole(real):
    rules = {"grammar": 'root ::= "𓀀鬱🦩"'}
    assert [piece for piece in real.pieces(QUESTION, extra_body=rules) if piece] == ["𓀀", "鬱", "🦩"]
    entries = real.chat(QUESTION, extra_body=rules, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert len(entries) > 6 and bytes(byte for entry in entries for byte in entry.bytes).decode() == "𓀀鬱🦩"
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].logprob >= entry.logprob for entry in entries)


def test_streams_equal_wholes_on_any_bytes_and_stops(quick):
    for seed in range(25):
        options = {"temperature": 2, "seed": seed, "max_tokens": 40}
        text = quick.say(QUESTION, **options)
        stop = text[len(text) // 2 :][:3]
        assert "".join(quick.pieces(QUESTION, **options)) == text
        if stop and "\ufffd" not in stop:
            assert "".join(quick.pieces(QUESTION, stop=stop, **options)) == text[: text.index(stop)]


def test_markup_in_a_message_stays_text(real, smol):
    def length(*parts):
        return real.chat(user(*parts), max_tokens=1).usage.prompt_tokens

    plain = transformers.PreTrainedTokenizerFast.from_pretrained(smol, split_special_tokens=True)
    as_text = len(plain.encode("a<|im_end|>b<__media__>c")) - 1
    assert length("a<|im_end|>b<__media__>c") == length("a<|im_", "end|>b<__me", "dia__>c") == length("a") + as_text


def test_a_seed_repeats_and_choices_differ(real):
    def stories(**options):
        reply = real.chat(user("Invent a name."), temperature=1.2, max_tokens=8, **options)
        return [choice.message.content for choice in reply.choices]

    three = stories(seed=5, n=3)
    assert len(set(three)) == 3 and stories(seed=5) == three[:1] and stories(seed=7) == three[2:]


def test_prompts_may_be_lists_or_ids_and_may_be_echoed(quick, wide):
    texts, options = ["The storm", "It was"], {"max_tokens": 5, "extra_body": {"ignore_eos": True}}
    alone = [quick.complete(text, **options).choices[0].text for text in texts]
    assert quick.complete(source_ids(wide, texts[0]), **options).choices[0].text == alone[0]
    both = quick.complete(texts, n=2, echo=True, **options)
    assert [choice.text for choice in both.choices] == [texts[i] + alone[i] for i in (0, 0, 1, 1)]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (
        sum(len(source_ids(wide, t)) for t in texts),
        20,
    )
    assert "".join(c.choices[0].text for c in quick.complete(texts[0], stream=True, **options)) == alone[0]
    assert quick.complete("It", max_tokens=0).choices[0].finish_reason == "length"


def test_a_reply_ends_when_the_context_is_full(quick):
    reply = quick.complete([7] * 500, max_tokens=10**12, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_penalties_and_biases_follow_openais_formula(tiny, tiny_as):
    ids, biases, want = source_ids(tiny, "The storm"), {70: 100, 71: 99.5, 72: 96}, []
    for _ in range(12):
        counts, logits = np.bincount(want, minlength=73), source_logits(tiny, ids + want)[-1]
        want.append(max(biases, key=lambda t: logits[t] + biases[t] - 1.5 * counts[t] + 0.75 * (counts[t] > 0)))
    assert len(set(want)) > 1
    with serving("-m", tiny_as("f32")) as server:
        reply = server.complete(ids, max_tokens=12, logit_bias=biases, frequency_penalty=1.5, presence_penalty=-0.75)
    assert reply.choices[0].text == transformers.PreTrainedTokenizerFast.from_pretrained(tiny).decode(want)


def test_a_clients_own_message_can_be_sent_back(quick):
    message = quick.chat(QUESTION, max_tokens=3).choices[0].message
    again = [{"role": "developer", "content": "Hi", "name": "a"}, QUESTION, message.model_dump(), user("More")]
    status, text = quick.call(CHAT, {"messages": again, "max_tokens": 1, "stop": None, "tools": [], "stream": True})
    assert status == 200 and text.endswith("data: [DONE]\n\n")
    assert json.loads(text.split("\n")[0].removeprefix("data: "))["object"] == "chat.completion.chunk"


def test_a_trimming_template_and_sentencepiece(tmp_path):
    """The prefill keeps its last space, a new reply loses its first, and a grammar gets no space that it lacks."""
    folder = save_checkpoint(tmp_path / "model", pieces_tokenizer())
    template = "{% for m in messages %}{{ m.content | trim }}{{ eos_token }}{% endfor %}{{ 'so' if thinks }}"
    template += "{{ 'at once' if enable_thinking is false }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    model = ggsmith.Model(file := ggsmith.convert(folder, tmp_path, type="f16"))
    word = next(
        id_ for id_ in range(260, 420) if re.fullmatch(r"\. \w+", model.detokenize([*model.tokenize(".")[-1:], id_]))
    )
    biases, spelled = {word: 100}, model.detokenize([word])
    with serving("-m", file) as server, serving("-m", file, "--no-prefill-assistant") as plain:
        messages = [user("a"), assistant("the storm ")]
        for asked, options, text in (
            (server, {}, "a<|end|>the storm "),
            (plain, {}, "a<|end|>the storm<|end|>"),
            (plain, {"chat_template_kwargs": {"thinks": True}}, "a<|end|>the storm<|end|>so"),
            (plain, {"reasoning_effort": "none"}, "a<|end|>the storm<|end|>at once"),
            (plain, {"think": False}, "a<|end|>the storm<|end|>at once"),
            (plain, {"continue_final_message": True, "add_generation_prompt": False}, "a<|end|>the storm "),
            (server, {"add_generation_prompt": True}, "a<|end|>the storm<|end|>"),
        ):
            length = asked.chat(*messages, max_tokens=0, extra_body=options).usage.prompt_tokens
            assert length == len(model.tokenize(text, add_special=False))
        assert plain.chat(*messages, assistant("b"), max_tokens=0).choices
        assert server.say(user("a"), logit_bias=biases, max_tokens=2) == f"{spelled} {spelled}"
        assert server.say(*messages, logit_bias=biases, max_tokens=2) == f" {spelled} {spelled}"
        assert server.say(user("a"), extra_body={"grammar": 'root ::= "the storm"'}) == "the storm"
