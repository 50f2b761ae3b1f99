import codecs
import ctypes
import itertools
import logging
import os
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._errors import Error
from ._native import checked, whole
from ._sampling import Sampling, native_options

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_DEFAULT_SAMPLING = Sampling()


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise Error("the text is not valid UTF-8. Save it as UTF-8.") from None


def _free_context(context: int, process: int) -> None:
    if process == os.getpid():
        _native.library().gs_context_free(context)


class Model:
    """A GGUF model and the one sequence that it is working on.

    `context` is the most tokens in that sequence: by default the model's trained length, up to 32,768.
    """

    def __init__(self, path: str | os.PathLike[str], *, context: int | None = None, threads: int | None = None) -> None:
        self._path, self._library = os.fspath(path), _native.library()
        self._options = _native.ContextOptions(
            ctypes.sizeof(_native.ContextOptions),
            whole("the context length", context or 0),
            1,
            _native.thread_count(threads),
        )
        self._lock = threading.RLock()  # the library runs without the GIL
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._release.atexit = False  # a daemon thread may still be inside the library
        self._model = checked(self._library.gs_model_open(os.fsencode(path)))
        self._resources.callback(self._library.gs_model_close, self._model)
        self._context = self._context_process = 0
        self._changes = 0

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, name: str, *arguments: Any) -> Any:
        """Calls a function of the library with the model as its first argument."""
        with self._lock:
            if not self._release.alive:
                raise Error(f"{self._path} has been closed. Open it again.")
            return getattr(self._library, name)(self._model, *arguments)

    def _call_context(self, name: str, *arguments: Any) -> Any:
        """The same with the context, which is made on first use: tokenizing needs no threads and no cache."""
        with self._lock:
            if self._context_process != os.getpid() or not self._release.alive:  # threads do not survive a fork
                self._context = checked(self._call("gs_context_create", ctypes.byref(self._options)))
                self._context_process = os.getpid()
                self._resources.callback(_free_context, self._context, self._context_process)
            return checked(getattr(self._library, name)(self._context, *arguments))

    def _bytes(self, name: str, argument: Any) -> bytes | None:
        length = ctypes.c_size_t()
        with self._lock:
            address = self._call(name, argument, ctypes.byref(length))
            return None if address is None else ctypes.string_at(address, length.value)

    @property
    def vocab_size(self) -> int:
        return int(self._call("gs_model_property", _native.VOCAB_SIZE))

    @property
    def context(self) -> int:
        return int(self._call_context("gs_context_length"))

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the BOS or EOS that the model asks for. `parse_special` reads control tokens."""
        return self._tokenize(_utf8(text), _native.ADD_SPECIAL * add_special | _native.PARSE_SPECIAL * parse_special)

    def _tokenize(self, text: bytes, flags: int) -> list[int]:
        ids = (ctypes.c_int32 * (4 * len(text) + 2))()
        return list(ids[: checked(self._call("gs_tokenize", text, len(text), flags, ids, len(ids)))])

    def detokenize(self, ids: Iterable[int]) -> str:
        """Leaves out the space that a SentencePiece model puts before a text."""
        text = b"".join(map(self._token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._call("gs_model_property", _native.ADDS_SPACE) else text

    def _token_bytes(self, token: int) -> bytes:
        return checked(self._bytes("gs_token_bytes", whole("a token id", int(token))))

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of a conversation in the model's template, up to the assistant's turn. Messages stay plain text."""
        from ._chat import render

        template = self._bytes("gs_model_string", b"tokenizer.chat_template")
        if template is None:
            raise Error(f"{self._path} has no chat template. Use an instruction-tuned model, or leave out --chat.")
        for field, text in (item for message in messages for item in message.items()):
            if not isinstance(text, str):
                raise Error(f"a message's {field} is a {type(text).__name__}. Give it as text.")
            _utf8(text)
        roles = {"bos_token": _native.BOS_TOKEN, "eos_token": _native.EOS_TOKEN}
        named = {
            name: self.detokenize([id_])
            for name, role in roles.items()
            if (id_ := self._call("gs_model_property", role)) >= 0
        }
        controls = (id_ for id_ in range(self.vocab_size) if self._call("gs_token_flags", id_) & _native.TOKEN_CONTROL)
        control_texts = [text for id_ in controls if (text := self.detokenize([id_]))]
        try:
            prompt = render(template.decode(), messages, control_texts, **named)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(
                f"{self._path}: the chat template failed: {error}. Change the messages, or leave out --chat."
            ) from None
        return self._tokenize(prompt, _native.PARSE_SPECIAL | _native.PARSE_ESCAPES)

    def reset(self) -> None:
        """Empties the sequence."""
        with self._lock:
            self._call_context("gs_truncate", 0, 0)
            self._changes += 1

    def _append(self, ids: Sequence[int], wanted: int, logits: Any) -> None:
        """Gets the logits of the last `wanted` ids."""
        inputs = [_native.Input(whole("a token id", int(id_)), 0, i >= len(ids) - wanted) for i, id_ in enumerate(ids)]
        with self._lock:
            self._call_context("gs_eval", (_native.Input * len(ids))(*inputs), len(ids), logits)
            self._changes += 1

    def eval(self, ids: Sequence[int]) -> "NDArray[np.float32]":
        """Appends tokens to the sequence, and returns the logits after each: [len(ids), vocab_size]."""
        import numpy as np

        rows = len(ids) if len(ids) <= self.context else 0  # the library refuses those before it writes
        logits = np.empty((rows, self.vocab_size), np.float32)
        self._append(ids, rows, logits.ctypes)
        return logits

    def stream(
        self, prompt: str | Sequence[int], *, max_tokens: int | None = None, sampling: Sampling = _DEFAULT_SAMPLING
    ) -> Iterator[str]:
        """Starts a new sequence and yields its continuation, in pieces that are whole characters."""
        history = (
            self.tokenize(prompt) if isinstance(prompt, str) else [whole("a token id", int(id_)) for id_ in prompt]
        )
        if not history:
            raise Error("the prompt has no tokens. Give some text.")
        limit = None if max_tokens is None else whole("the number of tokens to generate", max_tokens)
        tokens = itertools.islice(self._sample_tokens(array("i", history), native_options(sampling)), limit)
        shown = (token for token in tokens if not self._call("gs_token_flags", token) & _native.TOKEN_CONTROL)
        return codecs.iterdecode(map(self._token_bytes, shown), "utf-8", "replace")

    def generate(
        self, prompt: str | Sequence[int], *, max_tokens: int | None = None, sampling: Sampling = _DEFAULT_SAMPLING
    ) -> str:
        """All of `stream` as one text."""
        with self._lock:
            return "".join(self.stream(prompt, max_tokens=max_tokens, sampling=sampling))

    def _sample_tokens(self, history: "array[int]", options: _native.SamplingOptions) -> Iterator[int]:
        logits, fed = (ctypes.c_float * self.vocab_size)(), 0
        self.reset()
        changes = self._changes
        while not fed or len(history) <= self.context:
            with self._lock:
                if self._changes != changes:
                    raise Error("the model was used for something else during this stream. Open one Model for each.")
                self._append(history[fed:], 1, logits)
                fed, changes = len(history), self._changes
            token = checked(self._library.gs_sample(ctypes.byref(options), logits, len(logits), *history.buffer_info()))
            if self._call("gs_token_flags", token) & _native.TOKEN_END:
                return
            history.append(token)
            yield token
        logging.getLogger("ggsmith").warning(
            f"stopped because the context of {self.context} tokens is full. Set a larger one with -c."
        )
