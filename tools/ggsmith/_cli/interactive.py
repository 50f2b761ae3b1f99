"""The chat in a terminal. Each line is a turn, and only replies go to stdout."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._errors import Error
from .._generate.replies.deltas import CallDelta, Delta, joined
from .answering import Answerer
from .reports import printable

_HELP = "Commands: /image FILE, /system TEXT, /clear, /exit. A \\ at the end joins lines, and Ctrl-C stops a reply."


def _read_line(cue: str) -> str:
    """input() writes its cue to stdout, which may be a file that is meant for the replies."""
    if sys.stdout.isatty():
        return input(cue)
    print(cue, end="", file=sys.stderr, flush=True)
    return input()


def _turns(first_cue: Callable[[], str]) -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and a history
        print(_HELP, file=sys.stderr)
    earlier = ""
    with contextlib.suppress(EOFError):
        while True:
            cue = "  " if earlier else first_cue()
            line = _read_line(cue if is_terminal else "")
            if line.endswith("\\"):
                earlier += f"{line[:-1]}\n"
            else:
                yield earlier + line
                earlier = ""
    yield earlier


class Chat:
    def __init__(self, answerer: Answerer, pictures: list[dict[str, Any]]) -> None:
        self._model, self._answerer = answerer.model, answerer
        self._unanswered: list[CallDelta] = []  # the next turns are their results
        self._pictures = pictures  # the parts that go before the next text
        self._system: list[dict[str, Any]] = []
        self._messages: list[dict[str, Any]] = []

    def run(self) -> None:
        self._answerer.plan([{"role": "user", "content": "?"}]).constraint()  # faults show before the first turn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for turn in _turns(lambda: f"{self._unanswered[0].name}> " if self._unanswered else "> "):
            if turn.strip() == "/exit":
                return
            try:
                self._take(turn)
            except KeyboardInterrupt:
                print(flush=True)
            except Error as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {printable(str(error))}", file=sys.stderr)

    def _take(self, turn: str) -> None:
        command, _, argument = turn.strip().partition(" ")
        if command == "/clear":
            self._messages, self._pictures, self._unanswered = [], [], []
        elif command == "/system":
            self._system = [{"role": "system", "content": argument}] if argument else []
        elif command == "/image":
            from .._generate.images import read_image

            image = read_image(Path(argument.strip(" '\"")).expanduser())
            self._model.projector.measure_image(*image.size)  # refuses a model that takes none
            self._pictures.append({"type": "image", "image": image})
        elif command and self._unanswered:
            result = {"role": "tool", "tool_call_id": self._unanswered[0].id, "content": turn}
            if len(self._unanswered) == 1:
                self._reply(result)
            else:
                self._messages, self._unanswered = [*self._messages, result], self._unanswered[1:]
        elif command:
            parts = [*self._pictures, {"type": "text", "text": turn}]
            self._reply({"role": "user", "content": parts if self._pictures else turn})
            self._pictures = []

    def _reply(self, message: dict[str, Any]) -> None:
        messages = [*self._messages, message]
        plan = self._answerer.plan(self._system + messages)
        prompt = plan.prompt
        if len(prompt) >= self._model.context.length:
            raise Error(
                f"the conversation has {len(prompt)} tokens, and fills the context of {self._model.context.length}. "
                "Start a new one with /clear, or set a larger context with -c."
            )
        deltas: list[Delta] = []
        try:
            self._answerer.print_reply(plan, deltas, reuses_cache=True)
        except KeyboardInterrupt:
            if not deltas:  # the turn is taken back, or the next would have to read it after all
                raise
            print(flush=True)
        reply = joined(deltas)
        # A template writes its own space before a reply.
        reply.content, reply.calls = reply.content.removeprefix(" "), [call for call in reply.calls if call.is_whole]
        self._messages, self._unanswered = [*messages, reply.as_message()], reply.calls
