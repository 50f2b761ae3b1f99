"""The `ggsmith` command."""

import argparse
import dataclasses
import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from . import _conversion_commands as conversion
from . import _native, _reports
from ._auditing import audit
from ._errors import Error, naming_files
from ._model import Model
from ._sampling import Sampling


def _fetch(reference: str) -> Path:
    from ._hub import fetch

    return fetch(reference)


def _open_model(args: argparse.Namespace, **options: Any) -> Model:
    path = args.model if args.hf is None else _fetch(args.hf)
    # Nothing is left to clean up, and a handler would wait for the engine.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    return Model(path, **options)


def _run(args: argparse.Namespace) -> None:
    args.seed = None if args.seed == -1 else args.seed
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Sampling)})
    with _open_model(args, context=args.ctx_size, threads=args.threads) as model:
        prompt = model.chat_prompt([{"role": "user", "content": args.prompt}]) if args.chat else args.prompt
        limit = None if args.n_predict == -1 else args.n_predict
        for piece in model.stream(prompt, max_tokens=limit, sampling=sampling):
            print(piece, end="", flush=True)
    print()


def _tokenize(args: argparse.Namespace) -> None:
    with _open_model(args) as model:
        print(json.dumps(model.tokenize(args.prompt)))


def _bench(arguments: list[str]) -> NoReturn:
    """Hands over to the native program, which knows every flag but -hf."""
    while found := [i for i, word in enumerate(arguments[:-1]) if word in ("-hf", "--hf-repo")]:
        arguments[found[0] : found[0] + 2] = ["-m", str(_fetch(arguments[found[0] + 1]))]
    program = str(_native.engine_folder() / "bin/ggsmith-bench")
    os.execv(program, [program, *arguments])


def _inspect(args: argparse.Namespace) -> None:
    file = _native.inspect(args.file)
    print(json.dumps(file) if args.json else _reports.file_report(file))


def _info(args: argparse.Namespace) -> None:
    print(json.dumps(_native.info()) if args.json else _reports.system_report(_native.info()))


def _audit(args: argparse.Namespace) -> None:
    rules = {name: getattr(args, name) for name in ("glibc", "relocatable", "libraries", "exports")}
    report = audit(args.file, args.variant, **rules)
    print(json.dumps(report) if args.json else _reports.audit_report(args.file, report), flush=True)
    if report["faults"]:
        sys.exit(1)


def _add_model_and_prompt(command: argparse.ArgumentParser) -> None:
    model = command.add_mutually_exclusive_group(required=True)
    model.add_argument("-m", "--model", metavar="GGUF")
    model.add_argument(
        "-hf", "--hf-repo", dest="hf", metavar="REPO[:TYPE]", help="a hub model; a checkpoint is converted once"
    )
    command.add_argument("-p", "--prompt", required=True, type=conversion.text_argument, metavar="TEXT")


def _add_run_options(command: argparse.ArgumentParser) -> None:
    _add_model_and_prompt(command)
    command.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    for flags, name, kind, explanation in (
        (
            ("-n", "--n-predict"),
            "n_predict",
            int,
            "most tokens to generate (default: until the model or the context ends)",
        ),
        (("-c", "--ctx-size"), "ctx_size", int, "context length (default: the model's, up to 32768)"),
        (("-t", "--threads"), "threads", int, "default: all available"),
        (("--temp",), "temperature", float, "0 is greedy (default %(default)s)"),
        (("--top-k",), "top_k", int, "0 is off (default %(default)s)"),
        (("--top-p",), "top_p", float, "1 is off (default %(default)s)"),
        (("--min-p",), "min_p", float, "0 is off (default %(default)s)"),
        (("--repeat-penalty",), "repeat_penalty", float, "1 is off (default %(default)s)"),
        (
            ("--repeat-last-n",),
            "repeat_last_n",
            int,
            "tokens that the penalty looks at; -1 is all (default %(default)s)",
        ),
        (("-s", "--seed"), "seed", int, "default: random"),
    ):
        command.add_argument(
            *flags, dest=name, type=kind, metavar="N", default=getattr(Sampling, name, None), help=explanation
        )


def _add_audit_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a program, a shared library or an object file")
    command.add_argument("--variant", required=True, metavar="NAME", help="the CPU that it must run on")
    command.add_argument("--glibc", metavar="VERSION", help="also fail if it needs a newer glibc")
    command.add_argument("--relocatable", action="store_true", help="also fail on a run path without $ORIGIN")
    for flag, subject in (("--libraries", "a needed library"), ("--exports", "an exported symbol")):
        explanation = f"also fail on {subject} that matches none of these"
        command.add_argument(flag, type=lambda text: text.split(","), metavar="PATTERN,...", help=explanation)
    command.add_argument("--json", action="store_true")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would stop working when a flag is added.
    parser = argparse.ArgumentParser(
        prog="ggsmith", description="Converts models to GGUF, and runs them.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ggsmith {_native.library().gs_version().decode()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    conversion.add_convert_options(command("convert", conversion.convert, "convert a checkpoint to a GGUF file"))
    conversion.add_verify_options(command("verify", conversion.verify, "compare a GGUF file with its checkpoint"))
    conversion.add_edit_options(command("edit", conversion.edit, "copy a GGUF file with changes to its metadata"))
    _add_run_options(command("run", _run, "continue a text, or answer it with --chat"))
    _add_model_and_prompt(command("tokenize", _tokenize, "print a text's token ids as JSON"))
    command("bench", None, "time prompts and generation")
    _add_audit_options(command("audit", _audit, "find the instructions in a binary that a CPU lacks"))
    inspect = command("inspect", _inspect, "show a GGUF file's metadata and tensors")
    inspect.add_argument("file", metavar="GGUF")
    for reporter in (inspect, command("info", _info, "show this CPU, the variants present and the chosen one")):
        reporter.add_argument("--json", action="store_true")
    return parser


def _with_prompt_attached(arguments: list[str]) -> list[str]:
    """argparse would take a prompt that starts with a dash for a flag."""
    words = iter(arguments)
    return [
        f"--prompt={text}" if word in ("-p", "--prompt") and (text := next(words, None)) is not None else word
        for word in words
    ]


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["bench"]:
        _bench(arguments[1:])
    args = _parser().parse_args(_with_prompt_attached(arguments))
    try:
        args.action(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os._exit(128 + signal.SIGPIPE)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    warnings = logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("warning: %(message)s"))
    logging.getLogger("ggsmith").addHandler(warnings)
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that a partial output is removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with naming_files():
            _dispatch(sys.argv[1:])
    except Error as error:
        sys.exit(f"error: {_reports.printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
