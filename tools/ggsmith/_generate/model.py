import codecs
import ctypes
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from .._binding import native as _native
from .._binding.native import checked, whole
from .._errors import Error, utf8
from .context import Context, Piece
from .prompts import MARKER, ImageSource, Prompt, bitmap_of, cut_at_markers, keys_of
from .sampling import Sampler, Sampling
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from .chat import ChatTemplate
    from .grammar import Grammars

_DEFAULT_SAMPLING = Sampling()


def _checked_ids(ids: Iterable[int]) -> list[int]:
    return [whole("a token id", int(id_)) for id_ in ids]


class Model:
    """A GGUF model and the one sequence that it is working on.

    `context` is the most tokens in that sequence: by default the model's trained length, up to 32,768.
    `mmproj` is the model's projector file, for prompts with pictures.
    `gpu_layers`, `device` and `override_tensor` are -ngl, --device and -ot.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mmproj: str | os.PathLike[str] | None = None,
        context: int | None = None,
        threads: int | None = None,
        cache_type_k: str = "f16",
        cache_type_v: str = "f16",
        gpu_layers: int | None = None,
        device: str | None = None,
        override_tensor: str | None = None,
    ) -> None:
        self._path, self._library = os.fspath(path), _native.library()
        self._options = _native.ContextOptions(
            ctypes.sizeof(_native.ContextOptions),
            whole("the context length", context or 0),
            1,
            _native.thread_count(threads),
            None,
            utf8(cache_type_k),
            utf8(cache_type_v),
        )
        self._where = _native.PlacementOptions(
            ctypes.sizeof(_native.PlacementOptions),
            whole("the number of GPU layers", -1 if gpu_layers is None else gpu_layers, -1),
            utf8(device or ""),
            utf8(override_tensor or ""),
        )
        self._lock = threading.RLock()  # the library runs without the GIL
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._release.atexit = False  # a daemon thread may still be inside the library
        self._model = checked(self._library.gs_model_open(os.fsencode(path)))
        self._resources.callback(self._library.gs_model_close, self._model)
        self._projector = (
            0 if mmproj is None else checked(self._library.gs_projector_open(self._model, os.fsencode(mmproj)))
        )
        self._resources.callback(self._library.gs_projector_close, self._projector)
        self._context: Context | None = None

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

    def _new_context(self, sequences: int, default_length: int = 0) -> Context:
        options = _native.ContextOptions.from_buffer_copy(self._options)
        options.sequences, options.length = sequences, options.length or default_length
        with self._lock:
            self._call("gs_model_property", _native.WIDTH)  # refuses a closed model
            context = Context(self._model, self._projector, self._where, options)
            self._resources.callback(context.close)
        return context

    def _own_context(self) -> Context:
        """It is made on first use: tokenizing needs no threads, no cache and no device."""
        with self._lock:
            if not (self._context and self._context.process == os.getpid() and self._release.alive):
                self._context = self._new_context(1)
            return self._context

    def _call_projector(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            if not self.vocab_size or not self._projector:  # the first refuses a closed model
                raise Error(
                    f"{self._path} was opened without a projector, so it takes no images. Give its mmproj file."
                )
            return checked(getattr(self._library, name)(self._projector, *arguments))

    def _bytes(self, name: str, argument: Any) -> bytes | None:
        length = ctypes.c_size_t()
        with self._lock:
            address = self._call(name, argument, ctypes.byref(length))
            return None if address is None else ctypes.string_at(address, length.value)

    @property
    def vocab_size(self) -> int:
        return int(self._call("gs_model_property", _native.VOCAB_SIZE))

    @property
    def device(self) -> str:
        return self._own_context().device

    @property
    def context(self) -> int:
        return self._own_context().length

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the BOS or EOS that the model asks for. `parse_special` reads control tokens."""
        return self._tokenize(utf8(text), _native.ADD_SPECIAL * add_special | _native.PARSE_SPECIAL * parse_special)

    def _tokenize(self, text: bytes, flags: int) -> list[int]:
        ids = (ctypes.c_int32 * (4 * len(text) + 2))()
        return list(ids[: checked(self._call("gs_tokenize", text, len(text), flags, ids, len(ids)))])

    def detokenize(self, ids: Iterable[int]) -> str:
        """Leaves out the space that a SentencePiece model puts before a text."""
        text = b"".join(map(self._token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._call("gs_model_property", _native.ADDS_SPACE) else text

    def _token_bytes(self, token: int) -> bytes:
        return checked(self._bytes("gs_token_bytes", whole("a token id", int(token))))

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        flags = [self._call("gs_token_flags", id_) for id_ in range(self.vocab_size)]
        controls, ends = (
            frozenset(id_ for id_, own in enumerate(flags) if own & flag)
            for flag in (_native.TOKEN_CONTROL, _native.TOKEN_END)
        )
        model = weakref.proxy(self)  # a cycle would keep the file open until the next collection
        return Vocabulary(
            list(map(self._token_bytes, range(len(flags)))), controls, ends, lambda text: model._tokenize(text, 0)
        )

    @functools.cached_property
    def _grammars(self) -> "Grammars":
        from .grammar import Grammars

        return Grammars(self._vocabulary)

    def _special_text(self, role: int) -> str | None:
        return self.detokenize([id_]) if (id_ := self._call("gs_model_property", role)) >= 0 else None

    @property
    def _template_source(self) -> bytes | None:
        return self._bytes("gs_model_string", b"tokenizer.chat_template")

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from .chat import ChatTemplate

        roles = {"bos_token": _native.BOS_TOKEN, "eos_token": _native.EOS_TOKEN}
        named = {name: text for name, role in roles.items() if (text := self._special_text(role)) is not None}
        controls = (id_ for id_ in range(self.vocab_size) if self._call("gs_token_flags", id_) & _native.TOKEN_CONTROL)
        control_texts = [text for id_ in controls if (text := self.detokenize([id_]))]
        return ChatTemplate((self._template_source or b"").decode(), control_texts, **named)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | Prompt:
        """A conversation in the model's template, up to the assistant's turn. Messages stay plain text.

        The result is ids, unless a message's content is a list with a part {"type": "image", "image": ...}.
        """
        return self._chat_prompt(messages, False, {})

    def _chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], continues: bool, options: Mapping[str, Any]
    ) -> list[int] | Prompt:
        from .chat import images_in

        if self._template_source is None:
            raise Error(f"{self._path} has no chat template. Use an instruction-tuned model, or give a plain prompt.")
        images = images_in(messages)
        try:
            prompt = self._template.render(messages, len(images), continues, options)
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(
                f"{self._path}: the chat template failed: {error}. Change the messages, or give a plain prompt."
            ) from None
        flags = _native.PARSE_SPECIAL | _native.PARSE_ESCAPES
        if not images:
            return self._tokenize(prompt, flags)
        # As in the processors, a template that writes no BOS gets the one that the model asks for.
        has_bos = prompt.startswith((self._special_text(_native.BOS_TOKEN) or "").encode())
        return self._with_ids(Prompt(prompt, flags if has_bos else flags | _native.ADD_SPECIAL, images))

    def prompt(self, text: str, images: Sequence[ImageSource]) -> Prompt:
        """A text with a marker, <__media__> or [img-N], for each image: a path or a Pillow image."""
        texts, images = cut_at_markers(text, images)
        return self._with_ids(Prompt(utf8(MARKER.join(texts)), _native.ADD_SPECIAL, images))

    def _with_ids(self, prompt: Prompt) -> Prompt:
        ids = (ctypes.c_int32 * self._call_projector("gs_tokenize_prompt", ctypes.byref(prompt._native), None, 0))()
        self._call_projector("gs_tokenize_prompt", ctypes.byref(prompt._native), ids, len(ids))
        prompt._set_ids(list(ids), lambda width, height: self.measure_image(width, height)["tokens"])
        return prompt

    def measure_image(self, width: int, height: int) -> dict[str, int]:
        """The tokens and tiles that a picture of this size gets."""
        shape = _native.ImageShape()
        self._call_projector(
            "gs_measure_image", whole("the width", width), whole("the height", height), ctypes.byref(shape)
        )
        return {name: getattr(shape, name) for name in shape.NAMES}

    def embed_image(self, image: ImageSource) -> "NDArray[np.float32]":
        """A picture's tokens as the text model gets them: [tokens, its width]."""
        import numpy as np

        bitmap = bitmap_of(image)
        shape = (
            self.measure_image(bitmap.width, bitmap.height)["tokens"],
            self._call("gs_model_property", _native.WIDTH),
        )
        embeddings = np.empty(shape, np.float32)
        with self._lock:
            self._own_context().encode_image(bitmap, embeddings.ctypes)
        return embeddings

    def reset(self) -> None:
        """Empties the sequence."""
        with self._lock:
            self._own_context().truncate(0, 0)

    def _append(self, ids: Sequence[int] | Prompt, wanted: int, logits: Any, first: int = 0) -> None:
        """Appends the ids from `first` on, and gets the logits of the last `wanted`."""
        with self._lock:
            if not isinstance(ids, Prompt):
                self._own_context().append([Piece(0, _checked_ids(ids[first:]), wanted)], logits)
            elif self._call_projector("gs_tokenize_prompt", ctypes.byref(ids._native), None, 0) == len(ids):
                self._own_context().append_part(0, ids, range(first, len(ids)), wanted, logits)
            else:
                raise Error(f"the prompt was made by another model. Make it with {self._path}.")

    def eval(self, ids: Sequence[int] | Prompt) -> "NDArray[np.float32]":
        """Appends tokens to the sequence, and returns the logits after each: [len(ids), vocab_size]."""
        import numpy as np

        rows = len(ids) if len(ids) <= self.context else 0  # the library refuses those before it writes
        logits = np.empty((rows, self.vocab_size), np.float32)
        self._append(ids, rows, logits.ctypes)
        return logits

    def stream(
        self,
        prompt: str | Sequence[int] | Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
        grammar: str | Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Starts a new sequence and yields its continuation, in pieces that are whole characters.

        A `grammar` is a text in GBNF or Lark, or a JSON schema as a dict.
        """
        return self._stream(prompt, max_tokens, sampling, grammar, reuses_cache=False)

    def generate(
        self,
        prompt: str | Sequence[int] | Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
        grammar: str | Mapping[str, Any] | None = None,
    ) -> str:
        """All of `stream` as one text."""
        with self._lock:
            return "".join(self.stream(prompt, max_tokens=max_tokens, sampling=sampling, grammar=grammar))

    def _stream(
        self,
        prompt: str | Sequence[int] | Prompt,
        max_tokens: int | None,
        sampling: Sampling,
        grammar: str | Mapping[str, Any] | None,
        reuses_cache: bool,
    ) -> Iterator[str]:
        if not isinstance(prompt, Prompt):
            prompt = self.tokenize(prompt) if isinstance(prompt, str) else _checked_ids(prompt)
        if not len(prompt):
            raise Error("the prompt has no tokens. Give some text.")
        limit = None if max_tokens is None else whole("the number of tokens to generate", max_tokens)
        sampler = Sampler(sampling, keys_of(prompt), None if grammar is None else self._grammars.compile(grammar))
        tokens = self._sample_tokens(prompt, sampler, limit, reuses_cache)
        shown = (token for token in tokens if not self._call("gs_token_flags", token) & _native.TOKEN_CONTROL)
        return codecs.iterdecode(map(self._token_bytes, shown), "utf-8", "replace")

    def _sample_tokens(
        self, unfed: list[int] | Prompt, sampler: Sampler, limit: int | None, reuses_cache: bool
    ) -> Iterator[int]:
        logits, log = (ctypes.c_float * self.vocab_size)(), logging.getLogger("ggsmith")
        with self._lock:
            context = self._own_context()
            context.truncate(0, first := context.reusable(0, keys_of(unfed)) if reuses_cache else 0)
            changes = context.changes
        for _ in itertools.islice(itertools.count(), limit):
            with self._lock:
                if self._own_context() is not context or context.changes != changes:
                    raise Error("the model was used for something else during this stream. Open one Model for each.")
                if len(context.held[0]) == context.length:
                    log.warning(
                        f"stopped because the context of {context.length} tokens is full. Set a larger one with -c."
                    )
                    return
                self._append(unfed, 1, logits, first)
                changes = context.changes
            token = sampler.pick(logits)
            if self._call("gs_token_flags", token) & _native.TOKEN_END:
                return
            unfed, first = [token], 0
            yield token
        if sampler.constraint and not sampler.constraint.is_complete:
            log.warning(f"stopped after {limit} tokens, before the grammar was complete. Allow more with -n.")
