"""The command line of prepare.py."""

import argparse
import json
import signal
import sys
from pathlib import Path

from ..._console import running_a_command
from . import bump, manifest, staging
from .errors import ending_on_errors, printable

OWN_MANIFEST = Path(__file__).parents[4] / "patches/manifest.toml"


def _stage(args: argparse.Namespace) -> None:
    for staged in staging.stage(list(manifest.load(args.manifest).sources.values()), args.output):
        for warning in staged.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)
        print(printable("\n".join([*map(str, staged.outcomes), f"staged {staged.tree}"])))


def _bump(args: argparse.Namespace) -> None:
    loaded = manifest.load(args.manifest)
    review = bump.review(loaded, loaded.source(args.name), args.rev)
    written = args.write and not review.breaks
    if written:
        manifest.move_pin(loaded, loaded.source(args.name), review.new_rev)
    if args.json:
        print(json.dumps(review.as_json() | {"written": written}, default=str))
    elif review.breaks:
        print(printable(f"{review}\nThe new pin breaks the above, so {loaded.path} is unchanged."))
    else:
        action = f"{loaded.path} has the new pin" if written else "--write moves the pin"
        print(printable(f"{review}\nNothing breaks. {action}."))
    sys.exit(int(review.breaks))


def _parser() -> argparse.ArgumentParser:
    summary = "Stages a copy of each source with its patches applied: all of them, or none."
    parser = argparse.ArgumentParser(prog="prepare.py", description=summary, allow_abbrev=False)
    parser.add_argument("--manifest", type=Path, default=OWN_MANIFEST, metavar="FILE", help="default: the engine's own")
    parser.add_argument("--output", type=Path, default="build/staged", metavar="DIR", help="default: %(default)s")
    parser.set_defaults(action=_stage)
    summary = "report what a new pin would break, and exit with 1 if anything"
    command = parser.add_subparsers().add_parser("bump", help=summary, description=summary, allow_abbrev=False)
    command.add_argument("name", metavar="NAME", help="a source of the manifest")
    command.add_argument("rev", metavar="REV", help="a commit, a tag or a branch")
    command.add_argument("--manifest", type=Path, default=argparse.SUPPRESS, metavar="FILE")
    command.add_argument("--json", action="store_true")
    command.add_argument("--write", action="store_true", help="move the pin, if nothing breaks")
    command.set_defaults(action=_bump)
    return parser


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # unwind, so that scratch trees are removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ending_on_errors(), running_a_command():
        args = _parser().parse_args()
        args.action(args)
