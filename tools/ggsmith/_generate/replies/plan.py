"""How the replies to one prompt are constrained and read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from ..._errors import Error
from ..prompts import Tokens, keys_of
from .parser import ReplyParser, Showing
from .regions import Place, Region, Splitter, first_place
from .tools import ToolUse

if TYPE_CHECKING:
    from ..sampling import TokenFilter
    from .chat_format import ChatFormat

ReasoningFormat = Literal["auto", "none", "deepseek", "deepseek-legacy"]  # llama-server's
REASONING_FORMATS = get_args(ReasoningFormat)
_MARKER_TOKENS = 64  # at the end of a prompt, which hold any marker that it ends with


class ReplyPlan:
    """`grammar` is a schema, or a text in GBNF or Lark. The prompt ends with `written`, the start of the reply."""

    def __init__(
        self,
        chat: "ChatFormat",
        prompt: Tokens,
        use: ToolUse,
        grammar: str | Mapping[str, Any] | None,
        reasoning_format: str,
        written: str = "",
    ) -> None:
        self.chat, self.prompt, self._use, self._grammar = chat, prompt, use, grammar
        form = chat.replies if use.callable else replace(chat.replies, calls=())
        if isinstance(grammar, str) and use.callable:
            raise Error("a grammar and tools are both given. Leave out one, or give a JSON schema for the answer.")
        self._splitter = Splitter(form, use.callable, grammar is not None, chat.marker_tokens.values())
        # A text grammar describes all of the reply, unless an answer cannot come without its marker.
        is_whole = isinstance(grammar, str) and not form.content_opens
        self._is_plain = is_whole or not (form.reasoning_close or form.content_opens or form.calls)
        tail = [key for key in keys_of(prompt)[-len(written.encode()) - _MARKER_TOKENS :] if key >= 0]
        start = Place(Region.CONTENT) if self._is_plain else first_place(form, chat.model.detokenize(tail), written)
        self._place, self._spans = self._splitter.split(start, written.encode(), is_last=True)
        if use.is_required and self._place.region is Region.CONTENT:
            self._place = Place(Region.BETWEEN)
        self._written, self.is_exact = written, grammar is not None  # a grammar decides even on a first space
        self.showing = self._showing(reasoning_format)

    def _showing(self, reasoning_format: str) -> Showing:
        if reasoning_format != "auto":
            return Showing(apart=reasoning_format != "none", in_content=reasoning_format != "deepseek")
        # Whoever gives a schema parses the content, so there the reasoning was never a part of it.
        in_content = self.chat.keeps_reasoning_in_content and self._grammar is None
        return Showing(apart=True, in_content=in_content, markup=self.chat.without_controls)

    def parser(self) -> ReplyParser:
        return ReplyParser(self._splitter, self._place, self._use.callable, self.showing, self._spans)

    def constraint(self) -> "TokenFilter | None":
        """Each reply takes a fork of it."""
        chat, use, grammar = self.chat, self._use, self._grammar
        if self._is_plain and grammar is not None:
            return chat.model.grammars.compile(grammar, self._written)
        if grammar is None and not use.callable:
            return None
        from .constraint import Gates, ReplyConstraint

        answer = None if grammar is None else chat.model.grammars.compile(grammar)
        calls = chat.call_constraints.compile(list(use.callable.values()), use.is_parallel) if use.callable else None
        gates = Gates(chat.token_index, self._splitter, calls, answer, use.is_required)
        return ReplyConstraint(gates, self._place, gates.grammar_for(self._place.region, self._spans))
