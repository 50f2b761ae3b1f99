"""From a request's fields to its jobs. All that can be refused is refused here, before a slot is taken."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .._errors import Error
from .._generate.loaded_model import LoadedModel
from .._generate.prompts import Tokens, keys_of
from .._generate.replies.plan import ReplyPlan
from .._generate.replies.tools import read_tools, tool_use
from .._generate.sampling import Sampler, Sampling, TokenFilter, completed
from .bodies import Body, ChatBody, CompletionBody, ImagePart, ImageUrl, Message, TextPart
from .errors import ApiError, context_exceeded
from .fields import check_ids
from .jobs import Job, Rules
from .pictures import Pictures
from .settings import MOST_CHOICES, MOST_IMAGES, OPENAI_SAMPLING

_TEMPLATES_OWN = {"messages", "add_generation_prompt", "bos_token", "eos_token", "tools", "documents"}


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Error as error:
        raise ApiError(str(error), param=param) from None


def _texts_of(message: Message) -> list[str]:
    return [part.text for part in message.content if isinstance(part, TextPart)]


def _characters_in(body: ChatBody) -> int:
    """All that the template may write."""
    texts = [text for m in body.messages for text in (*_texts_of(m), m.name or "", m.reasoning_content, m.tool_call_id)]
    data = [body.tools, body.chat_template_kwargs, *(message.tool_calls for message in body.messages)]
    return sum(map(len, texts)) + sum(len(json.dumps(each, ensure_ascii=False)) for each in data if each)


def _check_image_count(count: int) -> None:
    if count > MOST_IMAGES:
        raise Error(f"the request has {count} images; the limit is {MOST_IMAGES}. Send fewer.")


def _template_messages(messages: list[Message]) -> list[dict[str, Any]]:
    _check_image_count(sum(isinstance(part, ImagePart) for message in messages for part in message.content))
    converted, pictures = [], Pictures()
    for m, message in enumerate(messages):
        parts: list[dict[str, Any]] = []
        for p, part in enumerate(message.content):
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
                continue
            image = pictures.add(part.image_url, f"the image in messages.{m}.content.{p}")
            parts.append({"type": "image", "image": image})
        role = "system" if message.role == "developer" else message.role
        others = {name: value for name, value in vars(message).items() if value}
        converted.append(others | {"role": role, "content": parts})
    return converted


def _grammar_of(body: Body) -> str | dict[str, Any] | None:
    form = body.response_format
    schemas = [
        schema for schema in (form.json_schema.rules if form.json_schema else None, form.rules) if schema is not None
    ]
    if len(schemas) not in {"text": (0,), "json_object": (0, 1), "json_schema": (1,)}[form.type]:
        advice = "Give the type json_schema, and one schema in json_schema.schema."
        raise ApiError(
            f"response_format is {form.type}, with {len(schemas)} schemas. {advice}", param="response_format"
        )
    if body.grammar and form.type != "text":
        raise ApiError("grammar and response_format are both given. Leave out one.", param="grammar")
    grammar: str | dict[str, Any] | None = body.grammar or None
    if form.type != "text":
        grammar = schemas[0] if schemas else {"type": "object"}
    if grammar is not None and body.ignore_eos:
        raise ApiError("with ignore_eos a grammar could never finish. Leave out one.", param="ignore_eos")
    return grammar


def _grammar_field(body: Body) -> str:
    """The one to blame if the reply's constraint cannot be compiled."""
    return "grammar" if body.grammar else "tools" if body.response_format.type == "text" else "response_format"


class Planner:
    """Threads may share it."""

    def __init__(
        self,
        model: LoadedModel,
        context_length: int,
        prefills: bool,
        sampling: Sampling,
        reasoning_format: str = "auto",
    ) -> None:
        self._reasoning_format = reasoning_format
        self._sampling = completed(sampling, model.handle, OPENAI_SAMPLING)
        self._model, self._length, self._prefills = model, context_length, prefills
        self._vocabulary = model.vocabulary
        self._longest_text = context_length * max(map(len, self._vocabulary.tokens))

    def _too_long(self, size: str, param: str) -> ApiError:
        remedy = "Shorten the prompt to leave room for a reply, or give the server a larger context (-c)"
        return context_exceeded(f"the prompt has {size}", self._length, remedy, param)

    def _check_text(self, characters: int, param: str) -> None:
        """Before it is rendered and tokenized."""
        if characters > self._longest_text:
            raise self._too_long(f"{characters:,} characters", param)

    def _check_prompt(self, prompt: Tokens, param: str) -> None:
        if not len(prompt):
            raise ApiError("the prompt has no tokens. Give some text.", param=param)
        if len(prompt) >= self._length:
            raise self._too_long(f"{len(prompt)} tokens", param)
        check_ids(keys_of(prompt), len(self._vocabulary.tokens), param)

    def _continues(self, body: ChatBody) -> bool:
        """Whether the reply goes on from the last message."""
        continues = body.continue_final_message
        if continues is None:
            is_open = body.messages[-1].role == "assistant" and not body.messages[-1].tool_calls
            continues = self._prefills and is_open and not body.add_generation_prompt
        if continues == body.add_generation_prompt:
            raise ApiError(
                "a reply either starts a turn or continues one. "
                "Set exactly one of add_generation_prompt and continue_final_message to true.",
                param="add_generation_prompt",
            )
        return continues

    def chat(self, body: ChatBody) -> list[Job]:
        messages = body.messages
        continues = self._continues(body)
        if continues and len(messages) > 1 and messages[-2].role == "assistant":
            raise ApiError("two or more assistant messages end the conversation. Join them in one.", param="messages")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
        if taken := _TEMPLATES_OWN.intersection(body.chat_template_kwargs):
            raise ApiError(f"the server sets {min(taken)} itself. Leave it out.", param="chat_template_kwargs")
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (-1, body.max_completion_tokens):
                raise ApiError("max_tokens and max_completion_tokens differ. Leave out one.", param="max_tokens")
            body.max_tokens = body.max_completion_tokens
        self._check_text(_characters_in(body), "messages")
        plan = self._plan(body, continues)
        with _blaming(_grammar_field(body)):
            constraint = plan.constraint()
        top_logprobs = body.top_logprobs if body.logprobs else None
        return self._jobs(body, [plan.prompt], top_logprobs, constraint, plan, not (continues or plan.is_exact))

    def _plan(self, body: ChatBody, continues: bool) -> ReplyPlan:
        with _blaming("tools"):
            tools = read_tools(body.tools)
        with _blaming("tool_choice"):
            use = tool_use(tools, body.tool_choice, body.parallel_tool_calls)
        with _blaming("messages"):
            chat = self._model.chat_format(use.listed)
        if use.listed:
            if body.ignore_eos:
                raise ApiError("with ignore_eos a call could never finish. Leave out one.", param="ignore_eos")
            with _blaming("tools"):
                chat.check_takes_tools()
        with _blaming("reasoning_effort"):
            variables = chat.effort_variables(body.reasoning_effort) | body.chat_template_kwargs
        with _blaming("messages"):
            prompt = self._model.chat_prompt(_template_messages(body.messages), continues, variables, use.listed)
        self._check_prompt(prompt, "messages")
        written = "".join(_texts_of(body.messages[-1])) if continues else ""
        with _blaming("grammar"):
            return ReplyPlan(
                chat, prompt, use, _grammar_of(body), body.reasoning_format or self._reasoning_format, written
            )

    def _pictured(self, text: str, images: Sequence[ImageUrl]) -> Tokens:
        _check_image_count(len(images))
        pictures = Pictures()
        prompt = self._model.prompt(text, [pictures.add(image, f"image {i}") for i, image in enumerate(images)])
        _check_image_count(len(prompt.pictures))  # a marker may be repeated
        return prompt

    def completion(self, body: CompletionBody, images: Sequence[ImageUrl] = ()) -> list[Job]:
        """The images go where a text has their markers."""
        count = len(body.prompt) * body.n
        if count > MOST_CHOICES:
            raise ApiError(f"the request asks for {count} replies; the limit is {MOST_CHOICES}. Split it.", param="n")
        prompts: list[Tokens] = []
        for given in body.prompt:
            if isinstance(given, str):
                self._check_text(len(given), "prompt")
                prompts.append(self._pictured(given, images) if images else self._model.tokenize(given))
            else:
                prompts.append(given)
            self._check_prompt(prompts[-1], "prompt")
        grammar = _grammar_of(body)
        with _blaming(_grammar_field(body)):
            constraint = None if grammar is None else self._model.grammars.compile(grammar)
        return self._jobs(body, prompts, body.logprobs, constraint, None, False)

    def _jobs(
        self,
        body: Body,
        prompts: list[Tokens],
        top_logprobs: int | None,
        constraint: TokenFilter | None,
        plan: ReplyPlan | None,
        may_start_with_space: bool,
    ) -> list[Job]:
        biases = {int(token): bias for token, bias in body.logit_bias.items()}
        check_ids(biases, len(self._vocabulary.tokens), "logit_bias")
        rules = Rules(
            vocabulary=plan.chat.vocabulary if plan else self._vocabulary,
            plan=plan,
            max_tokens=self._length if body.max_tokens < 0 else body.max_tokens,
            stops=body.stop,
            top_logprobs=top_logprobs,
            biases=biases | dict.fromkeys(self._vocabulary.ends if body.ignore_eos else (), -math.inf),
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            drops_first_space=may_start_with_space and self._model.handle.adds_space,
            scores_prompt=isinstance(body, CompletionBody) and body.echo and top_logprobs is not None,
        )
        shared = replace(self._sampling, **body.model_dump(include=set(vars(self._sampling)), exclude_unset=True))
        jobs: list[Job] = []
        for prompt in prompts:
            for i in range(body.n):
                sampling = replace(
                    shared, seed=None if shared.seed is None or shared.seed == -1 else (shared.seed + i) % 2**64
                )
                sampler = Sampler(sampling, keys_of(prompt), constraint.fork() if constraint else None)
                jobs.append(Job(len(jobs), prompt, sampler, rules, has_siblings=body.n > 1 and not rules.scores_prompt))
        return jobs
