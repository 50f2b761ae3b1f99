"""`quantize`, `imatrix` and `compare`, and the flags that `convert` shares with the first."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._api import converting
from .._convert.options import COMPARED_CHUNKS, Options
from .._errors import Error
from .._publish import markdown, plots
from . import reports

if TYPE_CHECKING:
    from .._convert.lora_file import LoraConversion
    from .._convert.pipeline import Conversion

# Written out, since --help should not wait for the converter's imports.
TYPE_NAMES = (
    "f32, f16, bf16, q8_0, q6_k, q5_k_s/m, q5_0/1, q4_k_s/m, q4_0/1, iq4_nl/xs, nvfp4, mxfp4_moe, q3_k_s/m/l, "
    "iq3_xxs/xs/s/m, q2_k, q2_k_s, iq2_xxs/xs/s/m, iq1_s/m"
)


def _add_parse_special(command: argparse.ArgumentParser) -> None:
    command.add_argument("--parse-special", action="store_true", help="control tokens in a plain text count as tokens")


def add_quantizing_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--tensor-type",
        dest="tensor_types",
        metavar="PATTERN=TYPE",
        help="for matching matrices",
        action="append",
    )
    add("--imatrix", metavar="FILE", help="an importance matrix")
    add("--calibrate", metavar="TEXTFILE", help="carry each rounding error into the weights left; also JSONL chats")
    _add_parse_special(command)
    add("--chunks", type=int, metavar="N", help="the most chunks of 512 tokens to calibrate on (default: 16 to 64)")
    add("--size", metavar="SIZE", help="choose each matrix's type for the best model that fits, such as 900MB")
    add("--split-max-size", metavar="SIZE", help="write parts of at most this size")
    add("--split-max-tensors", type=int, metavar="N", help="or of at most this many tensors")
    add("--no-tensor-first-split", action="store_true", help="give the first part only the metadata")
    add("--scheduler", metavar="ADDRESS", help="quantize on this Dask cluster")
    add("--force", action="store_true", help="replace an existing output")
    add("--dry-run", action="store_true", help="show the tensors and the size, and write nothing")


def print_dry_run(conversion: "Conversion | LoraConversion") -> None:
    for path, layout in conversion.layouts.items():
        print(f"{reports.tensor_report(layout.described()['tensors'], layout.size)}\nwould write {path}")
    conversion.log_warnings()


def carry_out(conversion: "Conversion", args: argparse.Namespace, verify: bool = False) -> dict[str, Any] | None:
    from .._convert import pipeline
    from .progress import writing_display

    if not args.dry_run:
        with writing_display(conversion) as progress:
            if verify:
                from .._verify.conversion import write_verified

                return write_verified(conversion, args.threads, progress)
            pipeline.write(conversion, args.threads, progress)
        return None
    print_dry_run(conversion)
    return None


def add_quantize_options(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [flags] IN [OUT] TYPE [THREADS]"
    add = command.add_argument
    add("words", nargs="+", metavar="IN [OUT] TYPE [THREADS]", help=f"TYPE is {TYPE_NAMES} or copy")
    add_quantizing_options(command)
    add("--allow-requantize", action="store_true", help="take tensors that are quantized already")
    add("--leave-output-tensor", action="store_true", help="keep output.weight as it is")
    add("--pure", action="store_true", help="give all matrices the same type")
    add("--output-tensor-type", metavar="TYPE")
    add("--token-embedding-type", metavar="TYPE")
    add("--tensor-type-file", type=Path, metavar="FILE", help="a list of PATTERN=TYPE")
    add("--include-weights", dest="included", metavar="NAME", help="use the imatrix only for these", action="append")
    add("--exclude-weights", dest="excluded", metavar="NAME", help="or for all but these", action="append")
    add("--keep-split", action="store_true", help="write about as many parts as IN has")
    add("--override-kv", metavar="KEY=TYPE:VALUE", help="as edit's --set", action="append")
    add("--prune-layers", help=argparse.SUPPRESS)
    add("-t", "--threads", type=int, metavar="N", help="default: all available")


def _quantize_words(args: argparse.Namespace) -> tuple[Path, str | None, str]:
    """As in llama-quantize, the second word is the type if it can be one. With --size, the type may be left out."""
    from .._convert.quantize.mixes import is_type_name

    source, *rest = args.words
    output = None if not rest or is_type_name(rest[0]) or not (rest[1:] or args.size) else rest.pop(0)
    if not args.size and (not rest or rest[0].endswith(".gguf")):
        raise Error(f"no type is given for {source}. Write IN [OUT] TYPE, with a type such as q4_k_m.")
    type_name, *rest = rest or [converting.DEFAULT_TYPE]
    if len(rest) > 1 or not all(word.isdecimal() for word in rest):
        raise Error(f"{' '.join(rest)} is not a number of threads. Write IN [OUT] TYPE [THREADS].")
    args.threads = int(rest[0]) if rest else args.threads
    return Path(source), output, type_name


def quantize(args: argparse.Namespace) -> None:
    from .._convert import requantizing
    from .._convert.checkpoint.source import read_text

    if args.prune_layers:
        raise Error("llama-quantize's --prune-layers is not supported. Prune the checkpoint instead.")
    if args.tensor_type_file:
        args.tensor_types = (args.tensor_types or []) + read_text(args.tensor_type_file).split()
    named = {name: getattr(args, name) for name in ("force", "allow_requantize", "leave_output_tensor", "keep_split")}
    named |= {
        "settings": args.override_kv or (),
        "output_type": args.output_tensor_type,
        "embedding_type": args.token_embedding_type,
    }
    carry_out(requantizing.plan(*_quantize_words(args), Options.among(vars(args)), **named), args)


def _add_text_options(command: argparse.ArgumentParser, chunks: int | None) -> None:
    command.add_argument(
        "--chunks", type=int, default=chunks, metavar="N", help=f"the most to use (default: {chunks or 'all'})"
    )
    command.add_argument("-c", "--ctx-size", type=int, metavar="N", help="tokens in a chunk (default 512)")
    command.add_argument("-t", "--threads", type=int, metavar="N", help="default: all available")
    command.add_argument("--force", action="store_true", help="replace an existing output")


def add_imatrix_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("-m", "--model", type=Path, required=True, metavar="GGUF")
    command.add_argument("-f", "--file", type=Path, required=True, metavar="TEXTFILE", help="or JSONL chats")
    _add_parse_special(command)
    command.add_argument("-o", "--output", "--output-file", help="a file or a folder (default: ./imatrix.gguf)")
    _add_text_options(command, None)


def imatrix(args: argparse.Namespace) -> None:
    from .._convert.calibration.imatrix import write_imatrix
    from .progress import progress_display

    chunks = None if args.chunks == -1 else args.chunks
    with progress_display() as progress:
        path = write_imatrix(
            args.model,
            args.file,
            args.output,
            chunks,
            args.ctx_size,
            args.force,
            args.threads,
            progress,
            args.parse_special,
        )
    print(f"wrote {path}", file=sys.stderr)


def add_compare_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="the source: a checkpoint's folder, a hub id or a GGUF file")
    command.add_argument("files", nargs="+", type=Path, metavar="GGUF")
    command.add_argument("-f", "--file", "--text", type=Path, metavar="TEXTFILE", help="default: one short paragraph")
    command.add_argument("--revision", help="a branch, tag or commit of a hub id")
    command.add_argument("--plot", type=Path, metavar="FILE", help="also draw the plot as SVG, PNG or PDF")
    forms = command.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true")
    forms.add_argument("--markdown", action="store_true", help="print the table for a model card")
    _add_text_options(command, COMPARED_CHUNKS)


def compare(args: argparse.Namespace) -> None:
    from .._verify import comparison
    from .progress import progress_display

    if args.plot:
        plots.check_picture(args.plot, args.force, filter(None, [*args.files, args.file]))
    with progress_display() as progress:
        report = comparison.compare(
            args.model, args.files, args.file, args.chunks, args.ctx_size, args.revision, args.threads, progress
        )
    form = json.dumps if args.json else markdown.comparison_table if args.markdown else reports.comparison_report
    print(form(report))
    if args.plot:
        plots.write_picture(args.plot, report["files"], Path(args.model).name, args.force)
