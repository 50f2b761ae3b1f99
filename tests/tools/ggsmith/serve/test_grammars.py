import json
import re

import jsonschema
import pydantic
import pytest

from tests.support.servers import CHAT, assistant, user

ASKING = user("Describe a cat as JSON.")
TEXT = {"type": "string", "maxLength": 8}
PET = {
    "type": "object",
    "properties": {
        "name": TEXT,
        "age": {"type": "integer", "minimum": 1, "maximum": 30},
        "kind": {"enum": ["é", None]},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PET,
    {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2, "$defs": {"pet": PET}},
    {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}, {"type": "string", "format": "date"}]},
    {"type": "array", "prefixItems": [{"const": "<|end|>"}, {"type": "boolean"}, TEXT], "minItems": 3, "items": False},
]


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def assert_valid(server, schema, seeds):
    replies = [server.chat(ASKING, n=4, seed=seed, temperature=1.5, **under(schema)) for seed in range(0, seeds, 4)]
    choices = [choice for reply in replies for choice in reply.choices]
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert len({choice.message.content for choice in choices}) > seeds / 2
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", SCHEMAS)
def test_even_a_random_models_replies_validate(quick, schema):
    assert_valid(quick, schema, 48)


@pytest.mark.slow
def test_a_real_models_replies_validate(real):
    assert_valid(real, PET, 12)


def test_json_object_and_the_clients_parser(real):
    class City(pydantic.BaseModel):
        city: str

    asking = user("What is the capital of France? Answer in JSON, with the key city.")
    options = {"temperature": 0, "max_tokens": 60}
    assert isinstance(json.loads(real.say(asking, response_format={"type": "json_object"}, **options)), dict)
    parsed = real.client.chat.completions.parse(model="any", messages=[asking], response_format=City, **options)
    assert parsed.choices[0].message.parsed == City(city="Paris")


@pytest.mark.parametrize("grammar", ['root ::= ("yes" | "no") " " [0-9]{2}', 'start: ("yes" | "no") " " /[0-9]{2}/'])
def test_gbnf_and_lark_on_both_routes(quick, grammar):
    options = {"extra_body": {"grammar": grammar}, "temperature": 2}
    for seed in range(5):
        assert re.fullmatch(r"(yes|no) \d\d", quick.say(ASKING, seed=seed, **options))
        assert re.fullmatch(r"(yes|no) \d\d", quick.complete("It", seed=seed, **options).choices[0].text)


def test_a_prefill_counts_as_the_start_of_the_grammar(quick):
    start = '{"name": "To'
    jsonschema.validate(json.loads(start + quick.say(ASKING, assistant(start), **under(PET))), PET)
    status, message = quick.refusal(CHAT, {"messages": [ASKING, assistant("Sure")], **under(PET)})
    assert status == 400 and "does not start as" in message


def chain(links):
    rules = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": rules | {f"d{links}": TEXT}}


@pytest.mark.parametrize(
    "fields",
    [
        under({"type": "strin"}),
        under({"type": "array", "uniqueItems": True}),
        under({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        under({"type": "integer", "minimum": 2, "maximum": 1}),
        under({"type": "string", "pattern": "("}),
        under({"$ref": "#/$defs/missing"}),
        under({"$ref": "other.json"}),
        under({"$ref": "#"}),
        under({"enum": ["a" * 300_000]}),
        {"grammar": "root ::= missing"},
        {"grammar": "root ::= root"},
        {"grammar": "start: ("},
        {"grammar": "root ::= " + "(" * 50_000},
        {"grammar": "start: " + "(" * 50_000},
    ],
    ids=lambda fields: str(fields)[-50:],
)
def test_what_cannot_be_compiled_is_refused(quick, fields):
    status, message = quick.refusal(CHAT, {"messages": [ASKING], "stream": True, **fields})
    assert status == 400 and "cannot be compiled" in message


@pytest.mark.parametrize(
    "fields",
    [
        under(chain(3500)),
        {"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(12_000)) + 'r12000: "b"'},
        {"grammar": "start: R0\n" + "".join(f'R{i}: "a" R{i + 1}\n' for i in range(12_000)) + 'R12000: "b"'},
    ],
    ids=["references", "rules", "terminals"],
)
def test_a_long_chain_does_not_end_the_server(quick, fields):
    assert quick.call(CHAT, {"messages": [ASKING], "max_tokens": 3, **fields})[0] in (200, 400)
    assert quick.call("/health")[0] == 200
