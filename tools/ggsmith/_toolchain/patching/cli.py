"""`ggsmith prepare` and `ggsmith bump`, and prepare.py, which has both without an installed package."""

import argparse
import json
import signal
import sys
from pathlib import Path

from ..._console import running_a_command
from . import manifest, staging
from .bump import review as review_pin
from .errors import ending_on_errors, printable

OWN_MANIFEST = Path(__file__).parents[4] / "patches/manifest.toml"
PROJECT_MANIFEST = Path("ggsmith.toml")
PREPARE_SUMMARY = "stage a copy of each source with its patches applied: all of them, or none"
BUMP_SUMMARY = "report what a new pin would break, and exit with 1 if anything"


def prepare(args: argparse.Namespace) -> None:
    for staged in staging.stage(list(manifest.load(args.manifest).sources.values()), args.output):
        for warning in staged.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)
        print(printable("\n".join([*map(str, staged.outcomes), f"staged {staged.tree}"])))


def bump(args: argparse.Namespace) -> None:
    loaded = manifest.load(args.manifest)
    review = review_pin(loaded, loaded.source(args.name), args.rev)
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


def _add_manifest(command: argparse.ArgumentParser, default: Path | str) -> None:
    shown = f"default: {PROJECT_MANIFEST}" if default == PROJECT_MANIFEST else "default: the engine's own"
    command.add_argument("--manifest", type=Path, default=default, metavar="FILE", help=shown)


def add_prepare_options(command: argparse.ArgumentParser, default_manifest: Path = PROJECT_MANIFEST) -> None:
    _add_manifest(command, default_manifest)
    command.add_argument("--output", type=Path, default="build/staged", metavar="DIR", help="default: %(default)s")


def add_bump_options(command: argparse.ArgumentParser, default_manifest: Path | str = PROJECT_MANIFEST) -> None:
    command.add_argument("name", metavar="NAME", help="a source of the manifest")
    command.add_argument("rev", metavar="REV", help="a commit, a tag or a branch")
    _add_manifest(command, default_manifest)
    command.add_argument("--json", action="store_true")
    command.add_argument("--write", action="store_true", help="move the pin, if nothing breaks")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="prepare.py", description=PREPARE_SUMMARY, allow_abbrev=False)
    add_prepare_options(parser, OWN_MANIFEST)
    parser.set_defaults(action=prepare)
    commands = parser.add_subparsers()
    command = commands.add_parser("bump", help=BUMP_SUMMARY, description=BUMP_SUMMARY, allow_abbrev=False)
    add_bump_options(command, argparse.SUPPRESS)  # --manifest may also stand before `bump`
    command.set_defaults(action=bump)
    return parser


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # unwind, so that scratch trees are removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ending_on_errors(), running_a_command():
        args = _parser().parse_args()
        args.action(args)
