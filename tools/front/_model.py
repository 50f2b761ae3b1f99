import codecs
import ctypes
import itertools
import logging
import os
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._errors import Error, utf8
from ._native import checked, whole
from ._prompts import MARKER, ImageSource, Prompt, bitmap_of, cut_at_markers
from ._sampling import Sampling, native_options

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_DEFAULT_SAMPLING = Sampling()


def _free_in(process: int, free: Callable[[int], None], handle: int) -> None:
    if process == os.getpid():
        free(handle)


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
        self._warning: bytes | None = None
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

    def _own_context(self) -> int:
        """It is made on first use: tokenizing needs no threads, no cache and no device."""
        if self._context_process != os.getpid() or not self._release.alive:  # threads do not survive a fork
            with ExitStack() as made:
                self._options.placement = checked(self._call("gs_place", self._projector, ctypes.byref(self._where)))
                made.callback(_free_in, os.getpid(), self._library.gs_placement_free, self._options.placement)
                self._context = checked(self._call("gs_context_create", ctypes.byref(self._options)))
                made.callback(_free_in, os.getpid(), self._library.gs_context_free, self._context)
                self._resources.push(made.pop_all())
            self._context_process = os.getpid()
        if (warning := self._library.gs_context_warning(self._context)) != self._warning and warning:
            logging.getLogger("ggsmith").warning(os.fsdecode(warning))
        self._warning = warning
        return self._context

    def _call_context(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            return checked(getattr(self._library, name)(self._own_context(), *arguments))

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
        with self._lock:
            return str(self._library.gs_context_device(self._own_context()).decode())

    @property
    def context(self) -> int:
        return int(self._call_context("gs_context_length"))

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

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | Prompt:
        """A conversation in the model's template, up to the assistant's turn. Messages stay plain text.

        The result is ids, unless a message's content is a list with a part {"type": "image", "image": ...}.
        """
        from ._chat import images_in, render

        template = self._bytes("gs_model_string", b"tokenizer.chat_template")
        if template is None:
            raise Error(f"{self._path} has no chat template. Use an instruction-tuned model, or leave out --chat.")
        images = images_in(messages)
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
        flags = _native.PARSE_SPECIAL | _native.PARSE_ESCAPES
        if not images:
            return self._tokenize(prompt, flags)
        # As in the processors, a template that writes no BOS gets the one that the model asks for.
        has_bos = prompt.startswith(named.get("bos_token", "").encode())
        return self._with_ids(Prompt(prompt, flags if has_bos else flags | _native.ADD_SPECIAL, images))

    def prompt(self, text: str, images: Sequence[ImageSource]) -> Prompt:
        """A text with a marker, <__media__> or [img-N], for each image: a path or a Pillow image."""
        texts, images = cut_at_markers(text, images)
        return self._with_ids(Prompt(utf8(MARKER.join(texts)), _native.ADD_SPECIAL, images))

    def _with_ids(self, prompt: Prompt) -> Prompt:
        ids = (ctypes.c_int32 * self._call_projector("gs_tokenize_prompt", ctypes.byref(prompt._native), None, 0))()
        self._call_projector("gs_tokenize_prompt", ctypes.byref(prompt._native), ids, len(ids))
        prompt.ids = list(ids)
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
        self._call_context("gs_encode_image", self._projector, ctypes.byref(bitmap), embeddings.ctypes)
        return embeddings

    def reset(self) -> None:
        """Empties the sequence."""
        with self._lock:
            self._call_context("gs_truncate", 0, 0)
            self._changes += 1

    def _append(self, ids: Sequence[int] | Prompt, wanted: int, logits: Any) -> None:
        """Gets the logits of the last `wanted` ids."""
        with self._lock:
            if isinstance(ids, Prompt):
                if self._call_projector("gs_tokenize_prompt", ctypes.byref(ids._native), None, 0) != len(ids):
                    raise Error(f"the prompt was made by another model. Make it with {self._path}.")
                self._call_context("gs_eval_prompt", self._projector, 0, ctypes.byref(ids._native), wanted, logits)
            else:
                inputs = [
                    _native.Input(whole("a token id", int(id_)), 0, i >= len(ids) - wanted) for i, id_ in enumerate(ids)
                ]
                self._call_context("gs_eval", (_native.Input * len(ids))(*inputs), len(ids), logits)
            self._changes += 1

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
    ) -> Iterator[str]:
        """Starts a new sequence and yields its continuation, in pieces that are whole characters."""
        if not isinstance(prompt, Prompt):
            prompt = (
                self.tokenize(prompt) if isinstance(prompt, str) else [whole("a token id", int(id_)) for id_ in prompt]
            )
        if not len(prompt):
            raise Error("the prompt has no tokens. Give some text.")
        limit = None if max_tokens is None else whole("the number of tokens to generate", max_tokens)
        tokens = itertools.islice(self._sample_tokens(prompt, native_options(sampling)), limit)
        shown = (token for token in tokens if not self._call("gs_token_flags", token) & _native.TOKEN_CONTROL)
        return codecs.iterdecode(map(self._token_bytes, shown), "utf-8", "replace")

    def generate(
        self,
        prompt: str | Sequence[int] | Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
    ) -> str:
        """All of `stream` as one text."""
        with self._lock:
            return "".join(self.stream(prompt, max_tokens=max_tokens, sampling=sampling))

    def _sample_tokens(self, unfed: Sequence[int] | Prompt, options: _native.SamplingOptions) -> Iterator[int]:
        logits, fed = (ctypes.c_float * self.vocab_size)(), 0
        history = array("i", (id_ for id_ in (unfed.ids if isinstance(unfed, Prompt) else unfed) if id_ >= 0))
        self.reset()
        changes = self._changes
        while not fed or fed < self.context:
            with self._lock:
                if self._changes != changes:
                    raise Error("the model was used for something else during this stream. Open one Model for each.")
                self._append(unfed, 1, logits)
                fed, changes = fed + len(unfed), self._changes
            token = checked(self._library.gs_sample(ctypes.byref(options), logits, len(logits), *history.buffer_info()))
            if self._call("gs_token_flags", token) & _native.TOKEN_END:
                return
            history.extend(unfed := [token])
            yield token
        logging.getLogger("ggsmith").warning(
            f"stopped because the context of {self.context} tokens is full. Set a larger one with -c."
        )
