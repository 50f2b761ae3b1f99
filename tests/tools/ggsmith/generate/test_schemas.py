"""Replies under the schemas that Pydantic and people write. Pydantic and jsonschema judge them."""

import datetime
import enum
import ipaddress
import json
import math
import random
import re
import uuid
import zoneinfo
from collections import Counter, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

import ggsmith
from ggsmith._generate.grammar import Grammars
from ggsmith._generate.vocabulary import Vocabulary

END = 256
BYTES = Grammars(Vocabulary([bytes([byte]) for byte in range(256)] + [b""], frozenset(), frozenset([END]), list))
NUMBER = {"type": "integer"}


def fits(constraint, value):
    constraint = constraint.fork()
    try:
        for byte in json.dumps(value, separators=(",", ":")).encode():
            constraint.accept(byte)
    except ggsmith.Error:
        return False
    return constraint.is_complete


def random_reply(constraint, chance):
    """In ASCII, and with a liking for what closes a value."""
    constraint, text = constraint.fork(), b""
    while True:
        constraint.restrict(logits := np.zeros(END + 1, np.float32))
        choices = [token for token in np.flatnonzero(np.isfinite(logits)).tolist() if token < 127 or token == END]
        closers = [token for token in choices if token in (*b'"]}@,', END)]
        token = chance.choice(closers if closers and chance.random() < 0.3 else choices)
        if token == END:
            return text
        constraint.accept(token)
        text += bytes([token])


def keyed(*names, **schemas):
    return {"type": "object", "properties": dict.fromkeys(names, NUMBER) | schemas}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    tricks: int = 0


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Nothing(BaseModel):
    pass


class Open(BaseModel, extra="allow"):
    dog: Dog


class Home(BaseModel):
    pets: list[Pet] = []
    by_name: dict[str, Dog] = {}
    pair: tuple[Dog, int] | None = None
    nothing: Nothing | None = None
    open: Open | None = None
    anything: dict[str, Any] = {}
    properties: Dog | None = Field(None, alias="title")


def test_pydantics_models_get_only_their_own_keys_at_every_depth():
    constraint = BYTES.compile(Home.model_json_schema())
    places = [
        lambda extra: {"anything": {}} | extra,
        lambda extra: {"pets": [{"kind": "cat", "friend": {"kind": "pup"} | extra}]},
        lambda extra: {"by_name": {"Rex": {"tricks": 1} | extra}},
        lambda extra: {"pair": [extra, 1]},
        lambda extra: {"nothing": extra},
        lambda extra: {"open": {"dog": extra, "more": {"free": 1}}},
        lambda extra: {"anything": {"a": {"b": 1}}, "title": extra},
    ]
    for place in places:
        assert fits(constraint, place({})) and not fits(constraint, place({"invented": 1})), place({})
    assert not fits(constraint, {"pets": [{"tricks": 1}]})  # Pydantic needs the discriminator, despite its default


A, AB, ABC, AC = (dict.fromkeys(names, 1) for names in ("a", "ab", "abc", "ac"))
BASE = {"$defs": {"base": keyed("a")}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object"}, [{}, AB], [1]),
        (keyed("a") | {"additionalProperties": NUMBER}, [AB], [{"b": "x"}]),
        (keyed("a") | {"unevaluatedProperties": True}, [AB], []),
        (keyed("a") | {"unevaluatedProperties": False}, [A], [AB]),
        (keyed("a") | {"patternProperties": {"^b": NUMBER}}, [AB], [AC]),
        (keyed("a") | {"required": ["b"]}, [AB], [A, ABC]),
        (keyed("a") | {"required": ["a"], "minProperties": 2}, [AB], [A]),
        ({"allOf": [keyed("a"), keyed("b")]}, [A, AB], [ABC]),
        ({"allOf": [keyed(x=keyed("a")), keyed(x=keyed("b"))]}, [{"x": AB}], [{"x": ABC}]),
        ({"allOf": [{"items": keyed("a")}, {"items": keyed("b")}]}, [[AB]], [[ABC]]),
        ({"anyOf": [keyed("a"), keyed("b")]}, [A, {"b": 1}], [AB]),
        (keyed("a") | {"anyOf": [keyed("b"), keyed("c")]}, [AB, AC], [ABC]),
        (keyed("a", "b") | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [A, AB], [{}, ABC]),
        (
            keyed(x={"$ref": "#/$defs/base"}, y={"$ref": "#/$defs/base"} | keyed("b")) | BASE,
            [{"x": A, "y": AB}],
            [{"x": AB}, {"y": ABC}],
        ),
        (keyed("a", x={"$ref": "#"}), [{"x": {"x": A}}], [{"x": {"x": AB}}]),
        ({"$ref": "#/parts/a~1b%20c/0", "parts": {"a/b c": [keyed("a")]}}, [A], [AB]),
        (
            keyed(x={"$ref": "#it"}, y={"$ref": "b.json"})
            | {"$defs": {"a": keyed("a") | {"$anchor": "it"}, "b": keyed("a", "b") | {"$id": "b.json"}}},
            [{"x": A, "y": AB}],
            [{"x": AB}, {"y": ABC}],
        ),
        (keyed("a") | {"const": AB}, [AB], [A]),
        ({"enum": [{"properties": {}, "title": 1}]}, [{"properties": {}, "title": 1}], [{"properties": {}}]),
    ],
)
def test_the_keys_that_a_schema_allows(schema, good, bad):
    constraint = BYTES.compile(schema)
    for value in good:
        jsonschema.validate(value, schema)
    assert [value for value in good + bad if fits(constraint, value)] == good


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(NamedTuple):
    x: int
    y: bool = False


def model_of(types):
    return pydantic.create_model("Fields", **{f"field{place}": each for place, each in enumerate(types)})


# Any value that the schema of one of these allows is one that Pydantic reads.
CHECKED = [
    *(bytes, Path, pydantic.SecretStr, pydantic.SecretBytes, pydantic.Base64Bytes, pydantic.Base64UrlBytes),
    *(uuid.UUID, pydantic.UUID1, pydantic.UUID3, pydantic.UUID4, pydantic.UUID5, pydantic.UUID7),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
    *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
    *(Color, Point, Pet, deque[bool], Counter[str], set[Color], frozenset[bool], set[Literal[1, 2, 3]]),
    *(dict[Color, bool], dict[Literal["a", "b"], bool], dict[uuid.UUID, bool], dict[Path, bool]),
    *(dict[datetime.date, bool], dict[datetime.datetime, bool], dict[ipaddress.IPv4Address, bool]),
    dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
    dict[datetime.timedelta, bool],
    dict[Annotated[str, Field(pattern="^a+$")], bool],
    Annotated[set[int], Field(max_length=1)],
    Annotated[int, Field(deprecated=True, examples=[1], json_schema_extra={"format": "int64", "x-note": 1})],
    (bool, Field(True, description="A note", frozen=True)),
]


def test_random_replies_for_pydantics_types_are_read_by_pydantic():
    model, chance = model_of(CHECKED), random.Random(0)
    constraint = BYTES.compile(model.model_json_schema())
    validator = jsonschema.Draft202012Validator(model.model_json_schema())
    for _ in range(12):
        text = random_reply(constraint, chance)
        model.model_validate_json(text)
        validator.validate(json.loads(text))


EXAMPLES = [
    (Fraction, "-3/4"),
    (Decimal, "1.50"),
    (complex, "1+2j"),
    (re.Pattern, "a+"),
    (zoneinfo.ZoneInfo, "UTC"),
    (pydantic.FilePath, "a.txt"),
    (pydantic.DirectoryPath, "docs"),
    (pydantic.Json[int], "1"),
    (pydantic.ByteSize, "1 KiB"),
    (pydantic.HttpUrl, "https://example.org/a"),
    (pydantic.PostgresDsn, "postgres://user@example.org/db"),
    (pydantic.Base64Str, "Y2F0cw=="),
    (pydantic.UUID4, "9b2f6c1e-3d4a-4f7b-8c21-0a1b2c3d4e5f"),
    (ipaddress.IPv4Network, "172.16.0.0/12"),
    (ipaddress.IPv6Network, "2001:db8::/48"),
    (pydantic.IPvAnyInterface, "fe80::1/64"),
    (datetime.timedelta, "P1DT2H"),
    (pydantic.AwareDatetime, "2024-02-29T12:00:00Z"),
    (dict[datetime.date, int], {"2024-02-29": 1}),
    (set[Color], ["blue", "red"]),
    ((float, math.inf), 1.5),
    (Annotated[int, Field(ge=-(2**63), lt=2**63)], -7),
    (Annotated[float, Field(gt=0, le=1e308)], 1.5),
    (dict[enum.IntEnum("Level", "LOW HIGH"), int], {"2": 1}),
    (dict[pydantic.HttpUrl, int], {"https://example.org/a": 1}),
]


def test_usual_values_of_pydantics_types_fit():
    model = model_of(kind for kind, _ in EXAMPLES)
    schema = model.model_json_schema() | {"required": []}
    constraint = BYTES.compile(schema)
    assert [each for place, each in enumerate(EXAMPLES) if not fits(constraint, {f"field{place}": each[1]})] == []


# As Pydantic 2.12 writes them, for these limits.
DECIMALS = [
    ({}, r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
    ({"max_digits": 5}, r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,5}|(?=[\d.]{1,6}0*$)\d*\.\d*0*$)"),
    ({"decimal_places": 2}, r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$"),
    ({"max_digits": 5, "decimal_places": 2}, r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
]


def test_the_lookahead_in_a_decimals_pattern_is_honoured():
    fields = [{"type": "string", "pattern": pattern} for _, pattern in DECIMALS]
    constraint = BYTES.compile({"type": "array", "prefixItems": fields, "minItems": 4, "maxItems": 4})
    assert fits(constraint, ["-123.45"] * 4)
    adapter = pydantic.TypeAdapter(tuple[*(Annotated[Decimal, Field(**limits)] for limits, _ in DECIMALS)])
    chance = random.Random(0)
    for _ in range(30):
        adapter.validate_json(text := random_reply(constraint, chance))
        assert all(re.search(pattern, each) for (_, pattern), each in zip(DECIMALS, json.loads(text), strict=True))


def test_keywords_that_restrict_nothing_are_accepted():
    idle = {"uniqueItems": False, "propertyNames": {"type": "string"}, "unevaluatedItems": True, "not": False}
    idle |= {"dependentRequired": {}, "if": {"minItems": 9}, "minContains": 2, "format": "house-style"}
    constraint = BYTES.compile(idle)
    for value in ([1, 1], {"a": 1}, "text"):
        jsonschema.validate(value, idle)
        assert fits(constraint, value)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems cannot be enforced.*use a list"),
        ({"not": {"$ref": "#/$defs/base"}} | BASE, "not cannot be enforced"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, "if and then cannot"),
        ({"propertyNames": {"pattern": "^a", "maxLength": 3}}, "propertyNames cannot"),
        ({"type": "string", "format": "uri-template"}, "uri-template"),
        ({"oneOf": [keyed("a") | {"required": ["a"]}, keyed("b")]}, "several branches of a oneOf"),
        ({"$ref": "#/$defs/absent"}, "absent is not in it"),
    ],
)
def test_a_keyword_that_restricts_and_cannot_be_enforced_is_refused_by_name(schema, words):
    with pytest.raises(ggsmith.Error, match=words):
        BYTES.compile(schema)
