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
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \n]{1,20}", "lenient": False, "coerce_one_of": False}


def _try(is_schema: bool, text: str) -> None:
    try:
        if is_schema:
            source = LLMatcher.grammar_from_json_schema(text, overrides=_JSON_OPTIONS)
        else:
            source = llguidance.grammar_from("grammar", text)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0, limits=limits)
        if not matcher.is_error() and (not any(matcher.compute_bitmask()) or matcher.is_error()):
            raise ValueError("no text follows it")
        print(json.dumps({"source": source, "fault": matcher.get_error()}))
    except ValueError as error:
        print(json.dumps({"fault": str(error)}))


if __name__ == "__main__":
    threading.stack_size(1 << 20)
    threading.Thread(target=_try, args=(sys.argv[1] == "schema", sys.stdin.buffer.read().decode())).start()
