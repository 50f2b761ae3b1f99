"""Turns the chat template that sentence-transformers would apply into texts with {prompt}, {query} and {document}."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...._errors import Error

# Content that a template may trim, or change in other ways.
_PROBE = " {} \n"


class Templates(NamedTuple):
    plain: str
    prompted: str


def flattened(source: str, origin: str, ranks: bool, variables: Mapping[str, Any]) -> Templates | None:
    """None if the template drops the texts, as one for chats does with the roles `query` and `document`."""
    from ...._generate.chat import ChatTemplate

    template = ChatTemplate(source, [])
    fields = {"query": "{query}", "document": "{document}"} if ranks else {"user": "{document}"}

    def rendered(roles: Mapping[str, str], form: str = "{}") -> str:
        messages = [{"role": role, "content": form.format(field)} for role, field in roles.items()]
        try:
            return template.render(messages, 0, False, {"add_generation_prompt": False, **variables}).decode()
        except Exception:  # a template is a program, and can fail in any way
            return ""

    templates = Templates(rendered(fields), rendered({"system": "{prompt}", **fields}))
    if not all(field in templates.plain for field in fields.values()):
        return None
    expected = templates.plain
    for field in fields.values():
        expected = expected.replace(field, _PROBE.format(field))
    if rendered(fields, _PROBE) != expected:
        raise Error(
            f"{origin}: the chat template changes the texts, which GGUF cannot express. Make it only place them."
        )
    return templates
