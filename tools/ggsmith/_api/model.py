"""`Model` and `Prompt`: the public face of a session. Nothing inside the package uses them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._binding.adapters import Adapters
from .._binding.handles import PromptChoice
from .._errors import Error
from .._generate.prompts import ImagePrompt, ImageSource, Tokens
from .._generate.replies.deltas import Delta, joined
from .._generate.replies.plan import ReplyPlan
from .._generate.replies.tools import Tool, read_tools, tool_use
from .._generate.sampling import Sampling, completed
from .._generate.session import Session
from .arguments import listed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_DEFAULT_SAMPLING = Sampling()
_TEMPLATES_OWN = {"bos_token", "eos_token", "documents"}
_Objects = Sequence[Mapping[str, Any]]  # messages or tools, in OpenAI's form


class Prompt:
    """Text and decoded pictures, from `Model.prompt` or `Model.chat_prompt`."""

    ids: list[int]  # with -1 for each token of a picture

    def __init__(self, tokens: ImagePrompt) -> None:
        self._tokens = tokens
        self.ids = tokens.ids

    def __len__(self) -> int:
        return len(self.ids)


def _tokens_of(prompt: Sequence[int] | Prompt) -> Sequence[int] | ImagePrompt:
    return prompt._tokens if isinstance(prompt, Prompt) else prompt  # noqa: SLF001 - the one way back in


class Model:
    """A GGUF model and the one sequence that it is working on.

    `context` is the most tokens in that sequence: by default the model's trained length, up to 32,768. In an
    embedder or a reranker it is the most in one text.
    `mmproj` is the model's projector file, for prompts with pictures.
    `lora` is an adapter's GGUF file, a list of files and of (file, scale) pairs, or a dict of each file's scale.
    `gpu_layers`, `device` and `override_tensor` are -ngl, --device and -ot.
    `spec_type`, `draft_model`, `longest_draft` and `shortest_draft` are --spec-type, -md, --spec-draft-n-max and
    --spec-draft-n-min: drafts make generating faster, and leave the text as it is.
    """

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
        self._session = Session(
            path,
            mmproj=mmproj,
            lora=lora,
            context=context,
            threads=threads,
            cache_type_k=cache_type_k,
            cache_type_v=cache_type_v,
            gpu_layers=gpu_layers,
            device=device,
            override_tensor=override_tensor,
            spec_type=spec_type,
            draft_model=draft_model,
            longest_draft=longest_draft,
            shortest_draft=shortest_draft,
        )

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def vocab_size(self) -> int:
        return self._session.vocab_size

    @property
    def device(self) -> str:
        return self._session.context.device

    @property
    def context(self) -> int:
        return self._session.context.length

    @property
    def sampling(self) -> Sampling:
        """The defaults: those of the file, and llama.cpp's where it has none."""
        return completed(_DEFAULT_SAMPLING, self._session.handle)

    def tokenize(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the BOS or EOS that the model asks for. `parse_special` reads control tokens."""
        return self._session.tokenize(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        """Leaves out the space that a SentencePiece model puts before a text."""
        return self._session.detokenize(ids)

    def _chat_tokens(self, messages: _Objects, tools: Mapping[str, Tool], arguments: Mapping[str, Any]) -> Tokens:
        if taken := _TEMPLATES_OWN.intersection(arguments):
            raise Error(f"the template's {min(taken)} cannot be set. Leave it out.")
        return self._session.chat_prompt(messages, options=arguments, tools=tools)

    def chat_prompt(self, messages: _Objects, *, tools: _Objects = (), **arguments: Any) -> list[int] | Prompt:
        """A conversation in the model's template, up to the assistant's turn. Messages stay plain text.

        `arguments` are variables for the template, such as enable_thinking=False.
        The result is ids, unless a message's content is a list with a part {"type": "image", "image": ...}.
        """
        tokens = self._chat_tokens(messages, read_tools(tools), arguments)
        return Prompt(tokens) if isinstance(tokens, ImagePrompt) else tokens

    def prompt(self, text: str, images: Sequence[ImageSource]) -> Prompt:
        """A text with a marker, <__media__> or [img-N], for each image: a path or a Pillow image."""
        return Prompt(self._session.prompt(text, images))

    def measure_image(self, width: int, height: int) -> dict[str, int]:
        """The tokens and tiles that a picture of this size gets."""
        return self._session.projector.measure_image(width, height)

    def embed_image(self, image: ImageSource) -> "NDArray[np.float32]":
        """A picture's tokens as the text model gets them: [tokens, its width]."""
        return self._session.embed_image(image)

    def embed(
        self, texts: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> "NDArray[np.float32]":
        """An embedder's vectors, with a row for each text. A text that is too long is cut, with a warning.

        `prompt_name` chooses one of the model's prompts, such as "query", and `prompt` is one of your own.
        """
        return self._session.run_texts(texts, None, PromptChoice(prompt_name, prompt)).values

    def rerank(
        self, query: str, documents: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> "NDArray[np.float32]":
        """A reranker's score for each document, in their order. A higher one is a better answer to the query."""
        if query is None:
            raise Error("the query is None. Give it as text.")
        return self._session.run_texts(documents, query, PromptChoice(prompt_name, prompt)).values

    def reset(self) -> None:
        """Empties the sequence."""
        self._session.reset()

    def eval(self, ids: Sequence[int] | Prompt) -> "NDArray[np.float32]":
        """Appends tokens to the sequence, and returns the logits after each: [len(ids), vocab_size]."""
        return self._session.eval(_tokens_of(ids))

    def stream(
        self,
        prompt: str | Sequence[int] | Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
        grammar: str | Mapping[str, Any] | None = None,
        stop: str | Iterable[str] = (),
    ) -> Iterator[str]:
        """Starts a new sequence and yields its continuation, in pieces that are whole characters.

        A `grammar` is a text in GBNF or Lark, or a JSON schema as a dict.
        The text ends before the first of the `stop` strings.
        """
        given = prompt if isinstance(prompt, str) else _tokens_of(prompt)
        return self._session.stream(given, max_tokens, sampling, grammar, stops=listed(stop))

    def generate(
        self,
        prompt: str | Sequence[int] | Prompt,
        *,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
        grammar: str | Mapping[str, Any] | None = None,
        stop: str | Iterable[str] = (),
    ) -> str:
        """All of `stream` as one text."""
        with self._session.handle.lock:
            return "".join(self.stream(prompt, max_tokens=max_tokens, sampling=sampling, grammar=grammar, stop=stop))

    def _deltas(
        self,
        messages: _Objects,
        *,
        tools: _Objects = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        max_tokens: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
        grammar: str | Mapping[str, Any] | None = None,
        stop: str | Iterable[str] = (),
        **arguments: Any,
    ) -> Iterator[Delta]:
        use = tool_use(read_tools(tools), tool_choice, parallel_tool_calls)
        chat = self._session.chat_format(use.listed)
        prompt = self._chat_tokens(messages, use.listed, chat.effort_variables(reasoning_effort) | arguments)
        plan = ReplyPlan(chat, prompt, use, grammar, "deepseek")
        return self._session.reply(plan, max_tokens, sampling, stops=listed(stop))

    def stream_chat(self, messages: _Objects, **options: Any) -> Iterator[dict[str, Any]]:
        """As `chat`, in OpenAI's deltas: pieces of the content, of reasoning_content and of tool_calls."""
        return (delta.as_chunk() for delta in self._deltas(messages, **options))

    def chat(self, messages: _Objects, **options: Any) -> dict[str, Any]:
        """The assistant's next message in OpenAI's form, with any reasoning_content and tool_calls.

        The options are OpenAI's tools, tool_choice, parallel_tool_calls and reasoning_effort, and those of `generate`.
        Any others are variables for the template.
        """
        with self._session.handle.lock:
            return joined(self._deltas(messages, **options)).as_message()
