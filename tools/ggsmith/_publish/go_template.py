"""Writes a chat format as a template in Go's syntax, for Ollama. The model's text goes only into string literals."""

import calendar
from collections.abc import Mapping
from typing import NamedTuple

from .chat_format import Joint, Joints, Slot, Text


class Case(NamedTuple):
    has_system: bool
    thinks: bool | None  # None if the request does not say


Formats = Mapping[Case, Joints]

_ESCAPES = {"\n": "\\n", "\\": "\\\\", '"': "\\x22"}  # no quote is left that could end the Modelfile's string
_MONTH = "(slice currentDate 5 7)"  # Ollama gives the date only as 2026-12-31


def _literal(text: str) -> str:
    """In ASCII, since a Modelfile loses the characters that Go does not call printable."""
    escaped = (_ESCAPES.get(c) or (c if " " <= c <= "~" else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(escaped)}"'


def _month_name(names: list[str]) -> str:
    cases = (f'if eq {_MONTH} "{number:02}" }}}}{{{{ {_literal(name)} }}}}' for number, name in enumerate(names, 1))
    return "{{ " + "{{ else ".join(cases) + "{{ end }}"


_SLOTS = {
    "system": "{{ $.System }}",
    "yesterday": "{{ yesterdayDate }}",
    "%Y": "{{ slice currentDate 0 4 }}",
    "%m": f"{{{{ {_MONTH} }}}}",
    "%d": "{{ slice currentDate 8 10 }}",
    "%b": _month_name(list(calendar.month_abbr)[1:]),
    "%B": _month_name(list(calendar.month_name)[1:]),
}


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _actions(text: Text) -> str:
    return "".join(_SLOTS[part.name] if isinstance(part, Slot) else f"{{{{ {_literal(part)} }}}}" for part in text)


def _joint(formats: Formats, joint: Joint) -> str:
    def when(thinks: bool | None) -> str:
        return _either("$.System", *(_actions(formats[Case(has, thinks)][joint]) for has in (True, False)))

    if when(True) == when(None):
        return _either("and $.IsThinkSet (not $.Think)", when(False), when(None))
    return _either("$.Think", when(True), _either("$.IsThinkSet", when(False), when(None)))


def go_template(formats: Formats, reasoning_tags: tuple[str, str] | None) -> str:
    """A greeting is left out if the model's template takes none. Ollama's cut of a long chat can leave one."""
    takes_greeting = all(Joint.BEFORE_GREETING in joints for joints in formats.values())
    text = {joint: _joint(formats, joint) for joint in Joint if takes_greeting or joint != Joint.BEFORE_GREETING}
    is_last = "eq $i $lastQuestion"
    opening = _either(is_last, text[Joint.BEFORE_ONLY_QUESTION], text[Joint.BEFORE_FIRST_QUESTION])
    later = _either(is_last, text[Joint.BEFORE_LAST_QUESTION], text[Joint.BEFORE_LATER_QUESTION])
    reply = _either("gt $i $lastQuestion", text[Joint.BEFORE_PREFILL], text[Joint.BEFORE_REPLY])
    skipped = "" if takes_greeting else ' (and (eq $role "assistant") (not $previous))'
    lines = [
        '{{- $previous := "" }}{{ $lastQuestion := -1 }}',
        '{{- range $i, $m := .Messages }}{{ if eq .Role "user" "tool" }}{{ $lastQuestion = $i }}{{ end }}{{ end }}',
        "{{- range $i, $m := .Messages }}",
        '  {{- $role := .Role }}{{ if eq $role "tool" }}{{ $role = "user" }}{{ end }}',
        # Ollama takes the tags around .Thinking for those at which it cuts the reasoning from a reply.
        *(["  {{- if false }}" + "{{ .Thinking }}".join(reasoning_tags) + "{{ end }}"] if reasoning_tags else []),
        '  {{- if not (or (eq $role "system")' + skipped + ") }}",
        '    {{- if eq $role $previous }}{{ "\\n\\n" }}',
        '    {{- else if and (eq $role "user") (not $previous) }}' + opening,
        '    {{- else if eq $role "user" }}' + later,
        *(["    {{- else if not $previous }}" + text[Joint.BEFORE_GREETING]] if takes_greeting else []),
        "    {{- else }}" + reply,
        "    {{- end }}{{ .Content }}{{ $previous = $role }}",
        "  {{- end }}",
        "{{- end }}",
        '{{- if eq $previous "user" }}' + text[Joint.ENDING] + "{{ end }}",
    ]
    return "\n".join(lines)
