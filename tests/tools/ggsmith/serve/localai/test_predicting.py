"""Predict and PredictStream."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ggsmith
from ggsmith._serve.localai.protocol import BUSY, READY, messages
from tests.support import callers
from tests.support.adapters import random_pairs, write_adapter
from tests.support.judges import source_ids
from tests.support.localai import failing
from tests.support.servers import user, wait_until
from tests.support.vision import MARKER, picture

HELLO = {"Messages": [user("Hi")], "UseTokenizerTemplate": True}
ENDLESS = {"Prompt": "The keeper", "IgnoreEOS": True, "Temperature": 1}


@pytest.fixture
def exact(service, tiny_as):
    service.load(tiny_as("f32"), ContextSize=128, CacheTypeKey="f32", CacheTypeValue="f32")
    return service


@pytest.fixture
def wide_model(service, wide_as):
    """The model of the HTTP server `quick`."""
    service.load(wide_as("q4_k_m"), ContextSize=512)
    return service


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def best_score(logits):
    return -np.log(np.exp(logits - logits.max()).sum())


def scores_of(reply):
    return [entry["logprob"] for entry in json.loads(reply.logprobs)["content"]]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reply_equals_that_of_transformers_whole_and_streamed(exact, tiny, is_chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template([user("Hi")], tokenize=False, add_generation_prompt=True)
    ids = source_ids(tiny, prompt)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    new = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
    text, fields = tokenizer.decode(new, skip_special_tokens=True), HELLO if is_chat else {"Prompt": prompt}
    whole, chunks = exact.call("Predict", Tokens=12, **fields), list(exact.call("PredictStream", Tokens=12, **fields))
    assert whole.message.decode() == "".join(chunk.message.decode() for chunk in chunks) == text and len(chunks) > 1
    for reply in (whole, chunks[-1]):
        assert (reply.prompt_tokens, reply.tokens) == (len(ids), len(new)) and reply.timing_token_generation > 0
    assert "".join(delta.content for chunk in chunks for delta in chunk.chat_deltas) == (text if is_chat else "")
    assert list(exact.call("TokenizeString", Prompt=prompt).tokens) == ids
    metrics = exact.call("GetMetrics")
    assert (metrics.prompt_tokens_processed, metrics.tokens_generated) == (2 * len(ids), 2 * len(new))


def test_each_setting_means_what_it_does_over_http(wide_model, quick):
    usual = {"Seed": 3, "Temperature": 1, "Tokens": 24, "IgnoreEOS": True} | HELLO
    plain = wide_model.say(**usual)
    stop = next(each for each in plain[5:] if each.isalpha())
    for fields, body in [
        ({"Seed": 4}, {"seed": 4}),
        ({"Temperature": 0.25}, {"temperature": 0.25}),
        ({"TopK": 3}, {"top_k": 3}),
        ({"TopP": 0.25}, {"top_p": 0.25}),
        ({"MinP": 0.5}, {"min_p": 0.5}),
        ({"Penalty": 0.125, "Repeat": 4}, {"repeat_penalty": 0.125, "repeat_last_n": 4}),
        ({"PresencePenalty": -2}, {"presence_penalty": -2}),
        ({"FrequencyPenalty": -2}, {"frequency_penalty": -2}),
        ({"LogitBias": '{"300": 5}'}, {"logit_bias": {"300": 5}}),
        ({"StopPrompts": [stop]}, {"stop": stop}),
        ({"Grammar": "root ::= [a-c]{9}", "IgnoreEOS": False}, {"grammar": "root ::= [a-c]{9}", "ignore_eos": False}),
    ]:
        body = {"seed": 3, "temperature": 1, "max_tokens": 24, "ignore_eos": True} | body
        assert wide_model.say(**usual | fields) == quick.say(user("Hi"), extra_body=body) != plain, fields


def test_the_bytes_that_localai_sends_are_understood(wide_model, quick):
    """Written by a client that protoc generated from LocalAI's file, with fields that we skip."""
    request = "10071802200528284d0000003f6a027a7ad0010185020000403fd80201e2020a0a047573657212024869a203060a0161120162"
    want = quick.say(user("Hi"), seed=7, max_tokens=5, temperature=0.5, top_p=0.75, extra_body={"top_k": 40}).encode()
    assert wide_model.raw("Predict", bytes.fromhex(request)).startswith(b"\x0a%c%b\x10\x05" % (len(want), want))


def test_adapters_apply_with_their_scales(service, tiny_as, tmp_path):
    file = Path(shutil.copy(tiny_as("f32"), tmp_path))
    one, two = (write_adapter(tmp_path / f"{rank}.gguf", random_pairs(file, rank)) for rank in (2, 4))
    scores = []
    for options, lora in [
        ({}, None),
        ({"LoraAdapter": one.name}, one),
        ({"LoraAdapter": one.name, "LoraScale": 0.5, "LoraAdapters": [str(two)]}, {one: 0.5, two: 1}),
        ({"LoraAdapters": [one.name, two.name], "LoraScales": [0, -2]}, {two: -2}),
    ]:
        service.load(file, **options)
        scores += scores_of(service.call("Predict", Prompt="The keeper", Tokens=1, Logprobs=1))
        with ggsmith.Model(file, lora=lora) as model:
            assert scores[-1] == pytest.approx(best_score(model.eval(model.tokenize("The keeper"))[-1]), abs=1e-4)
    assert np.diff(sorted(scores)).min() > 1e-3


def test_a_tool_loop_has_its_calls_and_reasoning_in_the_deltas(service, tmp_path):
    service.load(ggsmith.convert(callers.save_caller(tmp_path / "caller"), tmp_path / "caller.gguf", type="f32"))
    fields = {"Tools": json.dumps([callers.TIDE]), "UseTokenizerTemplate": True}
    (first,) = service.call("Predict", Messages=[callers.QUESTION], **fields).chat_deltas
    (call,) = first.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("tide", callers.ARGUMENTS)
    assert first.reasoning_content == callers.FIRST_REASONING
    made = [{"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}]
    history = [callers.QUESTION, {"role": "assistant", "tool_calls": json.dumps(made)}]
    history.append({"role": "tool", "tool_call_id": call.id, "content": "12:00"})
    deltas = [each for chunk in service.call("PredictStream", Messages=history, **fields) for each in chunk.chat_deltas]
    assert "".join(delta.reasoning_content for delta in deltas) == callers.SECOND_REASONING
    assert "".join(delta.content for delta in deltas) == callers.ANSWER


def test_a_draft_model_is_loaded_and_changes_no_text(wide_model, wide_as):
    text = wide_model.say(Tokens=16, **ENDLESS)
    wide_model.load(wide_as("q4_k_m"), ContextSize=512, DraftModel=wide_as("q8_0").name, Options=["spec_n_min:2"])
    assert wide_model.say(Tokens=16, **ENDLESS) == text
    assert str(wide_as("q8_0")) in Path(f"/proc/{wide_model.process.pid}/maps").read_text()


def test_pictures_go_to_their_markers_or_before_the_users_last_message(service, vision_model):
    made, images = vision_model("smolvlm"), [picture(60, 40), picture(40, 60, seed=1)]
    service.load(made.text, MMProj=made.mmproj.name)
    pictured = {"Images": list(map(encoded, images)), "Tokens": 1, "Logprobs": 1}
    logits = made.source.answer(f"a {MARKER} b {MARKER} c", images[::-1])[2][-1]
    reply = service.call("Predict", Prompt="a [img-1] b [img-0] c", **pictured)
    assert scores_of(reply) == pytest.approx([best_score(logits)], abs=2e-3)
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "Hi"}]
    with ggsmith.Model(made.text, mmproj=made.mmproj) as model:
        logits = model.eval(model.chat_prompt([{"role": "user", "content": parts}]))[-1]
    assert scores_of(service.call("Predict", **HELLO, **pictured)) == pytest.approx([best_score(logits)], abs=1e-4)
    for fields, words in [
        ({"Prompt": "a [img-0]", "Images": pictured["Images"]}, "1 image markers, but the number of images is 2"),
        ({"Prompt": "[img-0]", "Images": ["/etc/cat.png"]}, "not valid base64"),
        ({"Prompt": "[img-0]", "Images": ["AAAA"]}, "image 0"),
        ({"Prompt": "[img-0]" * 17, "Images": pictured["Images"][:1]}, "the limit is 16"),
    ]:
        with failing("INVALID_ARGUMENT", words):
            service.say(**fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "no tokens"),
        ({"Prompt": "storm " * 200}, "maximum context length is 128 tokens"),
        ({"Prompt": "a", "Temperature": float("nan")}, "temperature"),
        ({"Prompt": "a", "Mirostat": 2}, "mirostat is not supported"),
        ({"Prompt": "a", "Audios": ["AAAA"]}, "Audios is not supported"),
        ({"Prompt": "a", "LogitBias": "{"}, "LogitBias is not valid JSON"),
        ({"Prompt": "a", "Grammar": "root ::= ("}, "grammar"),
        ({"Prompt": "[img-0]", "Images": [encoded(picture(8, 8))]}, "without a projector"),
        ({"Messages": [{"role": "北极星" * 9999}]}, "messages.0.role"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_bad_requests_are_refused(exact, fields, words):
    with failing("INVALID_ARGUMENT", words):
        list(exact.call("PredictStream", **fields))


def test_bytes_that_are_no_request_or_too_many_are_refused(exact):
    with failing("INVALID_ARGUMENT", "not a valid PredictOptions"):
        exact.raw("Predict", b"\x0a\x01\xff")
    with failing("RESOURCE_EXHAUSTED"):
        exact.raw("Predict", messages.PredictOptions(Prompt="a" * 2**25).SerializeToString())


def test_a_full_queue_refuses_and_a_cancelled_call_frees_its_place(service, wide_as):
    service.load(wide_as("q4_k_m"), ContextSize=30000, Options=["parallel:1", "queue:0"])
    next(stream := service.call("PredictStream", **ENDLESS))
    assert service.call("Status").state == BUSY
    with failing("RESOURCE_EXHAUSTED", "queue_full"):
        service.say(Prompt="a")
    stream.cancel()
    wait_until(lambda: service.call("Status").state == READY)
    assert service.logged("PredictStream CANCELLED") and service.call("Predict", Tokens=2, **ENDLESS).tokens == 2
    assert service.call("GetMetrics").tokens_generated < 20000


def test_freeing_the_model_ends_its_calls(service, wide_as):
    service.load(wide_as("q4_k_m"), ContextSize=30000)
    next(stream := service.call("PredictStream", **ENDLESS))
    assert service.call("Free").success
    with failing("UNAVAILABLE"):
        list(stream)
    with failing("FAILED_PRECONDITION", "model not loaded"):
        service.say(Prompt="a")
