"""Holds a reply to a grammar or a JSON schema, with llguidance."""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher

from .._binding.arrays import Floats
from .._errors import Error, utf8
from .vocabulary import Vocabulary

LONGEST_GRAMMAR = 1 << 18  # in bytes
COMPILE_SECONDS = 10
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def _one_line(message: object) -> str:
    return " ".join(str(message).split())[:400].rstrip(".")


@functools.lru_cache(64)
def _tried(kind: str, text: bytes) -> str:
    if len(text) > LONGEST_GRAMMAR:
        raise ValueError(f"it has {len(text):,} bytes, and the limit is {LONGEST_GRAMMAR:,}")
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py")), kind]
    try:
        printed = subprocess.run(command, input=text, capture_output=True, timeout=COMPILE_SECONDS).stdout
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


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"the grammar could not go on: {_one_line(self._matcher.get_error())}. Simplify it.")

    def restrict(self, logits: Floats) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        values = np.frombuffer(logits, np.float32)
        values[allowed[: len(values)] == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.ends:
            raise Error("the model has no end token, so a grammar could never finish. Set one with `ggsmith edit`.")
        wrapper = llguidance.TokenizerWrapper(_Tokenizer(vocabulary))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(vocabulary.ends))

    def compile(self, rules: str | Mapping[str, Any], written: str = "") -> Constraint:
        """The rules are GBNF or Lark, or a JSON schema. `written` is the start of the reply."""
        what = "grammar" if isinstance(rules, str) else "schema"
        try:
            text = rules if isinstance(rules, str) else json.dumps(rules, allow_nan=False)
            matcher = LLMatcher(self._tokenizer, _tried(what, utf8(text)), log_level=0, limits=_LIMITS)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, TypeError, RecursionError) as error:
            raise Error(f"the {what} cannot be compiled: {_one_line(error)}. Correct or simplify it.") from None
        if not matcher.consume_tokens(self._tokenizer.greedy_tokenize(written)):
            raise Error(f"the assistant's last message does not start as the {what} demands. Change either one.")
        return Constraint(matcher)
