"""The flags for speculative decoding, as llama-server has them. The engine checks their values."""

import argparse
from typing import Any


def add_draft_options(command: argparse.ArgumentParser) -> None:
    types = "drafts from ngram-simple, draft-simple or draft-mtp: the same text, sooner (default none)"
    command.add_argument("--spec-type", action="append", default=[], metavar="TYPE,...", help=types)
    model = "a smaller model that drafts tokens"
    command.add_argument("-md", "--model-draft", "--spec-draft-model", dest="draft_model", metavar="GGUF", help=model)
    longest = "most tokens in a draft (default: to suit the model)"
    command.add_argument("--spec-draft-n-max", dest="longest_draft", type=int, metavar="N", help=longest)
    shortest = "fewest tokens in a draft, even if they do not pay (default 0)"
    command.add_argument("--spec-draft-n-min", dest="shortest_draft", type=int, default=0, metavar="N", help=shortest)


def draft_options(args: argparse.Namespace) -> dict[str, Any]:
    plain = {name: getattr(args, name) for name in ("draft_model", "longest_draft", "shortest_draft")}
    return plain | {"spec_type": ",".join(args.spec_type) if args.spec_type else None}
