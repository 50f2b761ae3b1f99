import socket

import openai
import pytest

from tests.support.commands import GGSMITH, assert_refused, run
from tests.support.files import rewrite, weights_of
from tests.support.servers import CHAT, COMPLETIONS, assistant, serving, user

HELLO = {"messages": [user("Hello")], "max_tokens": 1}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', "not valid JSON"),
        (CHAT, b"[" * 100_000, "not valid JSON"),
        (CHAT, b'{"temperature": NaN}', "not valid JSON"),
        (CHAT, {"messages": [user("\ud800")]}, "not valid JSON"),
        (CHAT, b"[]", "not a JSON object"),
        (CHAT, {}, "messages: Field required"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "the chat template has no tools"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        (CHAT, {"messages": [user("a"), assistant("b"), assistant("c")]}, "two or more assistant messages"),
        (CHAT, {"messages": [user("storm " * 600)]}, "tokens. This model's maximum context length is 512 tokens"),
        (CHAT, {"messages": [user("a" * 10**7)]}, "characters. This model's maximum context length is 512"),
        (CHAT, HELLO | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "the chat template has no tools"),
        (CHAT, HELLO | {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, HELLO | {"tool_choice": "required"}, "there are no tools"),
        (CHAT, HELLO | {"typical_p": 0.9}, "typical_p is not supported"),
        (CHAT, HELLO | {"repetition_penalty": 1.1}, "Use the body's repeat_penalty"),
        (CHAT, HELLO | {"options": {"temperature": 0}}, "options.temperature is not supported. Use the body's temp"),
        (CHAT, HELLO | {"json_schema": {}}, "Use the body's response_format"),
        (CHAT, HELLO | {"guided_choice": ["a"]}, "Use the body's grammar"),
        (CHAT, HELLO | {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, HELLO | {"reasoning_effort": "high"}, "the chat template has no reasoning"),
        (CHAT, HELLO | {"modalities": ["text", "audio"]}, "modalities is not supported"),
        (CHAT, HELLO | {"samplers": ["temperature", "top_k", "top_p", "min_p"]}, "the order is always top_k"),
        (CHAT, HELLO | {"add_generation_prompt": False}, "starts a turn or continues one"),
        (CHAT, {"messages": [user("a") | {"images": ["AAAA"]}]}, "messages.0.images is not supported"),
        (CHAT, {"messages": [assistant(None) | {"tool_calls": [{"id": "a"}]}]}, "0.tool_calls.0 is no call"),
        (CHAT, HELLO | {"top_k": -2}, "top_k"),
        (CHAT, HELLO | {"temperature": -1}, "temperature"),
        (CHAT, HELLO | {"temperature": "1"}, "temperature"),
        (CHAT, HELLO | {"max_tokens": -2}, "max_tokens"),
        (CHAT, HELLO | {"max_completion_tokens": 2}, "differ"),
        (CHAT, HELLO | {"n": 17}, "n:"),
        (CHAT, HELLO | {"seed": 2**64}, "seed"),
        (CHAT, HELLO | {"stop": ["a" * 257]}, "stop.0"),
        (CHAT, HELLO | {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, HELLO | {"logit_bias": {"448": 1}}, "from 0 to 447"),
        (CHAT, HELLO | {"chat_template_kwargs": {"messages": 1}}, "sets messages itself"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "0 schemas"),
        (CHAT, HELLO | {"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "both given"),
        (CHAT, HELLO | {"response_format": {"type": "json_object"}, "ignore_eos": True}, "never finish"),
        (COMPLETIONS, {"prompt": ""}, "no tokens"),
        (COMPLETIONS, {"prompt": [448]}, "from 0 to 447"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [7] * 512}, "512 tokens"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 2}, "18 replies"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_bad_request_is_a_400_that_names_its_cause(quick, route, body, cause):
    status, message = quick.refusal(route, body)
    assert status == 400 and cause in message


def test_the_client_gets_the_parameter_and_the_code(quick):
    with pytest.raises(openai.BadRequestError) as raised:
        quick.chat(user("storm " * 600), stream=True)
    assert (raised.value.param, raised.value.code) == ("messages", "context_length_exceeded")


def test_other_routes_and_large_bodies(quick):
    assert [quick.refusal("/v1/moderations", {})[0], quick.refusal(CHAT)[0]] == [404, 405]
    assert quick.refusal(CHAT, b"", {"Content-Length": str(1 << 40)})[0] == 413  # none of it is sent
    assert quick.refusal(CHAT, (b" " * (1 << 20) for _ in range(33)))[0] == 413
    assert quick.call(COMPLETIONS, b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1}')[0] == 200


def test_a_key_guards_all_but_health(tiny_as):
    with serving("-m", tiny_as("f16"), key="secret") as server:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            for route, body in (
                (CHAT, HELLO),
                (COMPLETIONS, {}),
                ("/v1/models", None),
                ("/metrics", None),
                ("/", None),
            ):
                assert server.refusal(route, body, headers)[0] == 401
            assert server.call("/health", headers=headers)[0] == 200
        assert server.call(CHAT, HELLO)[0] == 200


def test_a_token_that_breaks_the_model_fails_only_its_own_request(tiny_as, tmp_path):
    weights = weights_of(tiny_as("f32"))
    table, output = weights["token_embd.weight"].copy(), weights.get("output.weight", weights["token_embd.weight"])
    table[99] = float("nan")
    tensors = {"token_embd.weight": (table, None), "output.weight": (output, None)}
    with serving("-m", rewrite(tiny_as("f32"), tmp_path / "m.gguf", tensors=tensors), "-c", 4000) as server:
        options = {"max_tokens": 3000, "logit_bias": {99: -100}, "extra_body": {"ignore_eos": True}}
        chunks = server.complete([7], stream=True, **options)
        status, message = server.refusal(COMPLETIONS, {"prompt": [99]})
        assert status == 500 and "not finite" in message
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.complete([99], stream=True))
        assert "".join(chunk.choices[0].text for chunk in chunks) == server.complete([7], **options).choices[0].text


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(tiny_as):
    command = [*GGSMITH, "serve", "-m", tiny_as("f16")]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(run(*command, "--port", port := taken.getsockname()[1]), port, "in use")
    assert_refused(run(*command, "--api-key", ""), "API key is empty")
    assert_refused(run(*command, "--port", 0, "-np", 0), "slots")
    assert_refused(run(*command, "--allow-origin", "example.com"), "example.com is not an origin")
    assert_refused(run(*command, "--port", 0, "--mmproj", "missing.gguf"), "missing.gguf")
