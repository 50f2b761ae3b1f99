"""Divides a reply into its reasoning, its content and its calls. The parser and the constraint both go by this."""

import enum
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .formats import HOLES, TAG, CallSyntax, ReplyFormat


class Region(enum.Enum):
    START = enum.auto()  # only white space so far
    REASONING = enum.auto()
    BETWEEN = enum.auto()  # only white space since another region closed
    CONTENT = enum.auto()
    CALLS = enum.auto()  # they run to the end of the reply


UNDECIDED = (Region.START, Region.BETWEEN)


class Place(NamedTuple):
    region: Region
    pending: bytes = b""  # white space, or what may be the start of a marker


class Span(NamedTuple):
    region: Region
    text: bytes
    is_markup: bool = False


def fixed_start(syntax: CallSyntax) -> str:
    """The text with which every call begins."""
    return re.split(f"[{HOLES}]", syntax.opening.lstrip())[0]


def _triggers(syntax: CallSyntax, others: Sequence[str], names: Collection[str], has_grammar: bool) -> list[str]:
    """The shortest texts that show a call to have begun. Where the opening could be something else, a name does."""
    start = fixed_start(syntax)
    candidates = [start[: tag.end()] for tag in TAG.finditer(start)] + [start.rstrip(' "')]
    could_be_the_answer = (has_grammar or start.startswith("{")) and not TAG.search(start)
    for candidate in () if could_be_the_answer else candidates:
        if candidate and not any(other.startswith(candidate) for other in others):
            return [candidate]
    return [start + name + head[:1] for name in names for head in syntax.heads]


class Splitter:
    """It holds no state, so all the replies to a request share it."""

    def __init__(self, form: ReplyFormat, names: Collection[str], has_grammar: bool, stray: Collection[str]) -> None:
        """`names` are those of the tools. `stray` are control tokens, which outside a marker are left out."""
        self._has_grammar, self._stray = has_grammar, {text.encode() for text in stray}
        opening, close = form.reasoning_open.strip(), form.reasoning_close.strip()
        content_opens = [text.strip() for text in form.content_opens]
        others = [opening, close, *content_opens, form.content_close]
        self.triggers = {
            trigger.encode(): syntax
            for syntax in form.calls
            for trigger in _triggers(syntax, others, names, has_grammar)
        }
        calls = {trigger.decode(): Region.CALLS for trigger in self.triggers}
        answers = dict.fromkeys(content_opens, Region.CONTENT) | calls
        # Only channels, which each have a marker, may come in any order.
        reopens, recloses = (opening, close) if content_opens else ("", "")
        in_content = dict.fromkeys(stray, Region.CONTENT) | dict.fromkeys(
            [form.content_close, recloses], Region.BETWEEN
        )
        # In running text, only a tag is a sure sign of a call.
        in_content |= {text: region for text, region in calls.items() if text.startswith("<") or TAG.match(text)}
        markers = {
            Region.START: {close: Region.BETWEEN, opening: Region.REASONING} | answers,
            Region.REASONING: dict.fromkeys(stray, Region.REASONING) | {close: Region.BETWEEN},
            Region.BETWEEN: {reopens: Region.REASONING} | answers,
            Region.CONTENT: {} if has_grammar else in_content,
            Region.CALLS: {},
        }
        self.markers = {
            region: {text.encode(): target for text, target in each.items() if text} for region, each in markers.items()
        }
        self._starts = {
            region: {marker[:end] for marker in each for end in range(1, len(marker))}
            for region, each in self.markers.items()
        }
        self._first_bytes = {
            region: re.compile(b"|".join(re.escape(marker[:1]) for marker in each) or b"(?!)")
            for region, each in self.markers.items()
        }

    def _candidates(self, region: Region, text: bytes) -> Iterator[int]:
        """Where a marker could start."""
        if region in UNDECIDED:
            yield len(text) - len(text.lstrip())
        else:
            yield from (found.start() for found in self._first_bytes[region].finditer(text))

    def split(self, place: Place, data: bytes, is_last: bool = False) -> tuple[Place, list[Span]]:
        """The spans do not depend on how the text is cut, but for where each ends."""
        region, text = place.region, place.pending + data
        spans: list[Span] = []
        while text:
            markers, is_undecided = self.markers[region], region in UNDECIDED
            for at in self._candidates(region, text):
                if at == len(text) or (text[at:] in self._starts[region] and not is_last):
                    held = 0 if is_undecided else at
                    if is_last:
                        return Place(region), [*spans, Span(region, text, region is Region.BETWEEN)]
                    return Place(region, text[held:]), [*spans, Span(region, text[:held])] if held else spans
                if marker := max((each for each in markers if text.startswith(each, at)), key=len, default=b""):
                    spans += [Span(region, text[:at], is_undecided)] if at else []
                    if markers[marker] is Region.CALLS:
                        return Place(Region.CALLS), [*spans, Span(Region.CALLS, text[at:])]
                    if markers[marker] is not region or marker not in self._stray:
                        spans.append(Span(markers[marker], marker, is_markup=True))
                    region, text = markers[marker], text[at + len(marker) :]
                    break
            else:
                if not is_undecided:
                    return Place(region), [*spans, Span(region, text)]
                if at and (region is Region.BETWEEN or self._has_grammar):
                    spans.append(Span(region, text[:at], is_markup=True))
                    text = text[at:]
                region = Region.CONTENT
        return Place(region), spans


def first_place(form: ReplyFormat, prompt: str, written: str) -> Place:
    """A template may itself open the reasoning, close it, or open the content. The prompt ends with `written`."""
    if form.reasoning_open and written.lstrip().startswith(form.reasoning_open.strip()):
        return Place(Region.START)
    text = prompt.rstrip().removesuffix(written.strip()).rstrip()
    markers = [(form.reasoning_open, Region.REASONING), (form.reasoning_close, Region.BETWEEN)]
    markers += [(marker, Region.CONTENT) for marker in form.content_opens]
    found = [(marker.strip(), region) for marker, region in markers if marker and text.endswith(marker.strip())]
    return Place(max(found, key=lambda pair: len(pair[0]))[1] if found else Region.START)
