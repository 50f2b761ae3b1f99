"""Puts any chat template around a tiny model, and reads the replies that transformers renders with it."""

import contextlib
import json
import os
import re

import gguf
import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from ggsmith._generate.replies.deltas import joined
from ggsmith._generate.replies.messages import read_messages
from ggsmith._generate.replies.plan import ReplyPlan
from ggsmith._generate.replies.tools import read_tools, tool_use
from ggsmith._generate.session import Session

from .callers import QUESTION, TIDE
from .checkpoints import END
from .files import metadata_of, rewrite

FIRST_SPARE_ROW = 400
# What the models' generation configs name.
ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "[e~["}
ENDS |= {"<|end_of_text|>", "<|endoftext|>", "<｜end▁of▁sentence｜>", "<|observation|>", "<|user|>"}
_TAG = re.compile(r"<\|[^<>\s'\"=]+>|<[^<>\s'\"=]+\|>|<\|\"\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{2,}\]|\[e~\[")

_PROPERTIES = {
    "note": {"type": "string"},
    "code": {"type": "string"},
    "nights": {"type": "integer"},
    "length": {"type": "number"},
    "power": {"type": "boolean"},
    "side": {"type": "string", "enum": ["port", "starboard"]},
    "crew": {"type": "array", "items": {"type": "string"}},
    "boat": {"type": "object", "properties": {"name": {"type": "string"}, "masts": {"type": "integer"}}},
}


def function_tool(name, parameters, **others):
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": parameters} | others,
    }


MOOR = function_tool("moor", {"type": "object", "properties": _PROPERTIES, "required": ["nights"]})
TOOLS = [TIDE, MOOR, function_tool("tide_table", {"type": "object", "properties": {}})]
EACH_TYPE = {"note": "Zoé's «北» <b>, {a}: [1]", "code": "75001", "nights": 2, "length": -9.5, "power": True}
EACH_TYPE |= {"side": "port", "crew": ["A, b", "C"], "boat": {"name": "Pen Duick", "masts": 2}}
CALLS = {
    "one": [("tide", {"port": "Brest"})],
    "each type": [("moor", EACH_TYPE)],
    "lines": [("tide", {"port": 'def f():\n    return "a\\b"'})],
    "no arguments": [("tide_table", {})],
    "several": [("tide", {"port": "Brest"}), ("tide_table", {}), ("moor", {"nights": 1})],
}


def with_template(base, target, template, ends=ENDS, **keys):
    """The template's tags become tokens, in the base's spare rows."""
    metadata = metadata_of(base) | keys
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    tags = sorted({*_TAG.findall(template), *(end for end in ends if end in template)} - set(tokens))
    for id_, tag in enumerate(tags, FIRST_SPARE_ROW):
        tokens[id_], types[id_] = tag, gguf.TokenType.CONTROL
    end_ids = [id_ for id_, token in enumerate(tokens) if token in ends]
    tokens[END] = "</s>"
    changes = {"tokens": tokens, "token_type": list(map(int, types)), "eos_token_ids": [END, *end_ids]}
    if "<|end|>" in template:  # the base has it, as its EOS
        tokens[-1], changes["token_type"][-1] = "<|end|>", int(gguf.TokenType.CONTROL)
    keys |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Session(rewrite(base, target, {"tokenizer.chat_template": template} | keys), threads=1, context=4096)


def plan_for(model, prompt=None, tools=TOOLS, choice="auto", parallel=True, grammar=None, form="deepseek", **options):
    use = tool_use(read_tools(tools), choice, parallel)
    ids = model.chat_prompt([QUESTION], options=options, tools=use.listed) if prompt is None else prompt
    return ReplyPlan(model.chat_format(use.listed), ids, use, grammar, form)


def assistant(calls=(), content="", reasoning=""):
    listed = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": listed}


def rendered_reply(model, message, render=None):
    """The prompt's ids, and the text from there to the end token."""
    tools = read_tools(TOOLS)
    chat = model.chat_format(tools)
    messages, variables = chat.for_template(read_messages([QUESTION, message]), tools)
    variables |= {"bos_token": "<|start|>", "eos_token": "</s>", "enable_thinking": True, "thinking": True}
    render = render or (lambda messages, **others: render_jinja_template([messages], **others)[0][0])
    prompt, whole = (
        render(each, chat_template=chat.template.source, add_generation_prompt=each is not messages, **variables)
        for each in (messages[: [message["role"] for message in messages].index("assistant")], messages)
    )
    # Some templates list the tools elsewhere once a reply follows, and some open a reasoning that the history lacks.
    prompt, whole = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole))
    shared = re.sub(r"<[^<>]*$|\[[^][]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071 - these are no paths
    ends = "|".join(re.escape(model.detokenize([id_])) for id_ in model.ends)
    text = re.split(ends, whole.removeprefix(shared))[0]
    starts_reasoning = message["reasoning_content"] and text.startswith(message["reasoning_content"])
    return model.tokenize(prompt if starts_reasoning else shared, add_special=False), text


def parsed(plan, pieces):
    """The reasoning, the content and the calls."""
    reply = joined(plan.parser().deltas_of(pieces, drops_first_space=False))
    calls = []
    for call in reply.calls:
        calls.append((call.name, call.arguments))
        with contextlib.suppress(ValueError):
            calls[-1] = (call.name, json.loads(call.arguments))
    return reply.reasoning, reply.content, calls


def parsed_at_every_cut(plan, text):
    """Whole, a character at a time, and in two at each place."""
    whole = parsed(plan, [text])
    assert parsed(plan, text) == whole
    for cut in range(1, len(text)):
        assert parsed(plan, [text[:cut], text[cut:]]) == whole, (text[:cut], text[cut:])
    return whole


def allows(model, plan, text):
    """Whether the constraint lets a model write this, and then end."""
    constraint = plan.constraint().fork()
    for token in [*model.tokenize(text, add_special=False), END]:
        logits = np.zeros(model.vocab_size, np.float32)
        constraint.restrict(logits)
        if logits[token]:
            return False
        constraint.accept(token)
    return True
