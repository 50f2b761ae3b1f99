"""The `embed` command."""

import argparse
import json
import sys
from pathlib import Path

from .._binding.handles import PromptChoice
from .._errors import Error
from .conversion_commands import text_argument
from .running_commands import add_device_options, add_model, device_options, open_model


def _lines_of(name: str) -> list[str]:
    """Those that are not blank."""
    content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError as error:
        raise Error(f"{name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise Error(f"{name} is not plain text, or is UTF-16. Save it as UTF-8.")
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]


def embed(args: argparse.Namespace) -> None:
    texts = args.texts or _lines_of(args.file)
    prompt = PromptChoice(args.prompt_name, args.prompt_text)
    with open_model(args, context=args.ctx_size, **device_options(args)) as model:
        values = model.run_texts(texts, args.query, prompt).values
    # Each is written with the fewest digits that give its 32 bits back.
    print(json.dumps(values.astype(str).astype(float).tolist()))


def add_options(command: argparse.ArgumentParser) -> None:
    add_model(command)
    texts = command.add_mutually_exclusive_group(required=True)
    texts.add_argument(
        "-p", "--prompt", dest="texts", action="append", type=text_argument, metavar="TEXT", help="may be repeated"
    )
    texts.add_argument("-f", "--file", metavar="FILE", help="a text on each line; - is the standard input")
    command.add_argument("--query", type=text_argument, metavar="TEXT", help="a reranker scores the texts against this")
    prompts = command.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-name", metavar="NAME", help="use this one of the model's prompts, such as query")
    prompts.add_argument("--prompt-text", type=text_argument, metavar="TEXT", help="or this prompt of your own")
    command.add_argument("-c", "--ctx-size", type=int, metavar="N", help="most tokens in a text (default: the model's)")
    add_device_options(command)
