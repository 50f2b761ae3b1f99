"""`ggsmith prepare` and `ggsmith bump`, and prepare.py, which has both without an installed package."""

import argparse
import json
import signal
import sys
from pathlib import Path

from ..._console import running_a_command
from . import manifest, staging
from .bump import try_pin, write
from .errors import ending_on_errors, printable
from .review import Review

OWN_MANIFEST = Path(__file__).parents[4] / "patches/manifest.toml"
PROJECT_MANIFEST = Path("ggsmith.toml")
PREPARE_SUMMARY = "stage a copy of each source with its patches applied: all of them, or none"
BUMP_SUMMARY = "report what a new pin would break, and exit with 1 if anything"


def prepare(args: argparse.Namespace) -> None:
    for staged in staging.stage(list(manifest.load(args.manifest).sources.values()), args.output):
        for warning in staged.warnings:
            print(printable(f"warning: {warning}"), file=sys.stderr)
        print(printable("\n".join([*map(str, staged.outcomes), f"staged {staged.tree}"])))


def _verdict(review: Review, path: Path, written: bool) -> str:
    if review.breaks and written:
        return f"The new pin breaks the above, but {path} has it, as --force asks."
    if review.breaks:
        return f"The new pin breaks the above, so {path} is unchanged. --force moves the pin all the same."
    finding = "Nothing breaks in what was checked."
    if doubts := len(review.files_in_doubt):
        finding = f"No break was found, but {doubts} of your files could not be checked in full."
    return f"{finding} {path} has the new pin." if written else f"{finding} --write moves the pin."


def bump(args: argparse.Namespace) -> None:
    loaded = manifest.load(args.manifest)
    source = loaded.source(args.name)
    review = try_pin(loaded, source, args.rev, refresh=args.refresh, build=args.build)
    written = args.force or ((args.write or args.refresh) and not review.breaks)
    refreshed = write(loaded, source, review) if written else []
    if args.json:
        print(json.dumps(review.as_json() | {"written": written, "refreshed": list(map(str, refreshed))}))
    else:
        lines = [str(review), *(f"Refreshed {patch}" for patch in refreshed), _verdict(review, loaded.path, written)]
        print(printable("\n".join(lines)))
    sys.exit(int(review.breaks and not args.force))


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
    command.add_argument("--refresh", action="store_true", help="as --write, and rewrite the patches that only drifted")
    command.add_argument("--force", action="store_true", help="move the pin whatever breaks, and exit with 0")
    command.add_argument("--build", action="store_true", help="also build one variant of [build] at the new pin")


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
