"""Measures how much faster a chat model replies with drafts than without, and checks that the text is the same.

It rewrites given texts greedily, and writes freely with the default sampling. The two replies take turns every few
tokens, so both see the same machine. Reading the prompt is left out. Run it from the checkout, with ggsmith installed:
python -m tools.bench.speculation MODEL.gguf
"""

import argparse
import itertools
import sys
import time
import tomllib
from pathlib import Path

import ggsmith

from .rounds import positive, print_table

TURN_PIECES = 24
SAMPLINGS = {"rewriting": ggsmith.Sampling(temperature=0), "writing": ggsmith.Sampling(seed=1)}


def _seconds(models: list[ggsmith.Model], request: str, sampling: ggsmith.Sampling, tokens: int) -> list[float]:
    prompt = models[0].chat_prompt([{"role": "user", "content": request}])
    streams = [model.stream(prompt, max_tokens=tokens, sampling=sampling) for model in models]
    texts, seconds = [next(stream, "") for stream in streams], [0.0 for _ in models]
    for turn in itertools.count():
        before = len(texts[0])
        for i in (0, 1) if turn % 2 else (1, 0):
            start = time.perf_counter()
            texts[i] += "".join(itertools.islice(streams[i], TURN_PIECES))
            seconds[i] += time.perf_counter() - start
        if texts[0] != texts[1]:
            sys.exit(f"error: the replies differ:\n{texts[0]}\n\n{texts[1]}")
        if len(texts[0]) == before:
            break
    return seconds


def _round(models: list[ggsmith.Model], requests: dict[str, dict[str, str]], tokens: int) -> dict[str, float]:
    figures: dict[str, float] = {}
    for kind, sampling in SAMPLINGS.items():
        times = {name: _seconds(models, request, sampling, tokens) for name, request in requests[kind].items()}
        times[f"All {kind}"] = [sum(each) for each in zip(*times.values(), strict=True)]
        figures |= {f"{name}: speed with / without": plain / drafted for name, (plain, drafted) in times.items()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--spec-type", help="default: ngram-simple, or draft-simple with -md")
    parser.add_argument("-md", "--model-draft", type=Path)
    parser.add_argument("--requests", type=Path, default=Path(__file__).with_suffix(".toml"), help="a file like that")
    for name, default in (("threads", 2), ("rounds", 3), ("tokens", 192)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args()
    requests = tomllib.loads(args.requests.read_text("utf-8"))
    spec_type = args.spec_type or ("draft-simple" if args.model_draft else "ngram-simple")
    with (
        ggsmith.Model(args.model, context=2048, threads=args.threads) as plain,
        ggsmith.Model(
            args.model, context=2048, threads=args.threads, spec_type=spec_type, draft_model=args.model_draft
        ) as drafting,
    ):
        rounds = [_round([plain, drafting], requests, args.tokens) for _ in range(args.rounds)]
    print(f"{args.model.name}, {spec_type}, {args.threads} threads, up to {args.tokens} tokens a reply\n")
    print_table(rounds)


if __name__ == "__main__":
    main()
