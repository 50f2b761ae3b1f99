"""An open model: all that turns texts, conversations and pictures into tokens, and that makes contexts."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from .._binding.adapters import Adapters, open_adapters
from .._binding.handles import (
    ADD_SPECIAL,
    PARSE_ESCAPES,
    PARSE_SPECIAL,
    ContextHandle,
    ContextOptions,
    DraftOptions,
    ModelHandle,
    PlacementHandle,
    PlacementOptions,
    ProjectorHandle,
)
from .._binding.library import thread_count
from .._errors import Error, utf8, whole
from .context import Context
from .markers import GEMMA4_MARKERS
from .prompts import MARKER, ImagePrompt, ImageSource, Picture, Tokens, cut_at_markers, picture_of
from .turn_ends import Token, turn_ends
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from .grammar import Grammars
    from .replies.chat_format import ChatFormat
    from .replies.tools import Tool

_TEMPLATE_KEY = "tokenizer.chat_template"
_TOOL_TEMPLATE_KEY = f"{_TEMPLATE_KEY}.tool_use"


class LoadedModel:
    """It holds no sequence, and threads may share it. The arguments are those of `ggsmith.Model`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mmproj: str | os.PathLike[str] | None = None,
        lora: Adapters | None = None,
        context: int | None = None,
        threads: int | None = None,
        cache_type_k: str = "f16",
        cache_type_v: str = "f16",
        gpu_layers: int | None = None,
        device: str | None = None,
        override_tensor: str | None = None,
        spec_type: str | None = None,
        draft_model: str | os.PathLike[str] | None = None,
        longest_draft: int | None = None,
        shortest_draft: int = 0,
    ) -> None:
        self._context_options = ContextOptions(
            length=whole("the context length", context or 0),
            sequences=1,
            threads=thread_count(threads),
            key_type=cache_type_k,
            value_type=cache_type_v,
            drafts=DraftOptions(spec_type=spec_type, model=draft_model, longest=longest_draft, shortest=shortest_draft),
        )
        self._placement_options = PlacementOptions(
            gpu_layers=-1 if gpu_layers is None else gpu_layers, device=device or "", overrides=override_tensor or ""
        )
        self.handle = ModelHandle(path)
        self._projector = None if mmproj is None else ProjectorHandle(self.handle, mmproj)
        self._context_options = replace(self._context_options, adapters=open_adapters(self.handle, lora))

    def close(self) -> None:
        self.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def vocab_size(self) -> int:
        self.handle.check_open()
        return self.handle.vocab_size

    @property
    def projector(self) -> ProjectorHandle:
        self.handle.check_open()
        if not self._projector:
            raise Error(
                f"{self.handle.path} was opened without a projector, so it takes no images. Give its mmproj file."
            )
        return self._projector

    def new_context(self, sequences: int, default_length: int = 0) -> Context:
        """It is closed with the model. `default_length` holds if the model was opened without a length."""
        length = self._context_options.length or default_length
        options = replace(self._context_options, sequences=sequences, length=length)
        placement = PlacementHandle(self.handle, self._projector, self._placement_options)
        try:
            handle = ContextHandle(self.handle, placement, options)
        except Error:
            placement.close()  # the traceback would keep its weights on the device
            raise
        return Context(handle, self._projector, sequences)

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        flags = (ADD_SPECIAL if add_special else 0) | (PARSE_SPECIAL if parse_special else 0)
        return self.handle.tokenize(utf8(text), flags)

    def detokenize(self, ids: Iterable[int]) -> str:
        self.handle.check_open()
        text = b"".join(map(self.handle.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.handle.adds_space else text

    @functools.cached_property
    def ends(self) -> frozenset[int]:
        return frozenset(filter(self.handle.is_end, range(self.vocab_size))) | self._turn_ends

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        ids = range(self.vocab_size)
        return Vocabulary(
            tokens=list(map(self.handle.token_bytes, ids)),
            controls=frozenset(filter(self.handle.is_control, ids)),
            ends=self.ends,
            tokenize=functools.partial(self.handle.tokenize, flags=0),
        )

    @functools.cached_property
    def grammars(self) -> "Grammars":
        from .grammar import Grammars

        return Grammars(self.vocabulary)

    @property
    def has_chat_template(self) -> bool:
        return self.handle.string(_TEMPLATE_KEY) is not None

    def _format_of(self, key: str) -> "ChatFormat":
        from .chat import ChatTemplate
        from .replies.chat_format import ChatFormat, added_tags

        roles = {"bos_token": self.handle.bos_token, "eos_token": self.handle.eos_token}
        variables = {name: self.detokenize([id_]) for name, id_ in roles.items() if id_ is not None}
        controls = [self.detokenize([id_]) for id_ in range(self.vocab_size) if self.handle.is_control(id_)]
        source = (self.handle.string(key) or b"").decode(errors="replace")
        markers = GEMMA4_MARKERS if self.handle.string("tokenizer.ggml.model") == b"gemma4" else ()
        try:
            template = ChatTemplate(
                source, list(filter(None, controls)), markers, added_tags(source, self), **variables
            )
        except ValueError as fault:
            raise Error(
                f"{self.handle.path}: the chat template {fault}. Set {key} with `ggsmith edit`, or give a plain prompt."
            ) from None
        return ChatFormat(self, template)

    @functools.cached_property
    def _usual_format(self) -> "ChatFormat":
        return self._format_of(_TEMPLATE_KEY)

    @functools.cached_property
    def _tool_format(self) -> "ChatFormat":
        return self._format_of(_TOOL_TEMPLATE_KEY) if self.handle.string(_TOOL_TEMPLATE_KEY) else self._usual_format

    def chat_format(self, tools: Mapping[str, "Tool"]) -> "ChatFormat":
        """As in transformers, a conversation with tools gets the template named tool_use, if there is one."""
        if not self.has_chat_template:
            raise Error(
                f"{self.handle.path} has no chat template. Use an instruction-tuned model, or give a plain prompt."
            )
        return self._tool_format if tools else self._usual_format

    def _token(self, id_: int) -> Token:
        return Token(id_, self.detokenize([id_]), self.handle.is_control(id_))

    def _first_token(self, text: str) -> Token | None:
        tokens = map(self._token, self.tokenize(text, add_special=False)[:1])
        return next((token for token in tokens if text.startswith(token.text)), None)

    @functools.cached_property
    def _turn_ends(self) -> frozenset[int]:
        if self.has_chat_template:
            with contextlib.suppress(Error):  # a broken template does not stop a plain prompt
                return frozenset(turn_ends(self._usual_format.template, self._first_token))
        return frozenset()

    def is_end(self, token: int) -> bool:
        """Whether it is in `vocabulary.ends`. The template is compiled only once a token could close a turn."""
        return self.handle.is_end(token) or (self._token(token).is_markup and token in self._turn_ends)

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        continues: bool = False,
        options: Mapping[str, Any] | None = None,
        tools: Mapping[str, "Tool"] | None = None,
    ) -> Tokens:
        """With `continues`, the reply goes on from the last message. `options` are variables for the template."""
        from .chat import images_in
        from .replies.messages import read_messages

        path, chat, given = self.handle.path, self.chat_format(tools or {}), read_messages(messages)
        images = images_in(given)
        formed, variables = chat.for_template(given, tools or {})
        try:
            text = chat.template.render(formed, len(images), continues, {**(options or {}), **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(
                f"{path}: the chat template failed: {error}. Change the messages, or give a plain prompt."
            ) from None
        flags = PARSE_SPECIAL | PARSE_ESCAPES
        if not images:
            return self.handle.tokenize(text, flags)
        # As in the processors, a template that writes no BOS gets the one that the model asks for.
        bos = self.handle.bos_token
        if bos is not None and not text.startswith(self.detokenize([bos]).encode()):
            flags |= ADD_SPECIAL
        return self._image_prompt(text, flags, images)

    def prompt(self, text: str, images: "Sequence[ImageSource | Picture]") -> ImagePrompt:
        texts, images = cut_at_markers(text, images)
        return self._image_prompt(utf8(MARKER.join(texts)), ADD_SPECIAL, images)

    def _image_prompt(self, text: bytes, flags: int, images: "Sequence[ImageSource | Picture]") -> ImagePrompt:
        return ImagePrompt(text, flags, list(map(picture_of, images)), self.projector)
