"""Says a schema's rules for strings in the terms that llguidance has: its ten formats, and patterns with no lookahead.

A pattern here may allow fewer spellings than its format does, but never a wrong one.
"""

import re
from typing import Any

_BUILT_IN = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_NARROWER = {"idn-email": "email", "idn-hostname": "hostname", "iri": "uri", "multi-host-uri": "uri"}
# JSON Schema defines these, so they restrict, and llguidance refuses them by name. It lets any other name be a note.
_REFUSED = {"uri-reference", "iri-reference", "uri-template"}

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_MAILBOX = r"[\w+-]+(?:\.[\w+-]+)*@(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _any_of(*options: object) -> str:
    return f"(?:{'|'.join(map(str, options))})"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


def _ipv4_network(bits: int) -> str:
    """The bits after the prefix are zero."""
    kept = [min(max(bits - start, 0), 8) for start in range(0, 32, 8)]
    octets = [_OCTET if count == 8 else _any_of(*range(0, 256, 256 >> count)) for count in kept]
    return r"\.".join(octets) + f"/{bits}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV6 = _any_of(_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8)))
_IPV4_INTERFACE, _IPV6_INTERFACE = f"{_IPV4}/{_any_of(*range(33))}", f"{_IPV6}/{_any_of(*range(129))}"
_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of(
    f"{_groups(8, 8)}/128", *(f"{_groups(count, count)}::/{_any_of(*range(16 * count, 129))}" for count in range(8))
)
_PATTERNS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipvanyinterface": _any_of(_IPV4_INTERFACE, _IPV6_INTERFACE),
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "name-email": _any_of(_MAILBOX, rf"(?:\w+ )+<{_MAILBOX}>"),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
}

# An object's keys can only have a pattern, so they need these formats spelled out too.
_DAY = _any_of("(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])", "(?:0[13-9]|1[0-2])-(?:29|30)", "(?:0[13578]|1[02])-31")
_DATE = _any_of(f"[1-9][0-9]{{3}}-{_DAY}", "[1-9][0-9](?:0[48]|[2468][048]|[13579][26])-02-29")
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_KEY_PATTERNS = _PATTERNS | {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?:[0-9]{1,6}D|(?:[0-9]{1,6}D)?T[0-9]{1,6}[HMS])",
    "email": _MAILBOX,
    "uri": r"https?://[a-z][a-z0-9]{0,62}(?:\.[a-z][a-z0-9-]{0,62}){0,3}(?:/[\w./~=&?-]{0,1000})?",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_URL_LENGTHS = [("minLength", 1), ("maxLength", 2083)]


def _without_lookahead(pattern: str) -> str:
    """Pydantic 2.12 and 2.13 describe a Decimal with one, in one of four shapes."""
    digits = re.sub(r"\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)", "", pattern.removeprefix(r"^(?!^[-+.]*$)[+-]?0*"))
    shapes: list[tuple[int | None, int | None]]  # the most digits before and after the point
    if not pattern.startswith("^(?!"):
        return pattern
    if digits == r"\d*\.?\d*$":
        shapes = [(None, None)]
    elif found := re.fullmatch(r"\\d\*\\\.\?\\d\{0,(\d+)\}0\*\$", digits):
        shapes = [(None, int(found[1]))]
    elif found := re.fullmatch(r"\(\?:\\d\{0,(\d{1,3})\}\|\\d\*\\\.\\d\*0\*\$\)", digits):
        shapes = [(whole, int(found[1]) - whole) for whole in range(1, int(found[1]) + 1)]
    elif found := re.fullmatch(r"\(\?:\\d\{0,(\d+)\}\|\\d\{0,\1\}\\\.\\d\{0,(\d+)\}0\*\$\)", digits):
        shapes = [(int(found[1]), int(found[2]))]
    else:
        return pattern
    numbers = [
        ("0" if whole == 0 else rf"\d{{1,{whole or ''}}}") + ("" if places == 0 else rf"(?:\.\d{{1,{places or ''}}})?")
        for whole, places in shapes
    ]
    return f"^[+-]?{_any_of(*numbers)}$"


def rewrite_string(schema: dict[str, Any]) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _without_lookahead(schema["pattern"])
    name = schema.get("format")
    if not isinstance(name, str) or name in _BUILT_IN | _REFUSED:
        return
    del schema["format"]
    if name in _NARROWER:
        schema["format"] = _NARROWER[name]
    elif name in _PATTERNS:
        schema["allOf"] = [*schema.get("allOf", []), {"pattern": f"^{_PATTERNS[name]}$"}]


def key_pattern(names: dict[str, Any]) -> str | None:
    """One pattern for the strings that a schema allows, if one can say it."""
    if names.get("format") == "uri":  # Pydantic's bounds on a URL, which the pattern keeps to
        names = {key: value for key, value in names.items() if (key, value) not in _URL_LENGTHS}
    if names.keys() == {"pattern"} and isinstance(names["pattern"], str):
        return _without_lookahead(names["pattern"])
    if names.keys() == {"format"} and isinstance(name := names["format"], str):
        if name in _KEY_PATTERNS:
            return f"^{_KEY_PATTERNS[name]}$"
        return None if name in _BUILT_IN | _REFUSED | _NARROWER.keys() else "^(?s:.*)$"
    if names.keys() <= {"minLength", "maxLength"} and all(type(count) is int for count in names.values()):
        return f"^(?s:.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}})$"
    return None
