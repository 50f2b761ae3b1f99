"""Measures the CPU time of a clean build of every variant, against that of a peer's build.

Each round runs both once. Run it from the checkout: python -m tools.bench.build_time --peer-build COMMAND
"""

import argparse
import shlex
import sys
import tempfile

from .rounds import CHECKOUT, positive, print_table, run


def _round(peer: list[str], options: list[str]) -> dict[str, float]:
    theirs = run(*peer)
    with tempfile.TemporaryDirectory() as folder:
        scons = [sys.executable, "-m", "SCons", "-Q", "-C", CHECKOUT, *options]
        scons += [f"build_dir={folder}", "cache_dir=", "ccache=0"]
        clean, again = run(*scons), run(*scons)
    return {
        "Clean build, CPU s": clean.cpu_seconds,
        "Peer's build, CPU s": theirs.cpu_seconds,
        "CPU time / peer's": clean.cpu_seconds / theirs.cpu_seconds,
        "Clean build, s": clean.seconds,
        "Files compiled": clean.output.count("compile "),
        "Second build, s": again.seconds,
        "Files compiled again": again.output.count("compile "),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--peer-build", required=True, type=shlex.split, metavar="COMMAND", help="builds the peer from clean, uncached"
    )
    parser.add_argument("--rounds", type=positive, default=3, help="default %(default)s")
    parser.add_argument("options", nargs="*", default=["variants=all"], help="for scons; default variants=all")
    args = parser.parse_args()
    print_table([_round(args.peer_build, args.options) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
