"""Times streamed generation through the gRPC back end against the HTTP server, for one client and for several.

Run it from the checkout, with the serve extra installed: python -m tools.bench.localai GGUF
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import grpc

from ggsmith._serve.localai.protocol import SERVICE, messages

from .rounds import print_table
from .serving import arguments, listening, rate, serving, stream

CONTEXT = 2048

_Client = Callable[[int], int]


def _load(channel: grpc.Channel, args: argparse.Namespace) -> None:
    options = messages.ModelOptions(
        ModelFile=str(args.file), Threads=args.threads, ContextSize=CONTEXT, Options=[f"parallel:{args.clients}"]
    )
    result = messages.Result.FromString(channel.unary_unary(f"/{SERVICE}/LoadModel")(options.SerializeToString()))
    if not result.success:
        sys.exit(f"error: {result.message}")


def _predict(channel: grpc.Channel, tokens: int, seed: int) -> int:
    """The same request as `stream` makes."""
    request = messages.PredictOptions(Prompt="Once", Tokens=tokens, Seed=seed, Temperature=1, IgnoreEOS=True)
    *_, last = map(
        messages.Reply.FromString, channel.unary_stream(f"/{SERVICE}/PredictStream")(request.SerializeToString())
    )
    return int(last.tokens)


def _round(over_http: _Client, over_grpc: _Client, clients: int, number: int) -> dict[str, float]:
    figures = {}
    for label, count in (("One client", 1), (f"{clients} clients", clients)):
        order = (over_http, over_grpc) if number % 2 else (over_grpc, over_http)
        rates = {client: rate(client, count) for client in order}
        figures[f"{label}: HTTP, tokens/s"] = rates[over_http]
        figures[f"{label}: gRPC / HTTP"] = rates[over_grpc] / rates[over_http]
    return figures


def main() -> None:
    args = arguments(__doc__)
    with (
        serving("-m", args.file, "-t", args.threads, "-np", args.clients, "-c", CONTEXT) as (_, http_port),
        listening("backend", "--addr", "127.0.0.1:0") as (_, grpc_port),
        grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        _load(channel, args)
        for client in (partial(stream, http_port, 2), partial(_predict, channel, 2)):
            rate(client, args.clients)  # maps the file
        over_http, over_grpc = partial(stream, http_port, args.generate), partial(_predict, channel, args.generate)
        print_table([_round(over_http, over_grpc, args.clients, number) for number in range(args.rounds)])


if __name__ == "__main__":
    main()
