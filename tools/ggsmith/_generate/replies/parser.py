"""Turns a reply's text, piece by piece, into content, reasoning and calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .call_reader import CallReader
from .deltas import Delta, joined
from .regions import Place, Region, Span, Splitter
from .tools import Tool


class _Trimmed:
    """Holds back white space until more text follows it."""

    def __init__(self) -> None:
        self.held = ""

    def add(self, text: str) -> str:
        text = self.held + text
        body = text.rstrip()
        self.held = text[len(body) :]
        return body


@dataclass(frozen=True, kw_only=True)
class Showing:
    """The reasoning is given `apart`, or stays `in_content` as it was written, or both."""

    apart: bool
    in_content: bool
    markup: Callable[[str], str] = str  # what the content then shows of a marker


class ReplyParser:
    """For one reply. Its deltas add up to the same message however the text is cut."""

    def __init__(
        self, splitter: Splitter, place: Place, tools: Mapping[str, Tool], showing: Showing, prefill: Sequence[Span]
    ) -> None:
        self._splitter, self._place, self._tools, self._showing = splitter, place, tools, showing
        self._content, self._reasoning = _Trimmed(), _Trimmed()
        self._has_reasoned = any(span.region is Region.REASONING and not span.is_markup for span in prefill)
        self._reader: CallReader | None = None
        self._early = [span for span in prefill if span.region is Region.CALLS]  # a call that it began is given whole

    @property
    def has_calls(self) -> bool:
        return bool(self._reader and self._reader.count)

    def _add(self, span: Span, delta: Delta) -> None:
        text = span.text.decode()
        if span.region is Region.CALLS:
            if not self._reader:
                triggers = self._splitter.triggers
                self._reader = CallReader(triggers[max(filter(span.text.startswith, triggers), key=len)], self._tools)
            delta.calls += self._reader.read(text, is_last=False)
            return
        is_reasoning = span.region is Region.REASONING and not span.is_markup
        if is_reasoning and self._showing.apart:
            delta.reasoning += self._reasoning.add(text if self._has_reasoned else text.lstrip())
            self._has_reasoned |= bool(delta.reasoning)
        if self._showing.in_content or not (is_reasoning or span.is_markup):
            text = self._showing.markup(text) if span.is_markup else text
            # The white space before a call is part of its markup.
            delta.content += self._content.add(text) if self._tools else text

    def feed(self, text: str, is_last: bool = False) -> Delta:
        delta, early, self._early = Delta(), self._early, []
        self._place, spans = self._splitter.split(self._place, text.encode(), is_last)
        for span in early + spans:
            self._add(span, delta)
        if is_last and self._reader:
            delta.calls += self._reader.read("", is_last=True)
        elif is_last:
            delta.content += self._content.held
        return joined([delta]) if len(delta.calls) > 1 else delta

    def deltas_of(self, texts: Iterable[str], drops_first_space: bool) -> Iterator[Delta]:
        """Of a whole reply. SentencePiece puts a space before it."""
        for number, text in enumerate(texts):
            if delta := self.feed(text.removeprefix(" ") if drops_first_space and not number else text):
                yield delta
        if delta := self.feed("", is_last=True):
            yield delta
