"""The `ggsmith` command."""

import argparse
import json
import logging
import signal
import sys
from typing import Any

from .._binding import library
from .._console import running_a_command
from .._errors import Error, naming_files
from .._toolchain.patching import cli as pins
from . import audit_command, backend_command, build_command, embedding_command, reports
from . import conversion_commands as conversion
from . import quantizing_commands as quantizing
from . import running_commands as running
from . import serving_command as serving


def _inspect(args: argparse.Namespace) -> None:
    file = library.inspect(args.file)
    print(json.dumps(file) if args.json else reports.file_report(file))


def _info(args: argparse.Namespace) -> None:
    print(json.dumps(library.info()) if args.json else reports.system_report(library.info()))


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would stop working when a flag is added.
    parser = argparse.ArgumentParser(
        prog="ggsmith", description="Converts models to GGUF, and runs them.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ggsmith {library.version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    conversion.add_convert_options(command("convert", conversion.convert, "convert a checkpoint to a GGUF file"))
    quantizing.add_quantize_options(command("quantize", quantizing.quantize, "give a GGUF file another type"))
    quantizing.add_imatrix_options(command("imatrix", quantizing.imatrix, "measure an importance matrix on a text"))
    quantizing.add_compare_options(command("compare", quantizing.compare, "score GGUF files against their source"))
    conversion.add_verify_options(command("verify", conversion.verify, "compare a GGUF file with its checkpoint"))
    conversion.add_edit_options(command("edit", conversion.edit, "copy a GGUF file with changes to its metadata"))
    conversion.add_surgery_options(
        command("surgery", conversion.surgery, "write a LLaVA's llava.projector and llava.clip")
    )
    running.add_run_options(command("run", running.run, "continue a text, answer it with --chat, or chat"))
    embedding_command.add_options(
        command("embed", embedding_command.embed, "print texts' vectors, or a reranker's scores, as JSON")
    )
    serving.add_options(command("serve", serving.serve, "serve a model over the OpenAI API"))
    backend_command.add_options(command("backend", backend_command.backend, "be a back end of LocalAI, over gRPC"))
    running.add_tokenize_options(command("tokenize", running.tokenize, "print a text's token ids as JSON"))
    command("bench", None, "time prompts and generation")
    pins.add_prepare_options(command("prepare", pins.prepare, pins.PREPARE_SUMMARY))
    pins.add_bump_options(command("bump", pins.bump, pins.BUMP_SUMMARY))
    build_command.add_options(command("build", build_command.build, "build your own project for each CPU, and pack it"))
    audit_command.add_options(
        command("audit", audit_command.audit, "say which CPUs and systems can run a binary or a package")
    )
    inspect = command("inspect", _inspect, "show a GGUF file's metadata and tensors")
    inspect.add_argument("file", metavar="GGUF")
    for reporter in (inspect, command("info", _info, "show this CPU, its variants, and the devices")):
        reporter.add_argument("--json", action="store_true")
    return parser


def _with_prompt_attached(arguments: list[str]) -> list[str]:
    """argparse would take a prompt that starts with a dash for a flag."""
    words = iter(arguments)
    attached = []
    for word in words:
        text = next(words, None) if word in ("-p", "--prompt") else None
        attached.append(word if text is None else f"--prompt={text}")
    return attached


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] == ["bench"]:
        running.bench(arguments[1:])
    args = _parser().parse_args(_with_prompt_attached(arguments))
    args.action(args)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that a partial output is removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with running_a_command(), naming_files():
            warnings = logging.StreamHandler()
            warnings.setFormatter(logging.Formatter("warning: %(message)s"))
            logging.getLogger("ggsmith").addHandler(warnings)
            _dispatch(sys.argv[1:])
    except Error as error:
        sys.exit(f"error: {reports.printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
