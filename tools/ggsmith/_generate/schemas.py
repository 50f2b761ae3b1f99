"""Rewrites a JSON schema for llguidance. Whatever the new schema allows, the given one allows too.

An object that lists its keys gets no others. Keywords that restrict nothing are dropped, and some that llguidance lacks
are said in other words. The rest stay, for llguidance to enforce or to refuse by name.
"""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from .schema_references import References
from .schema_strings import key_pattern, rewrite_string

Schema = dict[str, Any]

_MOST_STEPS = 1_000_000
_LARGEST_BOUND = 2**53  # llguidance reads a bound as a double, and fails near the end of int64
_LARGEST_SET = 5  # its values have 326 arrangements
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_NOTES |= {"contentEncoding", "contentMediaType", "contentSchema", "discriminator", "$vocabulary"}
_NOTES |= {"$defs", "definitions", "$id", "id", "$anchor"}  # since every $ref gets a new target
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "not": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], (True, {})),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
}
_IDLE_WITHOUT = {
    "if": {"then", "else"},
    **{key: {"if"} for key in ("then", "else")},
    **{key: {"contains"} for key in ("minContains", "maxContains")},
}
_CHOICES = ("anyOf", "oneOf")
_LISTING = {"properties", "patternProperties"}
_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
_SHAPING = {*_LISTING, *_OTHER_KEYS, "required", "minProperties", "items", "prefixItems", "const", "enum"}


def _part(schema: Schema, key: str, kind: type) -> Any:
    """Empty if it is absent, or malformed, which is left to llguidance."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _restricts(schema: Schema, key: str) -> bool:
    if key in _IDLE_WITHOUT:
        return not _IDLE_WITHOUT[key].isdisjoint(schema)
    return key not in _NOTES and schema[key] not in _IDLE_VALUES.get(key, ())


def _narrow_bounds(schema: Schema) -> None:
    for sign, keys in ((1, ("maximum", "exclusiveMaximum")), (-1, ("minimum", "exclusiveMinimum"))):
        for key in keys:
            if isinstance(schema.get(key), int | float) and sign * schema[key] > _LARGEST_BOUND:
                schema[key] = sign * _LARGEST_BOUND


def _values(schema: Any) -> list[Any] | None:
    """All that a schema allows, if it simply lists them."""
    if not isinstance(schema, dict) or not schema.keys() <= {"enum", "const", "type", *_NOTES}:
        return None
    if "const" in schema:
        return [schema["const"]]
    return _part(schema, "enum", list) or ([True, False] if schema.get("type") == "boolean" else None)


def _listed_keys(schemas: list[Schema]) -> list[str]:
    constants = [value for each in schemas for value in (each.get("const"), *_part(each, "enum", list))]
    listings = [_part(each, "properties", dict) for each in schemas]
    listings += [_part(each, "required", list) for each in schemas]
    listings += [value for value in constants if isinstance(value, dict)]
    return list(dict.fromkeys(key for listing in listings for key in listing if isinstance(key, str)))


def _value_schemas(schema: Schema, key: str | None) -> list[Any]:
    """Those that may apply to the value of a key. None is any key."""
    properties = _part(schema, "properties", dict)
    patterned = _part(schema, "patternProperties", dict).values()
    if key in properties:
        return [properties[key], *patterned]
    return [*patterned, schema.get("additionalProperties"), *(properties.values() if key is None else ())]


def _item_schemas(schema: Schema) -> list[Any]:
    return [schema.get("items"), *_part(schema, "items", list), *_part(schema, "prefixItems", list)]


class _Rewriter:
    """`others` are the schemas that may apply to the same value, through allOf, a choice or a $ref.

    The keys that they list count as listed here, or each part of an allOf would forbid those of the rest.
    """

    def __init__(self, document: Any, closes: bool) -> None:
        self._references, self._closes, self._steps = References(document), closes, 0
        self._names: dict[tuple[int, frozenset[int], frozenset[str]], str] = {}
        self._pending: list[tuple[str, Any, list[Schema], frozenset[str]]] = []

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("its parts combine in too many ways")

    def _members(self, schemas: Iterable[Any], through: tuple[str, ...] = ("allOf", *_CHOICES)) -> list[Schema]:
        """These, and all that they apply to the same value, if they say anything of its keys or items."""
        found: dict[int, Schema] = {}
        pending = list(schemas)[::-1]
        while pending:
            self._count_steps(1)
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += [each for key in through for each in _part(schema, key, list)][::-1]
                if "$ref" in schema:
                    pending.append(self._references.target(schema))
        return [schema for schema in found.values() if not _SHAPING.isdisjoint(schema)]

    def _resolved(self, schema: Any) -> Any:
        is_reference = isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"}
        return self._references.target(schema) if is_reference else schema

    def _reference(self, target: Any, others: list[Schema], tags: frozenset[str]) -> str:
        """A target is written once for each company that it keeps."""
        key = id(target), frozenset(map(id, others)), tags
        if key not in self._names:
            self._names[key] = f"part{len(self._names)}"
            self._pending.append((self._names[key], target, others, tags))
        return f"#/$defs/{self._names[key]}"

    def _tag_values(self, branch: Any, tag: str) -> set[str] | None:
        """The values of a key that a branch allows, if they are listed."""
        for member in self._members([branch], ("allOf",)):
            for field in self._members([_part(member, "properties", dict).get(tag)], ("allOf",)):
                if values := _values(field):
                    return set(map(json.dumps, values))
        inner = self._resolved(branch)
        choices = [each for key in _CHOICES for each in _part(inner, key, list)] if isinstance(inner, dict) else []
        found = [self._tag_values(each, tag) for each in choices]
        return None if not found or None in found else set().union(*filter(None, found))

    def _tag(self, schema: Schema) -> str | None:
        """The discriminator of a oneOf, if it tells the branches apart. With that key required, anyOf is the same."""
        tag = _part(schema, "discriminator", dict).get("propertyName")
        if not isinstance(tag, str) or "anyOf" in schema or not _part(schema, "oneOf", list):
            return None
        found = [self._tag_values(branch, tag) for branch in schema["oneOf"]]
        values = [value for each in found for value in each or ()]
        return tag if None not in found and len(values) == len(set(values)) else None

    def _rewrite_combinations(self, schema: Schema, new: Schema, others: list[Schema], tags: frozenset[str]) -> None:
        groups = [[part] for part in _part(schema, "allOf", list)] + [_part(schema, key, list) for key in _CHOICES]
        groups.append([self._references.target(schema)] if "$ref" in schema else [])
        members = [self._members(group) for group in groups]
        own = [] if _SHAPING.isdisjoint(schema) else [schema]

        def beside(place: int) -> list[Schema]:
            """The branches of one choice do not apply together."""
            self._count_steps(len(others) + sum(map(len, members)) + len(members))
            found = [*others, *own, *itertools.chain(*members[:place], *members[place:][1:])]
            return list({id(each): each for each in found}.values())

        if _part(schema, "allOf", list):
            new["allOf"] = [self._rewrite(part, beside(place), tags) for place, part in enumerate(schema["allOf"])]
        for place, key in enumerate(_CHOICES, -3):
            if groups[place]:
                tag = self._tag(schema) if key == "oneOf" else None
                company = beside(place)
                del new[key]
                new["anyOf" if tag else key] = [
                    self._rewrite(branch, company, tags | {tag} if tag else tags) for branch in groups[place]
                ]
        if "$ref" in schema:
            new["$ref"] = self._reference(groups[-1][0], beside(-1), tags)

    def _rewrite_array(self, schema: Schema, new: Schema, company: list[Schema]) -> None:
        for key in {"items", "prefixItems", "additionalItems"} & schema.keys():
            others = self._members(item for each in company for item in _item_schemas(each))
            if isinstance(schema[key], list):
                new[key] = [self._rewrite(item, others) for item in schema[key]]
            else:
                new[key] = self._rewrite(schema[key], others)
        if new.get("uniqueItems") is not True:
            return
        values = _values(self._resolved(schema.get("items")))
        if schema.get("maxItems") in (0, 1):
            del new["uniqueItems"]
        elif values and len(values) <= _LARGEST_SET and schema.keys().isdisjoint(["enum", "prefixItems"]):
            values = [value for place, value in enumerate(values) if values.index(value) == place]
            new["enum"] = [each for count in range(len(values) + 1) for each in itertools.permutations(values, count)]
            del new["uniqueItems"]

    def _rewrite_values(self, schema: Schema, new: Schema, company: list[Schema]) -> None:
        def rewritten(value: Any, key: str | None) -> Any:
            return self._rewrite(value, self._members(part for each in company for part in _value_schemas(each, key)))

        if properties := _part(schema, "properties", dict):
            new["properties"] = {key: rewritten(value, key) for key, value in properties.items()}
        if patterns := _part(schema, "patternProperties", dict):
            new["patternProperties"] = {pattern: rewritten(value, None) for pattern, value in patterns.items()}
        if "additionalProperties" in schema:
            new["additionalProperties"] = rewritten(schema["additionalProperties"], None)
        elif "unevaluatedProperties" in new and schema.keys().isdisjoint(["$ref", "allOf", *_CHOICES]):
            new["additionalProperties"] = rewritten(new.pop("unevaluatedProperties"), None)

    def _rewrite_key_names(self, new: Schema) -> None:
        """propertyNames, as a dict with typed keys has it, becomes a list of keys or a pattern."""
        names = self._resolved(new["propertyNames"])
        if not isinstance(names, dict) or not _LISTING.isdisjoint(new):
            return
        value, keys = new.get("additionalProperties", True), _values(names)
        pattern = key_pattern({key: names[key] for key in names.keys() - {"type", *_NOTES}})
        if keys and all(isinstance(key, str) or type(key) is int for key in keys):  # Pydantic reads "1" as an IntEnum
            new["properties"] = dict.fromkeys(map(str, keys), value)
        elif pattern is not None and names.get("type", "string") == "string":
            new["patternProperties"] = {pattern: value}
        else:
            return
        new["additionalProperties"] = False
        del new["propertyNames"]

    def _close(self, schema: Schema, new: Schema, company: list[Schema]) -> None:
        everyone = [schema, *company]
        keys = _listed_keys(everyone)
        self._count_steps(len(keys))
        allows_more = any(each.get(key, False) is not False for each in everyone for key in _OTHER_KEYS)
        needs_more = any(_part(each, "minProperties", int) > len(keys) for each in everyone)
        has_patterns = any(_part(each, "patternProperties", dict) for each in company)
        if not (allows_more or has_patterns or (needs_more and "patternProperties" not in schema)):
            if isinstance(own := new.get("properties", {}), dict):
                new["properties"] = dict.fromkeys(keys, True) | own
            new["additionalProperties"] = False

    def _rewrite(self, schema: Any, others: list[Schema], tags: frozenset[str] = frozenset()) -> Any:
        """`tags` are the keys that a discriminator needs."""
        if not isinstance(schema, dict):
            return schema
        self._count_steps(len(schema))
        new = {key: value for key, value in schema.items() if _restricts(schema, key)}
        company = [each for each in (*others, *self._members([schema])) if each is not schema]
        self._rewrite_combinations(schema, new, others, tags)
        self._rewrite_array(schema, new, company)
        self._rewrite_values(schema, new, company)
        rewrite_string(new)
        _narrow_bounds(new)
        if "propertyNames" in new:
            self._rewrite_key_names(new)
        if needed := [key for key in _part(schema, "properties", dict) if key in tags]:
            new["required"] = [*_part(schema, "required", list), *needed]
            new.setdefault("type", "object")
        if self._closes and not _LISTING.isdisjoint(schema) and "additionalProperties" not in new:
            self._close(schema, new, company)
        return new

    def document(self, schema: Schema) -> Schema:
        new: Schema = self._rewrite(schema, []) | {"$defs": {}}
        while self._pending:
            name, target, others, tags = self._pending.pop()
            new["$defs"][name] = self._rewrite(target, others, tags)
        return new


def rewritten(schema: Schema, closes: bool = True) -> Schema:
    """Without `closes`, objects stay open to other keys. A fault is a ValueError."""
    return _Rewriter(schema, closes).document(schema)
