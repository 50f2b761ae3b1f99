"""One of a model's chat templates, with all that was learnt from it."""

import functools
import json
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from ..._binding.handles import PARSE_SPECIAL, ModelHandle
from ..._errors import Error
from ..chat import ChatTemplate, Markup
from ..vocabulary import Vocabulary
from .derivation import Conventions, derive
from .formats import TAG, ReplyFormat
from .habits import Message, adapted, text_of
from .messages import uses_tools
from .response_templates import RESPONSE_TEMPLATE_KEY
from .tools import Tool

if TYPE_CHECKING:
    from ..grammar import Grammars
    from .call_constraints import CallConstraints
    from .constraint import TokenIndex

# The first release gave these models' reasoning as a part of the content, and its clients rely on that.
_EARLIEST_ARCHITECTURES = (b"llama", b"qwen2", b"qwen3", b"qwen3moe", b"gemma3", b"phi3", b"qwen2vl", b"gpt2")
_SWITCHES = ("enable_thinking", "thinking")


class _Model(Protocol):
    """What is needed here of the LoadedModel that owns a format."""

    handle: ModelHandle

    @property
    def ends(self) -> frozenset[int]: ...

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def grammars(self) -> "Grammars": ...

    def detokenize(self, ids: Iterable[int]) -> str: ...


class ChatFormat:
    """Threads may share it. Nothing is derived until a conversation needs it."""

    def __init__(self, model: _Model, template: ChatTemplate) -> None:
        self.model: _Model = weakref.proxy(model)  # a cycle would keep a dropped model's memory
        self.template = template
        self.keeps_reasoning_in_content = model.handle.string("general.architecture") in _EARLIEST_ARCHITECTURES

    @functools.cached_property
    def _conventions(self) -> Conventions:
        def render(messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
            return self.template.render(messages, 0, False, variables).decode(errors="ignore")

        ends = list(filter(None, (self.model.detokenize([id_]) for id_ in self.model.ends)))
        described = self.model.handle.string(RESPONSE_TEMPLATE_KEY) or b""
        return derive(render, self.template.source, ends, described.decode(errors="replace"))

    @property
    def replies(self) -> ReplyFormat:
        return self._conventions.format

    @functools.cached_property
    def marker_tokens(self) -> dict[int, str]:
        """The control tokens in a reply's markup. They count as their text, so that they can be parsed."""
        model = self.model
        ids = {id_ for text in self.replies.texts() for id_ in model.handle.tokenize(text.encode(), PARSE_SPECIAL)}
        return {id_: model.detokenize([id_]) for id_ in ids - model.ends if model.handle.is_control(id_)}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """As replies are read with it."""
        vocabulary = self.model.vocabulary
        return replace(vocabulary, controls=vocabulary.controls - self.marker_tokens.keys())

    @functools.cached_property
    def token_index(self) -> "TokenIndex":
        from .constraint import TokenIndex

        return TokenIndex(self.vocabulary)

    @functools.cached_property
    def call_constraints(self) -> "CallConstraints":
        from ..grammar import Grammars
        from .call_constraints import CallConstraints

        grammars = Grammars(self.vocabulary) if self.marker_tokens else self.model.grammars
        return CallConstraints(grammars, self.replies.calls)

    def without_controls(self, markup: str) -> str:
        return functools.reduce(lambda text, token: text.replace(token, ""), self.marker_tokens.values(), markup)

    def check_takes_tools(self) -> None:
        if not self.replies.calls:
            raise Error(
                f"{self.model.handle.path}: the chat template has no tools, or none whose calls can be read back. "
                "Leave out tools and their messages, or use a model that was trained for them."
            )

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """For OpenAI's reasoning_effort. Templates that have a switch often refuse "none" as an effort."""
        if effort is None:
            return {}
        has_switch, has_effort = (
            not self.template.names.isdisjoint(_SWITCHES),
            "reasoning_effort" in self.template.names,
        )
        if effort != "none" and not (has_switch or has_effort or self.replies.reasoning_close):
            raise Error(
                f"{self.model.handle.path}: the chat template has no reasoning. Leave out the reasoning effort."
            )
        variables: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
        return variables if has_switch and effort == "none" else variables | {"reasoning_effort": effort}

    def _without_repeated_reasoning(self, message: Message) -> Message:
        """A reply that had its reasoning in the content too comes back with both."""
        reasoning, text = message.get("reasoning_content", "").strip(), text_of(message)
        before, found, after = text.partition(reasoning or "\0")
        if not found:
            return message
        form = self.replies
        shows: list[Callable[[str], str]] = [str, self.without_controls] if self.keeps_reasoning_in_content else [str]
        for shown in shows:
            close = shown(form.reasoning_close).strip()
            if before.strip() in ("", shown(form.reasoning_open).strip()) and after.lstrip().startswith(close):
                opens = "|".join(re.escape(shown(marker).strip()) for marker in form.content_opens)
                return message | {"content": re.sub(rf"^\s*{re.escape(close)}\s*(?:{opens})?", "", after)}
        return message

    def _instructions(self, functions: list[Message]) -> Markup:
        """For a template that writes calls, and leaves it to the system message to list the (escaped) tools."""
        example = self._conventions.write_calls([("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})]).strip()
        lines = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        return Markup(
            f"## Tools\n\nYou can call these tools:\n\n{lines}\n\nWrite a call in exactly this form:\n\n{example}"
        )

    def _with_tools(self, messages: list[Message], definitions: list[Message]) -> list[Message]:
        has_system = bool(messages) and messages[0].get("role") == "system"
        system, *others = messages if has_system else [{"role": "system", "content": ""}, *messages]
        listed = self.template.escaped_data([definition["function"] for definition in definitions])
        if self._conventions.habits.tools_place == "message":
            return [system | {"tools": Markup(json.dumps(listed, ensure_ascii=False))}, *others]
        texts = (self.template.escaped_data(text_of(system)), self._instructions(listed))
        return [system | {"content": Markup("\n\n".join(filter(None, texts)))}, *others]

    def for_template(self, messages: list[Message], tools: Mapping[str, Tool]) -> tuple[list[Message], dict[str, Any]]:
        """The messages as this template takes them, and its variables for the tools."""
        if tools or any(map(uses_tools, messages)):
            self.check_takes_tools()
        elif not any(message.get("reasoning_content") for message in messages):
            return messages, {}
        habits = self._conventions.habits
        if self.replies.reasoning_close:
            messages = list(map(self._without_repeated_reasoning, messages))
        messages = adapted(messages, habits, Markup, self.template.escaped_data)
        definitions = [{"type": "function", "function": tool.function} for tool in tools.values()]
        if tools and habits.tools_place != "variable":
            messages = self._with_tools(messages, definitions)
        return messages, {"tools": definitions} if tools else {}


def added_tags(source: str, model: _Model) -> list[str]:
    """A template's tags that are single tokens and no control tokens, as Qwen's <tool_response> is."""
    tokens = {tag: model.handle.tokenize(tag.encode(), 0) for tag in TAG.findall(source)}
    return [tag for tag, ids in tokens.items() if any(model.detokenize([id_]) == tag for id_ in ids)]
