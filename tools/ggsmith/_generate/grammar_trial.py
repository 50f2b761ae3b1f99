"""A program that tries a grammar, and prints llguidance's form of it or else the fault.

llguidance recurses along chains of rules with no bound, so a grammar can overflow the stack. Here that ends only this
process. Its stack is an eighth of the usual one, so a grammar that passes is safe in the caller.
"""

import json
import sys
import threading
from typing import Any

import llguidance
from llguidance import LLMatcher

# With unbounded white space a small model can fill its context with it. A schema cannot ask to be followed loosely.
JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \n]{1,20}", "lenient": False, "coerce_one_of": False}


def _matcher(source: str) -> LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0, limits=limits)


def _source(trial: dict[str, str]) -> str:
    if "lark" in trial:
        return LLMatcher.grammar_from_lark(trial["lark"])
    if "open_schema" in trial:
        # The branches of a oneOf must exclude each other as they were given, not only once their objects are closed.
        matcher = _matcher(LLMatcher.grammar_from_json_schema(trial["open_schema"], overrides=JSON_OPTIONS))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    return LLMatcher.grammar_from_json_schema(trial["schema"], overrides=JSON_OPTIONS)


def _try(trial: dict[str, str]) -> None:
    try:
        source = _source(trial)
        matcher = _matcher(source)
        if not matcher.is_error() and (not any(matcher.compute_bitmask()) or matcher.is_error()):
            raise ValueError("no text follows it")
        print(json.dumps({"source": source, "fault": matcher.get_error()}))
    except ValueError as error:
        print(json.dumps({"fault": str(error)}))


if __name__ == "__main__":
    threading.stack_size(1 << 20)
    threading.Thread(target=_try, args=(json.load(sys.stdin),)).start()
