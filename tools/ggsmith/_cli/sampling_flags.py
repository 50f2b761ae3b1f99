"""The sampling flags of `run` and `serve`."""

import argparse

from .._generate.sampling import Sampling

_FLAGS = (  # with its field of Sampling
    ("--temp", "temperature", float, "0 is greedy"),
    ("--top-k", "top_k", int, "0 is off"),
    ("--top-p", "top_p", float, "1 is off"),
    ("--min-p", "min_p", float, "0 is off"),
    ("--repeat-penalty", "repeat_penalty", float, "1 is off"),
    ("--repeat-last-n", "repeat_last_n", int, "tokens that the penalty looks at; -1 is all"),
)


def add_sampling_options(command: argparse.ArgumentParser, fallbacks: Sampling) -> None:
    for flag, name, kind, meaning in _FLAGS:
        explanation = f"{meaning} (default: the file's, or {getattr(fallbacks, name):g})"
        command.add_argument(flag, dest=name, type=kind, metavar="N", help=explanation)
    command.add_argument("-s", "--seed", type=int, metavar="N", help="default: random")


def sampling_of(args: argparse.Namespace) -> Sampling:
    given = {name: value for _, name, *_ in _FLAGS if (value := getattr(args, name)) is not None}
    return Sampling(**given, seed=None if args.seed == -1 else args.seed)
