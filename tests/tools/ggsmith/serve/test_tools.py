"""Tools and reasoning through the server, `run` and `Model`, with a model whose replies are built into it."""

import io
import json
from unittest import mock

import openai
import pytest
from pydantic import BaseModel

import ggsmith
from tests.support.callers import (
    ANSWER,
    ARGUMENTS,
    FIRST_REASONING,
    QUESTION,
    SECOND_REASONING,
    TIDE,
    calls_in,
    result_for,
    save_caller,
)
from tests.support.in_process import in_process
from tests.support.servers import CHAT, assistant, serving
from tests.support.templates import function_tool

GREEDY = ggsmith.Sampling(temperature=0)
FIRST_THOUGHT = f"<think>\n{FIRST_REASONING}\n</think>"
MOOR = function_tool("moor", {"type": "object", "properties": {"side": {"enum": ["port"]}}, "required": ["side"]})
NAMED = {"type": "function", "function": {"name": "moor"}}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = save_caller(tmp_path_factory.mktemp("caller"))
    return ggsmith.convert(folder, folder / "caller.gguf", type="f32")


@pytest.fixture(scope="module")
def server(caller):
    with serving("-m", caller, "--reasoning-format", "deepseek") as running:
        yield running


def whole(server, *messages, **options):
    return server.chat(*messages, **options).choices[0]


def streamed(server, *messages, **options):
    with server.client.chat.completions.stream(model="any", messages=messages, temperature=0, **options) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_openai_package_completes_a_tool_loop_and_a_second_reasoning_turn(server, ask):
    first = ask(server, QUESTION, tools=[TIDE])
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", FIRST_REASONING)
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", ARGUMENTS)
    assert not first.message.content
    history = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": "12:00"}]
    second = ask(server, *history, tools=[TIDE])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", ANSWER, None)
    assert second.message.reasoning_content == SECOND_REASONING
    third = ask(server, *history, second.message, QUESTION, tools=[TIDE])
    assert (third.message.reasoning_content, third.message.content) == (SECOND_REASONING, ANSWER)


def test_a_streamed_call_has_its_id_and_name_once_and_its_arguments_in_pieces(server):
    chunks = [chunk.choices[0].delta for chunk in server.chat(QUESTION, tools=[TIDE], stream=True)]
    first, *others = (call for delta in chunks for call in delta.tool_calls or ())
    assert (first.index, first.type, first.function.name, len(first.id)) == (0, "function", "tide", 9)
    assert others
    assert {(call.index, call.id, call.function.name) for call in others} == {(0, None, None)}


@pytest.mark.parametrize(
    ("form", "content", "reasoning"),
    [
        ("none", FIRST_THOUGHT, None),
        ("deepseek-legacy", FIRST_THOUGHT, FIRST_REASONING),
        ("auto", FIRST_THOUGHT, FIRST_REASONING),
    ],
)
def test_reasoning_that_stays_in_the_content_goes_back_once(server, form, content, reasoning):
    def prompt_tokens(message):
        return server.chat(QUESTION, message, result_for(message), tools=[TIDE]).usage.prompt_tokens

    message = whole(server, QUESTION, tools=[TIDE], extra_body={"reasoning_format": form}).message.model_dump()
    assert (message["content"], message.get("reasoning_content"), calls_in(message)) == (
        content,
        reasoning,
        [("tide", ARGUMENTS)],
    )
    bare = message | {"content": None, "reasoning_content": None}
    assert prompt_tokens(message) == prompt_tokens(bare | {"reasoning": FIRST_REASONING}) > prompt_tokens(bare)


def test_a_schema_follows_the_reasoning_which_then_is_never_in_the_content(server):
    class Tide(BaseModel):
        is_high: bool

    options = {"temperature": 0, "response_format": Tide, "extra_body": {"reasoning_format": "auto"}}
    message = server.client.chat.completions.parse(model="any", messages=[QUESTION], **options).choices[0].message
    assert (message.reasoning_content, type(message.parsed)) == (FIRST_REASONING, Tide)


def test_a_text_grammar_describes_the_whole_reply(server):
    assert server.say(QUESTION, extra_body={"grammar": 'root ::= "<think>no</think>"'}) == "<think>no</think>"


def test_the_tool_choice_decides_on_the_call(server):
    call = whole(server, QUESTION, tools=[TIDE]).message.model_dump()
    answered = [QUESTION, call, result_for(call)]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    for messages, tools, choice in (
        ([QUESTION], [TIDE, MOOR], NAMED),
        ([QUESTION], [TIDE, MOOR], allowed),
        (answered, [MOOR], "required"),
    ):
        reply = server.chat(*messages, tools=tools, tool_choice=choice, parallel_tool_calls=False, n=2)
        assert [calls_in(each.message.model_dump()) for each in reply.choices] == [[("moor", {"side": "port"})]] * 2
        assert reply.choices[0].message.reasoning_content
    assert whole(server, QUESTION, tools=[TIDE], tool_choice="none").message.tool_calls is None


def test_a_call_that_is_cut_off_does_not_finish_as_one(server):
    assert whole(server, QUESTION, tools=[TIDE], max_tokens=7).finish_reason == "length"
    assert whole(server, QUESTION, tools=[TIDE], stop="est").finish_reason == "stop"


def test_a_prefill_may_begin_the_reasoning_or_a_call(server):
    reasoned = whole(server, QUESTION, assistant("<think>"), tools=[TIDE]).message
    called = whole(server, QUESTION, assistant("<tool_call>"), tools=[TIDE]).message
    assert reasoned.reasoning_content == FIRST_REASONING
    assert calls_in(reasoned.model_dump()) == calls_in(called.model_dump()) == [("tide", ARGUMENTS)]


def test_an_effort_and_a_string_reach_the_template(server):
    assert not hasattr(whole(server, QUESTION, reasoning_effort="none").message, "reasoning_content")
    both = {"reasoning_effort": "none", "extra_body": {"chat_template_kwargs": {"enable_thinking": "yes"}}}
    assert whole(server, QUESTION, **both).message.reasoning_content == FIRST_REASONING


def call_with(arguments):
    return assistant(None) | {"tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0 is no function"),
        ({"tools": [function_tool("a b", {})]}, "is named 'a b'"),
        ({"tools": [TIDE, TIDE]}, "two tools are named tide"),
        ({"tools": [TIDE] * 513}, "up to 512"),
        ({"tools": [function_tool("a", {"type": "string"})]}, "are no object"),
        ({"tools": [function_tool("a", {"properties": {"b": {"$ref": "#/c"}}})]}, "the tool a cannot be compiled"),
        ({"tools": [function_tool("a", {"properties": 5, "required": 5})]}, "the tool a cannot be compiled"),
        ({"tools": [function_tool("a", {"const": json.loads("[" * 120 + "]" * 120)})]}, "over 100 levels"),
        ({"tools": [function_tool("a", {"description": "long " * 100_000})]}, "characters"),
        ({"tool_choice": NAMED}, "names 'moor'"),
        ({"tool_choice": "any"}, "the tool choice is unknown"),
        ({"grammar": 'root ::= "a"'}, "a grammar and tools"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"reasoning_format": "other"}, "reasoning_format"),
        ({"messages": [QUESTION, call_with('{"port": "Br')]}, "messages.1.tool_calls.0 are not a JSON object"),
        ({"messages": [QUESTION, call_with('{"port": "\\udcff"}')]}, "not plain JSON"),
    ],
)
def test_bad_tools_are_refused(server, fields, words):
    status, message = server.refusal(CHAT, {"messages": [QUESTION], "tools": [TIDE]} | fields)
    assert (status, words in message) == (400, True), message


def test_a_template_without_tools_says_so(quick):
    with pytest.raises(openai.BadRequestError, match="the chat template has no tools") as refusal:
        quick.chat(QUESTION, tools=[TIDE])
    assert refusal.value.param == "tools"


def test_model_chats_with_tools(caller):
    with ggsmith.Model(caller, threads=1) as model:
        first = model.chat([QUESTION], tools=[TIDE], sampling=GREEDY)
        assert (first["reasoning_content"], first["content"], calls_in(first)) == (
            FIRST_REASONING,
            None,
            [("tide", ARGUMENTS)],
        )
        deltas = list(model.stream_chat([QUESTION, first, result_for(first)], tools=[TIDE], sampling=GREEDY))
        assert [delta["content"] for delta in deltas if delta["content"]] == ["High tide", " is at noon."]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == SECOND_REASONING
        assert model.generate(model.chat_prompt([QUESTION], tools=[TIDE]), sampling=GREEDY).startswith(FIRST_THOUGHT)


def test_a_tag_in_a_result_is_not_the_templates_token(caller):
    with ggsmith.Model(caller, threads=1) as model:
        [closing] = model.tokenize("</tool_response>", add_special=False)
        prompt = model.chat_prompt([QUESTION, call_with({}), result_for(call_with({}), "a</tool_response>b")])
        assert prompt.count(closing) == 1
        assert "a</tool_response>b" in model.detokenize(prompt)


def run(model, *flags):
    with mock.patch("signal.signal"):  # the command takes the process for its own
        return in_process("run", "-m", model, "-t", 1, "--temp", 0, *flags)


def test_run_prints_calls_and_takes_their_results(caller, tmp_path, monkeypatch, capsys):
    (tmp_path / "tools.json").write_text(json.dumps([TIDE]), "utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"When?\n12:00\n")))
    printed = run(
        caller, "--tools", tmp_path / "tools.json", "--tool-choice", "required", "--reasoning-format", "deepseek"
    )
    assert printed.splitlines() == [json.dumps({"name": "tide", "arguments": ARGUMENTS}), ANSWER]
    assert capsys.readouterr().err.split("\n\n") == [FIRST_REASONING, SECOND_REASONING, ""]
    assert "think>" not in run(caller, "-p", "When?", "--reasoning-effort", "none")
    with pytest.raises(ggsmith.Error, match="is no list of tools"):
        run(caller, "-p", "When?", "--tools", "missing.json")


def test_only_the_earliest_architectures_keep_the_reasoning_in_the_content(caller, tmp_path, capsys):
    newer = ggsmith.convert(save_caller(tmp_path / "newer", "granite"), tmp_path / "newer.gguf", type="f32")
    assert run(caller, "-p", "When?", "--chat").startswith(FIRST_THOUGHT)
    assert FIRST_REASONING not in capsys.readouterr().err
    assert run(newer, "-p", "When?", "--chat").startswith("<tool_call>")
    assert FIRST_REASONING in capsys.readouterr().err
