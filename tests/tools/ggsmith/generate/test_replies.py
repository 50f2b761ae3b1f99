"""Reasoning and calls in the real templates of the families, as transformers renders them."""

import contextlib
import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

import ggsmith
from ggsmith._generate.replies.tools import read_tools
from tests.support.callers import QUESTION, TIDE, real_template
from tests.support.checkpoints import END, edit_json, save_checkpoint, train_tokenizer
from tests.support.files import metadata_of
from tests.support.templates import (
    CALLS,
    EACH_TYPE,
    MOOR,
    TOOLS,
    allows,
    assistant,
    function_tool,
    parsed,
    parsed_at_every_cut,
    plan_for,
    rendered_reply,
    with_template,
)

NOTATIONS = ["qwen3", "qwen3_5_think", "gemma4", "gptoss", "lfm2_2_5_v3", "llama3_1", "mistral_medium_3_5"]
OTHERS = [
    "qwen2_5",
    "qwen3_coder",
    "qwen3_vl",
    "qwen3_8",
    "llama3_2",
    "deepseekv3",
    "deepseekv3_v6",
    "glm4moe",
    "glm4_7",
]
OTHERS += ["nemotron_3_nano", "olmo3_instruct", "lfm2", "lfm2_2_5", "phi4_mini", "gemma4_v10"]
FAMILIES = [*NOTATIONS, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
REASONING = "Let me see."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("base"), vocab_size=512, num_hidden_layers=1)
    return ggsmith.convert(folder, folder / "base.gguf", type="q8_0")


@pytest.fixture(scope="module")
def speaking(base):
    """The model with a real template."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(name):
            return stack.enter_context(with_template(base, base.with_name(f"{name}.gguf"), real_template(name)))

        yield opened


@pytest.mark.parametrize("name", FAMILIES)
def test_a_rendered_reply_parses_back_at_every_cut(speaking, name):
    model = speaking(name)
    takes_several = model.chat_format({}).replies.calls[0].next_call is not None
    assert takes_several == (not name.startswith(("llama3", "gptoss")))
    for calls in (*(each for each in CALLS.values() if takes_several or len(each) == 1), []):
        content = "" if calls else "It is <b>noon</b>."
        prompt, text = rendered_reply(model, assistant(calls, content, REASONING))
        reasoning = REASONING if REASONING in text else ""
        assert parsed_at_every_cut(plan_for(model, prompt), text) == (reasoning, content, calls)


@pytest.mark.parametrize("name", NOTATIONS)
def test_the_grammar_allows_what_the_template_writes_and_nothing_off_the_schema(speaking, name):
    model = speaking(name)

    def is_allowed(calls, content="", **request):
        prompt, text = rendered_reply(model, assistant(calls, content, REASONING))
        return allows(model, plan_for(model, prompt, **request), text)

    in_any_order = {key: value for key, value in reversed(EACH_TYPE.items()) if key != "boat"}
    for calls in (CALLS["one"], CALLS["lines"], CALLS["no arguments"], [("moor", in_any_order)]):
        assert is_allowed(calls)
        assert is_allowed(calls, choice="required")
    for arguments in ({}, {"nights": "many"}, {"nights": 1, "side": "aft"}, {"nights": 1, "colour": "red"}):
        assert not is_allowed([("moor", arguments)])
    assert not is_allowed([("sink", {})], choice="required")
    assert is_allowed([], "Noon.")
    assert not is_allowed([], "Noon.", choice="required")
    if model.chat_format({}).replies.calls[0].next_call is not None:
        assert is_allowed(CALLS["several"])
        assert not is_allowed(CALLS["several"], parallel=False)


SMALL = {
    "type": "object",
    "properties": {
        "side": {"enum": ["port", "it's"]},
        "nights": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        "boat": {"$ref": "#/$defs/boat"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    },
    "required": ["nights", "side"],
    "$defs": {"boat": {"type": "object", "properties": {"masts": {"const": 2}}, "required": ["masts"]}},
}


def babble(model, plan, seed):
    """The reply of a model that picks any token that it may, and soon ends its reasoning."""
    choices, constraint, text = random.Random(seed), plan.constraint().fork(), b""
    close = model.tokenize(plan.chat.replies.reasoning_close.strip(), add_special=False)
    for _ in range(2000):
        logits = np.zeros(model.vocab_size, np.float32)
        constraint.restrict(logits)
        allowed = np.flatnonzero(logits == 0).tolist()
        is_free = len(allowed) > model.vocab_size - 10
        for token in close if is_free and choices.random() < 0.3 else [choices.choice(allowed)]:
            if token in model.ends:
                return text.decode(errors="replace")
            constraint.accept(token)
            text += b"" if token in plan.chat.vocabulary.controls else model.vocabulary.tokens[token]
    raise AssertionError(f"it does not end: {text[:300]}")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_reply_that_the_grammar_allows_is_a_valid_call(speaking, name):
    model = speaking(name)
    plan = plan_for(model, tools=[function_tool("book", SMALL)], choice="required", parallel=False)
    for seed in range(6):
        text = babble(model, plan, seed)
        _, content, [(tool, arguments)] = parsed(plan, text)
        assert (content.strip(), tool) == ("", "book"), text
        jsonschema.validate(arguments, SMALL)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4"])
def test_a_schema_applies_after_the_reasoning(speaking, name):
    model, schema = speaking(name), SMALL["$defs"]["boat"]
    plan = plan_for(model, tools=[], grammar=schema, enable_thinking=True)
    replies = [parsed(plan, babble(model, plan, seed)) for seed in range(12)]
    assert all(json.loads(content) == {"masts": 2} for _, content, _ in replies)
    assert any(reasoning for reasoning, _, _ in replies)


def test_with_a_schema_and_tools_a_reply_is_either(speaking):
    """Llama's calls start as an object does."""
    model = speaking("llama3_1")
    plan = plan_for(model, grammar={"type": "object", "properties": {"name": {"type": "string"}}})
    answer, call = '{"name": "tidal"}', '{"name": "tide", "parameters": {"port": "Brest"}}'
    assert [allows(model, plan, text) for text in (answer, call, "Noon.")] == [True, True, False]
    assert parsed_at_every_cut(plan, answer) == ("", answer, [])
    assert parsed_at_every_cut(plan, call) == ("", "", CALLS["one"])


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary<|message|>"
            "Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}',
            "Wait.",
        ),
        ("lfm2", '<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>', ""),
        ("phi4_mini", '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest"}}]<|/tool_call|>', ""),
        (
            "qwen3",
            'A <tool> first.\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>',
            "A <tool> first.",
        ),
    ],
)
def test_calls_that_models_write_and_their_templates_do_not(speaking, name, text, content):
    plan = plan_for(speaking(name))
    assert parsed_at_every_cut(plan, text)[1:] == (content, CALLS["one"])
    assert allows(speaking(name), plan, text)


def test_a_token_that_ends_a_marker_cannot_go_on_to_break_the_grammar(base, tmp_path):
    tokens = metadata_of(base)["tokenizer.ggml.tokens"]
    tokens[500:502] = ">x", ">Ċ"
    types = metadata_of(base)["tokenizer.ggml.token_type"]
    types[500:502] = 1, 1
    changed = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    with with_template(base, tmp_path / "a.gguf", real_template("qwen2_5"), **changed) as model:
        constraint, logits = plan_for(model).constraint(), np.zeros(model.vocab_size, np.float32)
        for token in model.tokenize("So <tool_call", add_special=False):
            constraint.accept(token)
        constraint.restrict(logits)
    assert np.flatnonzero(logits).tolist() == [500]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prompt_has_each_tool_call_and_result_and_none_of_them_is_markup(speaking, name):
    model = speaking(name)
    markup = [id_ for id_ in model.vocabulary.controls if id_ < 500 and model.detokenize([id_]).strip()]

    def prompt(text):
        tool = function_tool(
            "tide", {"type": "object", "properties": {"port": {"type": "string", "description": text}}}
        )
        reply = assistant([("tide", {"port": f"Brest{text}"}), ("moor", {"crew": [text]})])
        results = [
            {"role": "tool", "tool_call_id": c["id"], "content": f"{text} at {c['id']}."} for c in reply["tool_calls"]
        ]
        return model.chat_prompt([QUESTION, reply, *results], tools=read_tools([tool, MOOR]))

    plain, marked = prompt("x"), prompt("".join(model.detokenize([id_]) for id_ in markup))
    assert all(
        part in model.detokenize(plain) for part in ("starboard", "Brestx", "x at call00000.", "x at call00001.")
    )
    assert [id_ for id_ in marked if id_ in markup] == [id_ for id_ in plain if id_ in markup]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4", "gptoss", "llama3_1"])
def test_a_prompt_with_tools_is_that_of_transformers(speaking, name):
    model = speaking(name)
    judge = PreTrainedTokenizerFast(tokenizer_object=train_tokenizer(), bos_token="<|start|>", eos_token="</s>")
    call = {"id": "call00000", "type": "function", "function": {"name": "moor", "arguments": EACH_TYPE}}
    theirs = {"role": "assistant", "content": "", "tool_calls": [call]}
    theirs["thinking" if name == "gptoss" else "reasoning_content"] = REASONING
    result = {"role": "tool", "tool_call_id": "call00000", "name": "moor", "content": '{"berth": 7}'}
    given = {"chat_template": real_template(name), "add_generation_prompt": True, "tokenize": False}
    ours = model.chat_prompt([QUESTION, assistant(CALLS["each type"], "", REASONING), result], tools=read_tools(TOOLS))
    assert model.detokenize(ours) == judge.apply_chat_template([QUESTION, theirs, result], tools=TOOLS, **given)


@pytest.mark.parametrize(
    ("name", "effort", "words"),
    [
        ("gptoss", "high", "Reasoning: high"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("gemma4", "low", "<|think|>"),
        ("mistral_medium_3_5", "high", '"reasoning_effort": "high"'),
    ],
)
def test_an_effort_reaches_each_template_in_its_own_way(speaking, name, effort, words):
    model = speaking(name)
    with_effort, without = (model.chat_format({}).effort_variables(each) for each in (effort, None))
    assert words in model.detokenize(model.chat_prompt([QUESTION], options=with_effort))
    assert words not in model.detokenize(model.chat_prompt([QUESTION], options=without))


def test_a_schema_that_cannot_be_enforced_keeps_its_outline_unless_it_is_strict(speaking, caplog):
    model = speaking("qwen3")
    crew = {
        "type": "object",
        "properties": {"crew": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}},
    }
    plan = plan_for(model, tools=[function_tool("book", SMALL), function_tool("hire", crew)])

    def is_allowed(*call):
        return allows(model, plan, rendered_reply(model, assistant([call]))[1])

    assert is_allowed("hire", {"crew": ["A", "A"]})
    assert not is_allowed("hire", {"crew": [1]})
    assert not is_allowed("book", {"side": "port", "nights": 10})
    assert "cannot be enforced in full" in caplog.text
    with pytest.raises(ggsmith.Error, match="the tool hire cannot be compiled: uniqueItems"):
        plan_for(model, tools=[function_tool("hire", crew, strict=True)]).constraint()


def test_a_template_named_tool_use_is_taken_for_tools(base, tmp_path):
    named = {"tokenizer.chat_template.tool_use": real_template("qwen2_5")}
    with with_template(base, tmp_path / "a.gguf", "{{ messages[0].content }}", **named) as model:
        assert model.detokenize(model.chat_prompt([QUESTION])) == QUESTION["content"]
        assert "<tools>" in model.detokenize(plan_for(model).prompt)


def test_a_response_template_gives_the_format_that_the_chat_template_leaves_out(checkpoint, tmp_path):
    calls = {"open_pattern": r"<ask (?P<name>\w+)>", "close": "</ask>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<mull>", "close": "</mull>"}, "tool_calls": calls, "content": {}}
    described = {"start_anchor": "assistant:", "fields": fields}
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template, response_template=described)
    text = '<mull>Let me see.</mull><ask tide>{"port": "Brest"}</ask>'
    theirs = PreTrainedTokenizerFast.from_pretrained(checkpoint).parse_response(text, prefix="assistant:")
    [call] = (each["function"] for each in theirs["tool_calls"])
    with ggsmith.Model(ggsmith.convert(checkpoint, tmp_path / "a.gguf", type="q8_0")) as opened:
        model = opened._session
        plan = plan_for(model, tools=[TIDE])
        assert parsed_at_every_cut(plan, text) == (theirs["thinking"], "", [(call["name"], call["arguments"])])
        assert allows(model, plan, text)
        history = model.chat_prompt([QUESTION, assistant(CALLS["one"])], tools=read_tools([TIDE]))
        assert model.detokenize(history[: history.index(END, history.index(END) + 1)]).endswith(
            text.partition("</mull>")[2]
        )
