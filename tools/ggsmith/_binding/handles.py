"""The library's objects: models, projectors, views, placements and contexts."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import Error, utf8, whole
from .arrays import Floats, float_pointer
from .header import HEADER
from .library import checked, library, take_json, text_at

ADD_SPECIAL = HEADER.constant("GS_ADD_SPECIAL")
PARSE_SPECIAL = HEADER.constant("GS_PARSE_SPECIAL")
PARSE_ESCAPES = HEADER.constant("GS_PARSE_ESCAPES")
IMAGE_TOKEN = HEADER.constant("GS_IMAGE_TOKEN")
GENERATES, EMBEDS, RERANKS = map(HEADER.constant, ("GS_GENERATES", "GS_EMBEDS", "GS_RERANKS"))
_TOKEN_CONTROL = HEADER.constant("GS_TOKEN_CONTROL")
_TOKEN_END = HEADER.constant("GS_TOKEN_END")


class Handle:
    """Owns a pointer, which is freed by `close` or when the handle is dropped. Those that need it are freed first."""

    def __init__(
        self, path: str, pointer: int | None, free: Callable[[int], None], needs: Sequence["Handle"] = ()
    ) -> None:
        self.path = path  # of the model
        self._pointer = checked(pointer)
        self._needs = needs  # keeps them from being dropped
        self._cleanup = ExitStack()
        self._cleanup.callback(free, self._pointer)
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        self._finalizer.atexit = False  # a daemon thread may still be inside the library
        for needed in needs:
            needed.before_closing(self._finalizer)

    def before_closing(self, action: Callable[[], object]) -> None:
        self._cleanup.callback(action)

    def close(self) -> None:
        self._finalizer()

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise Error(f"{self.path} has been closed. Open it again.")

    @property
    def pointer(self) -> int:
        self.check_open()
        return self._pointer


def _in_this_process(free: Callable[[int], None]) -> Callable[[int], None]:
    """Threads and devices do not survive a fork, so a child leaves them alone."""
    process = os.getpid()

    def free_unless_forked(pointer: int) -> None:
        if os.getpid() == process:
            free(pointer)

    return free_unless_forked


def _log_warning(address: int | None) -> None:
    if address:
        logging.getLogger("ggsmith").warning(ctypes.string_at(address).decode(errors="replace"))


class ModelHandle(Handle):
    """Threads may share it. Each call holds `lock`, so that `close` waits for it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(os.fspath(path), library().gs_model_open(os.fsencode(path)), library().gs_model_close)
        self.lock = threading.RLock()
        self.vocab_size = self._property("GS_VOCAB_SIZE")
        self.width = self._property("GS_WIDTH")
        self.trained_context = self._property("GS_TRAINED_CONTEXT")
        self.purpose = self._property("GS_PURPOSE")
        self.vector_width = self._property("GS_VECTOR_WIDTH")
        self.length_limit = self._property("GS_TEXT_LIMIT") or self.trained_context
        self.adds_space = bool(self._property("GS_ADDS_SPACE"))
        self.bos_token = self._token_property("GS_BOS_TOKEN")
        self.eos_token = self._token_property("GS_EOS_TOKEN")
        _log_warning(library().gs_model_warning(self.pointer))

    def close(self) -> None:
        with self.lock:
            super().close()

    def _property(self, name: str) -> int:
        return int(library().gs_model_property(self.pointer, HEADER.constant(name)))

    def _token_property(self, name: str) -> int | None:
        token = self._property(name)
        return token if token >= 0 else None

    def check_purpose(self, wanted: int) -> None:
        """Refuses with the name of the right command, before a context is made."""
        with self.lock:
            checked(library().gs_check_purpose(self.pointer, wanted))

    def describe_plan(self) -> dict[str, Any]:
        with self.lock:
            return take_json(library().gs_describe_plan(self.pointer))

    def string(self, key: str) -> bytes | None:
        """From the file's metadata."""
        length = ctypes.c_size_t()
        with self.lock:
            address = library().gs_model_string(self.pointer, key.encode(), ctypes.byref(length))
            return None if address is None else ctypes.string_at(address, length.value)

    def sampling(self, fallbacks: dict[str, float]) -> dict[str, Any]:
        """These fields of gs_sampling, with the file's own values where it has them."""
        options = HEADER.options("gs_sampling", **fallbacks)
        with self.lock:
            checked(library().gs_model_sampling(self.pointer, options))
        found = {name: getattr(options, name) for name in fallbacks}
        return {name: float(f"{v:.7g}") if isinstance(v, float) else v for name, v in found.items()}

    def tokenize(self, text: bytes, flags: int) -> list[int]:
        ids = (ctypes.c_int32 * (4 * len(text) + 2))()
        with self.lock:
            count = checked(library().gs_tokenize(self.pointer, text, len(text), flags, ids, len(ids)))
        return list(ids[:count])

    def token_bytes(self, token: int) -> bytes:
        token, length = whole("a token id", int(token)), ctypes.c_size_t()
        with self.lock:
            address = checked(library().gs_token_bytes(self.pointer, token, ctypes.byref(length)))
            return ctypes.string_at(address, length.value)

    def _token_flags(self, token: int) -> int:
        with self.lock:
            return int(library().gs_token_flags(self.pointer, token))

    def is_control(self, token: int) -> bool:
        """Whether it is markup or padding, and not text to show."""
        return bool(self._token_flags(token) & _TOKEN_CONTROL)

    def is_end(self, token: int) -> bool:
        return bool(self._token_flags(token) & _TOKEN_END)


class Bitmap(NamedTuple):
    width: int
    height: int
    rgb: bytes  # [height][width][3]


def _bitmap_struct(bitmap: Bitmap) -> ctypes.Structure:
    return HEADER.struct("gs_bitmap")(width=bitmap.width, height=bitmap.height, rgb=bitmap.rgb)


class MarkedText(NamedTuple):
    """A text with one marker for each picture. Tokenizing it needs no pixels."""

    text: bytes
    flags: int
    sizes: Sequence[tuple[int, int]]  # width and height


def _prompt_struct(text: MarkedText, bitmaps: Sequence[Bitmap] = ()) -> ctypes.Structure:
    struct = HEADER.struct("gs_bitmap")
    images = (struct * len(text.sizes))(*(struct(width=width, height=height) for width, height in text.sizes))
    for number, bitmap in enumerate(bitmaps):
        images[number] = _bitmap_struct(bitmap)
    fields = {"text": text.text, "length": len(text.text), "flags": text.flags}
    return HEADER.options("gs_prompt", **fields, images=images, image_count=len(images))


class ProjectorHandle(Handle):
    """Threads may share it. It is closed with its model."""

    def __init__(self, model: ModelHandle, path: str | os.PathLike[str]) -> None:
        self._lock = model.lock
        with self._lock:
            pointer = library().gs_projector_open(model.pointer, os.fsencode(path))
            super().__init__(model.path, pointer, library().gs_projector_close, [model])
            _log_warning(library().gs_projector_warning(self.pointer))
            self.is_causal = bool(library().gs_projector_is_causal(self.pointer))

    def measure_image(self, width: int, height: int) -> dict[str, int]:
        """The fields of gs_image_shape."""
        width, height = whole("the width", width), whole("the height", height)
        shape = HEADER.struct("gs_image_shape")()
        with self._lock:
            checked(library().gs_measure_image(self.pointer, width, height, shape))
        return {name: getattr(shape, name) for name, *_ in shape._fields_}

    def count_pixel_values(self, width: int, height: int) -> int:
        shape = self.measure_image(width, height)
        overview = shape["overview_width"] * shape["overview_height"]
        tiles = shape["tile_columns"] * shape["tile_rows"]
        return 3 * (overview + tiles * shape["tile_width"] * shape["tile_height"])

    def prepare_image(self, bitmap: Bitmap, pixels: Floats) -> None:
        """Writes the tower's input."""
        target = float_pointer(pixels, self.count_pixel_values(bitmap.width, bitmap.height))
        with self._lock:
            checked(library().gs_prepare_image(self.pointer, _bitmap_struct(bitmap), target))

    def count_tokens(self, text: MarkedText) -> int:
        with self._lock:
            return int(checked(library().gs_tokenize_prompt(self.pointer, _prompt_struct(text), None, 0)))

    def tokenize(self, text: MarkedText) -> list[int]:
        """With IMAGE_TOKEN for each token of a picture."""
        ids = (ctypes.c_int32 * self.count_tokens(text))()
        with self._lock:
            checked(library().gs_tokenize_prompt(self.pointer, _prompt_struct(text), ids, len(ids)))
        return list(ids)


class ViewsHandle(Handle):
    """A picture at the tower's size. Resizing takes long and holds no lock, so the caller keeps the model open."""

    def __init__(self, projector: ProjectorHandle, bitmap: Bitmap) -> None:
        pointer = library().gs_views_create(projector.pointer, _bitmap_struct(bitmap))
        super().__init__(projector.path, pointer, library().gs_views_free)


@dataclass(frozen=True, kw_only=True)
class PlacementOptions:
    gpu_layers: int  # -1 is the whole model, if there is a GPU
    device: str
    overrides: str

    def __post_init__(self) -> None:
        whole("the number of GPU layers", self.gpu_layers, -1)
        for text in (self.device, self.overrides):
            utf8(text)


class PlacementHandle(Handle):
    def __init__(self, model: ModelHandle, projector: ProjectorHandle | None, options: PlacementOptions) -> None:
        struct = HEADER.options(
            "gs_placement_options",
            gpu_layers=options.gpu_layers,
            device=utf8(options.device),
            overrides=utf8(options.overrides),
        )
        needs = [model, projector] if projector else [model]
        with model.lock:
            pointer = library().gs_place(model.pointer, projector.pointer if projector else None, struct)
            super().__init__(model.path, pointer, _in_this_process(library().gs_placement_free), needs)


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    spec_type: str | None = None
    model: str | os.PathLike[str] | None = None
    longest: int | None = None
    shortest: int = 0

    def fields(self) -> dict[str, bytes | int | None]:
        """Those of gs_context_options."""
        most = HEADER.constant("GS_MAX_DRAFT")
        return {
            "spec_type": None if self.spec_type is None else utf8(self.spec_type),
            "draft_model": None if self.model is None else os.fsencode(self.model),
            "longest_draft": 0 if self.longest is None else whole("the longest draft", self.longest, 1, most),
            "shortest_draft": whole("the shortest draft", self.shortest, 0, most),
        }


class Drafts(NamedTuple):
    """The fields of gs_drafts."""

    next: int
    drafted: int
    accepted: int


@dataclass(frozen=True, kw_only=True)
class ContextOptions:
    length: int  # 0 is the library's choice
    sequences: int
    threads: int
    key_type: str
    value_type: str
    adapters: Sequence[tuple[Handle, float]] = ()  # each with its scale
    drafts: DraftOptions = DraftOptions()

    def __post_init__(self) -> None:
        for text in (self.key_type, self.value_type):
            utf8(text)


class Input(NamedTuple):
    token: int
    sequence: int
    wants_logits: bool


class PromptChoice(NamedTuple):
    """With neither, it is the model's default."""

    name: str | None = None
    text: str | None = None


def _embedding_options(prompt: PromptChoice) -> ctypes.Structure:
    if any(each is not None and (not isinstance(each, str) or "\0" in each) for each in prompt):
        raise Error("the prompt or its name is not plain text. Give a string without zero bytes.")
    name, text = (None if each is None else utf8(each) for each in prompt)
    return HEADER.options("gs_embedding_options", prompt_name=name, prompt=text)


class ContextHandle(Handle):
    """It serves one call at a time, in the process that made it. The caller keeps the model open during a call."""

    def __init__(self, model: ModelHandle, placement: PlacementHandle, options: ContextOptions) -> None:
        self._model = model
        with model.lock:
            entry = HEADER.struct("gs_scaled_adapter")
            scaled = [entry(adapter.pointer, scale) for adapter, scale in options.adapters]
            struct = HEADER.options(
                "gs_context_options",
                length=options.length,
                sequences=options.sequences,
                threads=options.threads,
                placement=placement.pointer,
                key_type=utf8(options.key_type),
                value_type=utf8(options.value_type),
                adapters=(entry * len(scaled))(*scaled),
                adapter_count=len(scaled),
                **options.drafts.fields(),
            )
            pointer = library().gs_context_create(model.pointer, struct)
            super().__init__(model.path, pointer, _in_this_process(library().gs_context_free), [model, placement])
            self.length = int(library().gs_context_length(self.pointer))
            self.device = text_at(library().gs_context_device(self.pointer))

    @property
    def warning(self) -> str | None:
        """Why the CPU took over from a GPU."""
        address = library().gs_context_warning(self.pointer)
        return None if address is None else text_at(address)

    def truncate(self, sequence: int, length: int) -> None:
        checked(library().gs_truncate(self.pointer, sequence, length))

    def reused_length(self, sequence: int, added: int) -> int:
        return int(library().gs_reused_length(self.pointer, sequence, added))

    def drafts(self, sequence: int) -> Drafts:
        found = HEADER.struct("gs_drafts")()
        checked(library().gs_sequence_drafts(self.pointer, sequence, found))
        return Drafts(found.next, found.drafted, found.accepted)

    def copy_sequence(self, source: int, target: int, length: int) -> None:
        checked(library().gs_copy_sequence(self.pointer, source, target, length))

    def eval(self, inputs: Sequence[Input], logits: Floats) -> None:
        """`logits` gets a row for each input that wants one."""
        struct = HEADER.struct("gs_input")
        structs = (struct * len(inputs))(*(struct(**each._asdict()) for each in inputs))
        rows = sum(each.wants_logits for each in inputs)
        target = float_pointer(logits, rows * self._model.vocab_size)
        checked(library().gs_eval(self.pointer, structs, len(structs), target))

    def run_texts(
        self, texts: Sequence[bytes], query: bytes | None, prompt: PromptChoice, results: Floats
    ) -> list[tuple[int, int]]:
        """`results` gets vectors, or with a query scores. Returns the fields of each text's gs_text_count."""
        string, options = HEADER.struct("gs_string"), _embedding_options(prompt)
        strings = (string * len(texts))(*(string(text, len(text)) for text in texts))
        counts = (HEADER.struct("gs_text_count") * len(texts))()
        target = float_pointer(results, len(texts) * (self._model.vector_width if query is None else 1))
        if query is None:
            checked(library().gs_embed(self.pointer, strings, len(texts), options, target, counts))
        else:
            given = string(query, len(query))
            checked(library().gs_rerank(self.pointer, given, strings, len(texts), options, target, counts))
        return [(count.tokens, count.dropped) for count in counts]

    def embed_tokens(self, texts: Sequence[Sequence[int]], vectors: Floats) -> None:
        flat = [id_ for text in texts for id_ in text]
        ids, lengths = (ctypes.c_int32 * len(flat))(*flat), (ctypes.c_int32 * len(texts))(*map(len, texts))
        target = float_pointer(vectors, len(texts) * self._model.vector_width)
        checked(library().gs_embed_tokens(self.pointer, ids, lengths, len(texts), target))

    def eval_part(
        self,
        projector: ProjectorHandle,
        sequence: int,
        text: MarkedText,
        bitmaps: Sequence[Bitmap],
        part: range,
        wanted: int,
        logits: Floats,
    ) -> None:
        """Appends these tokens of the text. `logits` gets the rows of the last `wanted`."""
        target = float_pointer(logits, wanted * self._model.vocab_size)
        struct = _prompt_struct(text, bitmaps)
        checked(
            library().gs_eval_prompt_part(
                self.pointer, projector.pointer, sequence, struct, part.start, part.stop, wanted, target
            )
        )

    def eval_views(self, views: ViewsHandle, sequence: int, part: range, logits: "Floats | None") -> int:
        """Appends as many of these tokens of the picture as one more view allows, and returns their count."""
        target = None if logits is None else float_pointer(logits, self._model.vocab_size)
        end: int = checked(
            library().gs_eval_views(self.pointer, views.pointer, sequence, part.start, part.stop, target)
        )
        return end - part.start

    def encode_image(self, projector: ProjectorHandle, bitmap: Bitmap, embeddings: Floats) -> None:
        tokens = projector.measure_image(bitmap.width, bitmap.height)["tokens"]
        target = float_pointer(embeddings, tokens * self._model.width)
        checked(library().gs_encode_image(self.pointer, projector.pointer, _bitmap_struct(bitmap), target))
