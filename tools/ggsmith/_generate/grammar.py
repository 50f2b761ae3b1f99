"""Holds a reply to a grammar. llguidance enforces Lark and JSON schemas, but not GBNF, since its lexer is greedy."""

import contextlib
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from .._binding.arrays import Floats
from .._errors import Error, utf8
from .gbnf import is_gbnf
from .gbnf_masks import GbnfMatcher, TokenTrie
from .schemas import rewritten
from .vocabulary import Vocabulary

LONGEST_GRAMMAR = 1 << 18  # in bytes
COMPILE_SECONDS = 10
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def _one_line(message: object) -> str:
    return " ".join(str(message).split())[:400].rstrip(".")


def cause_and_remedy(error: Exception) -> str:
    """Some of llguidance's own messages name options that a user cannot set."""
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else _one_line(error)
    if cause.startswith("oneOf constraints"):
        return "a value could fit several branches of a oneOf. Use anyOf, or give each branch a const of its own."
    if cause.startswith("Unimplemented keys: "):
        keywords = re.findall(r'"(.*?)"', cause.partition("]")[0])
        hint = "; in Pydantic, use a list in place of the set" if "uniqueItems" in keywords else ""
        return f"{' and '.join(keywords)} cannot be enforced here. Leave that out{hint}."
    return f"{cause}. Correct or simplify it."


@functools.lru_cache(64)
def _tried(kind: str, text: str) -> str:
    """llguidance's form of a Lark grammar or of a schema."""
    trial: dict[str, Any] = {"lark": text}
    if kind == "schema":
        schema = json.loads(text)
        trial = {"schema": json.dumps(rewritten(schema), allow_nan=False)}
        if '"oneOf"' in trial["schema"]:
            trial["open_schema"] = json.dumps(rewritten(schema, closes=False))
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    try:
        printed = subprocess.run(
            command, input=json.dumps(trial).encode(), capture_output=True, timeout=COMPILE_SECONDS
        ).stdout
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes over {COMPILE_SECONDS} seconds") from None
    verdict = json.loads(printed) if printed else {"fault": "its rules go too deep"}
    if verdict["fault"]:
        raise ValueError(verdict["fault"])
    return str(verdict["source"])


class _Tokenizer(SimpleNamespace):
    """The shape that llguidance asks for. It tokenizes the text that a grammar leaves no choice about."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokens, special = vocabulary.tokens, vocabulary.controls | vocabulary.ends
        super().__init__(tokens=tokens, special_token_ids=sorted(special), bos_token_id=None)
        self.eos_token_id, self._tokenize = min(vocabulary.ends), vocabulary.tokenize
        self._singles = {text[0]: id_ for id_, text in enumerate(tokens) if len(text) == 1 and id_ not in special}

    def __call__(self, text: bytes) -> list[int]:
        """A space that SentencePiece adds goes to a first line. Text that the tokenizer would change goes by bytes."""
        for before in (b"", b"\n"):
            ids = self._tokenize(before + text)[len(self._tokenize(before)) :]
            if b"".join(self.tokens[id_] for id_ in ids) == text:
                return ids
        return [self._singles[byte] for byte in text]


class _GuidedMatcher:
    """Where one reply stands in a Lark grammar or a schema. A fault is a ValueError."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, matcher: LLMatcher) -> None:
        self._tokenizer, self._matcher = tokenizer, matcher
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error())

    def fork(self) -> "_GuidedMatcher":
        return _GuidedMatcher(self._tokenizer, self._matcher.deep_copy())

    def allowed(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(bool)
        self._check()
        return allowed

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def start_with(self, text: bytes) -> bool:
        return self._matcher.consume_tokens(self._tokenizer.tokenize_bytes(text))

    def is_complete(self) -> bool:
        return self._matcher.is_accepting()


@contextlib.contextmanager
def _going_on() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Error(f"the grammar could not go on: {_one_line(error)}. Simplify it.") from None


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: GbnfMatcher | _GuidedMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "Constraint":
        return Constraint(self._matcher.fork())

    def after(self, text: bytes) -> "Constraint | None":
        """A fork that has taken the text. None if that does not fit."""
        matcher = self._matcher.fork()
        with _going_on():
            return Constraint(matcher) if matcher.start_with(text) else None

    def allowed(self) -> NDArray[np.bool_]:
        with _going_on():
            return self._matcher.allowed()

    def restrict(self, logits: Floats) -> None:
        values = np.frombuffer(logits, np.float32)
        values[~self.allowed()[: len(values)]] = -np.inf

    def accept(self, token: int) -> None:
        with _going_on():
            self._matcher.accept(token)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_complete()


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.ends:
            raise Error("the model has no end token, so a grammar could never finish. Set one with `ggsmith edit`.")
        self._vocabulary = vocabulary

    @functools.cached_property
    def _trie(self) -> TokenTrie:
        return TokenTrie(self._vocabulary)

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_Tokenizer(self._vocabulary))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._vocabulary.ends))

    def _matcher(self, kind: str, text: str) -> GbnfMatcher | _GuidedMatcher:
        if (size := len(utf8(text))) > LONGEST_GRAMMAR:
            raise ValueError(f"it has {size:,} bytes, and the limit is {LONGEST_GRAMMAR:,}")
        if kind == "grammar" and is_gbnf(text):
            return GbnfMatcher(self._trie, text)
        return self._guided(kind, text)

    def _guided(self, kind: str, text: str) -> _GuidedMatcher:
        matcher = LLMatcher(self._tokenizer, _tried(kind, text), log_level=0, limits=_LIMITS)
        return _GuidedMatcher(self._tokenizer, matcher)

    def compile_own(self, lark: str) -> Constraint:
        """One that we wrote from a caller's schemas, which may be longer than a caller's own. Raises a ValueError."""
        try:
            return Constraint(self._guided("grammar", lark))
        except ValueError as error:  # the caller never saw its lines
            raise ValueError(str(error).partition("\n")[0].rpartition("JSON schema: ")[2]) from None

    def compile(self, rules: str | Mapping[str, Any], written: str = "") -> Constraint:
        """The rules are GBNF or Lark, or a JSON schema. `written` is the start of the reply."""
        kind = "grammar" if isinstance(rules, str) else "schema"
        try:
            matcher = self._matcher(kind, rules if isinstance(rules, str) else json.dumps(dict(rules)))
        except (ValueError, TypeError, RecursionError) as error:
            raise Error(f"the {kind} cannot be compiled: {cause_and_remedy(error)}") from None
        begun = Constraint(matcher).after(utf8(written))
        if not begun:
            raise Error(f"the assistant's last message does not start as the {kind} demands. Change either one.")
        return begun
