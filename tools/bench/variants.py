"""Times each variant that this CPU runs, on one file. Each round runs them all, and ratios are taken within a round.

Run it from the checkout, with ggsmith installed: python -m tools.bench.variants GGUF
"""

import argparse
import json

import ggsmith

from .rounds import GGSMITH, positive, print_table, run


def _rates(variant: str, args: argparse.Namespace) -> dict[str, float]:
    flags = ["-m", args.file, "-p", args.prompt, "-n", args.generate, "-t", args.threads, "-r", 1, "-o", "json"]
    prompt, generation = json.loads(run("env", f"GGSMITH_VARIANT={variant}", *GGSMITH, "bench", *flags).output)
    return {"Prompt": prompt["avg_ts"], "Generation": generation["avg_ts"]}


def _round(names: list[str], args: argparse.Namespace) -> dict[str, float]:
    rates = {name: _rates(name, args) for name in names}
    figures = {}
    for work, baseline in rates[names[0]].items():
        figures[f"{work}, {names[0]}, tokens/s"] = baseline
        figures |= {f"{work}, {name} / {names[0]}": rates[name][work] / baseline for name in names[1:]}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", metavar="GGUF")
    for name, default in (("threads", 2), ("rounds", 5), ("prompt", 128), ("generate", 32)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    names = [variant["name"] for variant in ggsmith.info()["variants"] if variant["supported"]]
    print_table([_round(names, args) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
