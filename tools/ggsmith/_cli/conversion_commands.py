"""The commands that make, check and change GGUF files: `convert`, `verify`, `edit` and `surgery`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._api import converting
from .._convert.options import Options
from .._errors import Error
from . import reports
from .quantizing_commands import TYPE_NAMES, add_quantizing_options, carry_out, print_dry_run

if TYPE_CHECKING:
    from .._convert.lora_file import LoraConversion
    from .._convert.sets import FileSet
    from .._publish.extras import Extras

# Flags of convert_hf_to_gguf.py. docs/convert_hf_to_gguf.md explains each.
_ALWAYS_SO = ("--use-temp-file", "--no-lazy", "--verbose", "--remote")
_UNSUPPORTED = {
    "Leave it out; the table of per-layer embeddings stays in the model's file.": ("--ple-only", "--no-ple"),
    "Convert the whole model; its file has the vocabulary.": ("--vocab-only",),
    "Convert without it, and swap the bytes with gguf-convert-endian.": ("--bigendian",),
    "Use the model's checkpoint in transformers' format.": (
        "--mistral-format",
        "--disable-mistral-community-chat-template",
    ),
    "Use --outtype q8_0.": ("--fp8-as-q8",),
    "Leave it out; the answers are the same.": ("--fuse-gate-up-exps", "--fuse-qkv"),
    "Leave it out to convert a text model.": (
        "--mtp",
        "--dspark",
        "--target-model-dir",
        "--sentence-transformers-dense-modules",
    ),
}


class _Unsupported(argparse.Action):
    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        raise Error(f"convert_hf_to_gguf.py's {option_string} is not supported. {self.const}")


class _PrintFamilies(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from .._convert.families import MODEL_TYPES
        from .._convert.source_model import OTHER_TYPES

        print("\n".join([*MODEL_TYPES, *OTHER_TYPES]))
        parser.exit()


class _Outfile(argparse.Action):
    """A script that gives --outfile and no --outtype expects 16 bits, and would not notice getting four."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, *_: Any, **__: Any) -> None:
        namespace.output, namespace.default_type = values, "auto"


def text_argument(argument: str) -> str:
    """Text is UTF-8, whatever the locale says."""
    return os.fsencode(argument).decode(errors="surrogateescape")


def _add_source(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="the folder or hub id of a checkpoint or a LoRA adapter")
    command.add_argument("--revision", help="a branch, tag or commit of a hub id")
    command.add_argument("--base", metavar="MODEL", help="an adapter's base (default: the one that it names)")
    command.add_argument(
        "--vision-tower", metavar="MODEL", help="an original LLaVA's tower (default: the one that it has or names)"
    )
    command.add_argument("-t", "--threads", type=int, metavar="N", help="default: all available")


def add_convert_options(command: argparse.ArgumentParser) -> None:
    _add_source(command)
    command.add_argument("-o", "--output", help="a file or a folder (default: ./MODEL-TYPE.gguf)")
    command.add_argument("--type", "--outtype", help=f"{TYPE_NAMES} or auto (default: q4_k_m); several with commas")
    command.add_argument("--adapter", action="store_true", help="write a LoRA adapter as a file of its own, in f16")
    add_quantizing_options(command)
    command.add_argument(
        "--verify", action="store_true", help="compare the file with MODEL, and keep it only if it passes"
    )
    command.add_argument("--like", metavar="MODEL_TYPE", help="convert an unlisted model as this family, and verify it")
    parts = command.add_mutually_exclusive_group()
    parts.add_argument("--mmproj", action="store_const", const=True, help="write only a vision model's projector")
    parts.add_argument(
        "--no-mmproj", dest="mmproj", action="store_const", const=False, help="write only its text model"
    )
    command.add_argument(
        "--mmproj-type", metavar="TYPE", help="f32, f16 or q8_0 (default: --type if it is one of those, else f16)"
    )
    command.add_argument(
        "--no-mtp", "--no-nextn", dest="mtp", action="store_false", help="leave out layers for multi-token prediction"
    )
    command.add_argument("--model-name", type=text_argument, metavar="NAME", help="the file's general.name")
    command.add_argument("--metadata", metavar="FILE", help="a JSON object of general.* keys, over the model card's")
    command.add_argument(
        "--extras", metavar="LIST", help="also write any of card, checksums, reports, modelfile, or all"
    )
    command.add_argument("--test-text", metavar="TEXTFILE", help="measure the card's table on this text")
    command.add_argument("--print-supported-models", action=_PrintFamilies, nargs=0, help="list the model types")
    command.add_argument("--outfile", action=_Outfile, help="as -o, but the default type is auto")
    command.add_argument(*_ALWAYS_SO, action="store_true", help=argparse.SUPPRESS)
    for remedy, flags in _UNSUPPORTED.items():
        command.add_argument(*flags, action=_Unsupported, nargs="?", const=remedy, help=argparse.SUPPRESS)
    command.set_defaults(default_type=converting.DEFAULT_TYPE)


def _write_adapter(conversion: "LoraConversion", args: argparse.Namespace) -> None:
    from .progress import writing_display

    if args.dry_run:
        print_dry_run(conversion)
        return
    with writing_display(conversion):
        report = converting.write_adapter(conversion, args.verify, args.threads)
    if report:
        print(reports.verify_report(str(conversion.output), args.model, report))


def _write_set(files: "FileSet", extras: "Extras", args: argparse.Namespace) -> None:
    from .._publish.writing import write_set
    from .progress import progress_display, writing_display

    for conversion in (each for each in files.conversions if each not in files.missing):
        print(f"kept {conversion.output}, which is written already", file=sys.stderr)
    if args.dry_run:
        for conversion in files.missing:
            print_dry_run(conversion)
        return
    found = write_set(files, args.verify or extras.has_reports, args.threads, writing_display)
    for path, report in found.items():
        print(reports.verify_report(str(path), args.model, report), end="\n\n")
    with progress_display() as progress:
        written = extras.write(files, found, args.force, args.threads, progress)
    for path in written:
        print(f"wrote {path}", file=sys.stderr)


def convert(args: argparse.Namespace) -> None:
    from .._convert import lora_file, pipeline
    from .._convert.checkpoint import hub

    default_type = "auto" if args.adapter else args.default_type
    source, type_name = hub.open_source(args.model, args.revision), default_type if args.type is None else args.type
    request = pipeline.Request(
        args.output,
        type_name,
        args.force,
        args.base,
        args.model_name,
        args.mmproj,
        args.mmproj_type,
        args.vision_tower,
        Options.among(vars(args)),
        args.mtp,
        args.like,
        args.metadata,
        args.dry_run,
    )
    types, extras = converting.names_in(type_name), converting.names_in(args.extras or ())
    if types[1:] or extras or args.test_text:
        _write_set(*converting.plan_set(source, request, types, extras, args.test_text, args.adapter), args)
        return
    if args.adapter:
        _write_adapter(lora_file.plan(source, request), args)
        return
    conversion = pipeline.plan(source, request)
    if report := carry_out(conversion, args, args.verify or bool(args.like)):
        print(reports.verify_report(str(conversion.output), args.model, report))


def add_verify_options(command: argparse.ArgumentParser) -> None:
    _add_source(command)
    command.add_argument("file", metavar="GGUF")
    parts = command.add_mutually_exclusive_group()
    parts.add_argument(
        "--mmproj", default=True, metavar="GGUF", help="default: mmproj-<the file's name>, if it is there"
    )
    parts.add_argument("--no-mmproj", dest="mmproj", action="store_false", help="check only the text model")
    command.add_argument("--no-logits", action="store_true", help="run no model, for one that outgrows the memory")
    command.add_argument("--json", action="store_true")


def verify(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("revision", "base", "mmproj", "vision_tower", "threads")}
    report = converting.verify(args.model, args.file, logits=not args.no_logits, **options)
    print(json.dumps(report) if args.json else reports.verify_report(args.file, args.model, report), flush=True)
    if report["faults"]:
        sys.exit(1)


def add_edit_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", type=Path, metavar="GGUF")
    places = command.add_mutually_exclusive_group(required=True)
    places.add_argument("-o", "--output", help="the new file, or a folder for it")
    places.add_argument("--in-place", action="store_true", help="replace GGUF, once the new file is whole")
    repeated: dict[str, Any] = {"action": "append", "type": text_argument}
    command.add_argument("--set", metavar="KEY=VALUE", help="a key keeps its type; a list is JSON", **repeated)
    command.add_argument("--remove", metavar="KEY", **repeated)
    command.add_argument("--metadata", metavar="FILE", help="a JSON object of keys and values; null removes a key")
    command.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja template")
    command.add_argument("--force", action="store_true", help="replace an existing output")


def edit(args: argparse.Namespace) -> None:
    from .._convert.gguf import edit

    path = edit.edit(
        args.file, args.output, args.set or (), args.remove or (), args.chat_template, args.force, args.metadata
    )
    print(f"wrote {path}", file=sys.stderr)


def add_surgery_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a LLaVA checkpoint's folder or hub id")
    command.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    command.add_argument("--revision", help="a branch, tag or commit of a hub id")
    command.add_argument("--force", action="store_true", help="replace existing outputs")


def surgery(args: argparse.Namespace) -> None:
    from .._convert.checkpoint.hub import open_source
    from .._convert.towers.surgery import write_parts

    for path in write_parts(open_source(args.model, args.revision), args.output, args.force):
        print(f"wrote {path}", file=sys.stderr)
