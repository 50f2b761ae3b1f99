"""The chat in a terminal. Each line is a turn, and only replies go to stdout."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._errors import Error
from .._generate.prompts import Tokens
from .._generate.session import Session
from .reports import printable

_HELP = "Commands: /image FILE, /system TEXT, /clear, /exit. A \\ at the end joins lines, and Ctrl-C stops a reply."


def _read_line(cue: str) -> str:
    """input() writes its cue to stdout, which may be a file that is meant for the replies."""
    if sys.stdout.isatty():
        return input(cue)
    print(cue, end="", file=sys.stderr, flush=True)
    return input()


def _turns() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    if is_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and a history
        print(_HELP, file=sys.stderr)
    earlier = ""
    with contextlib.suppress(EOFError):
        while True:
            cue = "  " if earlier else "> "
            line = _read_line(cue if is_terminal else "")
            if line.endswith("\\"):
                earlier += f"{line[:-1]}\n"
            else:
                yield earlier + line
                earlier = ""
    yield earlier


class Chat:
    def __init__(
        self, model: Session, pictures: list[dict[str, Any]], answer: Callable[[Tokens], Iterator[str]]
    ) -> None:
        self._model, self._answer = model, answer
        self._pictures = pictures  # the parts that go before the next text
        self._system: list[dict[str, Any]] = []
        self._messages: list[dict[str, Any]] = []

    def run(self) -> None:
        self._answer(self._model.chat_prompt([{"role": "user", "content": "?"}]))  # faults show before the first turn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for turn in _turns():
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
            self._messages, self._pictures = [], []
        elif command == "/system":
            self._system = [{"role": "system", "content": argument}] if argument else []
        elif command == "/image":
            from .._generate.images import read_image

            image = read_image(Path(argument.strip(" '\"")).expanduser())
            self._model.projector.measure_image(*image.size)  # refuses a model that takes none
            self._pictures.append({"type": "image", "image": image})
        elif command:
            self._reply(turn)

    def _reply(self, text: str) -> None:
        parts = [*self._pictures, {"type": "text", "text": text}]
        messages = [*self._messages, {"role": "user", "content": parts if self._pictures else text}]
        prompt, reply = self._model.chat_prompt(self._system + messages), ""
        if len(prompt) >= self._model.context.length:
            raise Error(
                f"the conversation has {len(prompt)} tokens, and fills the context of {self._model.context.length}. "
                "Start a new one with /clear, or set a larger context with -c."
            )
        try:
            for piece in self._answer(prompt):
                reply += piece
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            if not reply:  # the turn is taken back, or the next would have to read it after all
                raise
        print(flush=True)
        # A template writes its own space before a reply.
        self._messages, self._pictures = [*messages, {"role": "assistant", "content": reply.removeprefix(" ")}], []
