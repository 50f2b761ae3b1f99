"""`ggsmith audit`."""

import argparse
import json
import sys

from .._api import auditing
from . import reports


def audit(args: argparse.Namespace) -> None:
    rules = {name: getattr(args, name) for name in ("glibc", "relocatable", "libraries", "exports")}
    report = auditing.audit(args.file, args.variant, **rules)
    print(json.dumps(report) if args.json else reports.audit_report(args.file, report), flush=True)
    if report["faults"]:
        sys.exit(1)


def add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a program, a shared library or an object file")
    command.add_argument("--variant", required=True, metavar="NAME", help="the CPU that it must run on")
    command.add_argument("--glibc", metavar="VERSION", help="also fail if it needs a newer glibc")
    command.add_argument("--relocatable", action="store_true", help="also fail on a run path without $ORIGIN")
    for flag, subject in (("--libraries", "a needed library"), ("--exports", "an exported symbol")):
        explanation = f"also fail on {subject} that matches none of these"
        command.add_argument(flag, type=lambda text: text.split(","), metavar="PATTERN,...", help=explanation)
    command.add_argument("--json", action="store_true")
