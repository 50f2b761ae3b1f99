"""`ggsmith build`."""

import argparse
from pathlib import Path

from .._errors import whole
from .._toolchain.patching import manifest
from .._toolchain.patching.cli import PROJECT_MANIFEST
from .._toolchain.patching.errors import ending_on_errors


def build(args: argparse.Namespace) -> None:
    from .._package import pipeline

    with ending_on_errors():  # which keeps the lines of a compiler's message
        pipeline.build(
            manifest.load(args.manifest),
            is_release=args.release,
            variants=args.variants and args.variants.replace(",", " ").split(),
            target=args.target,
            ccache=args.ccache,
            processes=None if args.jobs is None else whole("--jobs", args.jobs, 1, 4096),
            verbose=args.verbose,
            build_dir=args.build_dir,
            dist_dir=args.dist_dir,
        )


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--manifest", type=Path, default=PROJECT_MANIFEST, metavar="FILE", help="default: %(default)s")
    command.add_argument("--release", action="store_true", help="also pack the variants behind a launcher")
    command.add_argument("--variants", metavar="NAME,...", help="instead of the manifest's; also all, or native")
    command.add_argument("--target", metavar="SYSTEM", help="such as linux-aarch64; built with zig unless CC is set")
    command.add_argument("--ccache", action="store_true", help="compile through ccache")
    command.add_argument("-j", "--jobs", type=int, metavar="N", help="compilers at once; default: one for each core")
    command.add_argument("--verbose", action="store_true", help="show what the project's build prints")
    command.add_argument("--build-dir", type=Path, metavar="DIR", help="default: build, or build/SYSTEM with --target")
    command.add_argument("--dist-dir", type=Path, default="dist", metavar="DIR", help="default: %(default)s")
