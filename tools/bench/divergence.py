"""Compares the KL divergence from the source model of our engine and of llama.cpp, on the same files and text.

Run it from the checkout, with ggsmith[verify] installed:
python -m tools.bench.divergence MODEL TEXTFILE GGUF... --peer-perplexity PATH/llama-perplexity
"""

import argparse
import shlex
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ggsmith

from .rounds import positive, run

Floats = NDArray[np.float32]

KEPT_NATS = 16  # llama-perplexity raises any logit that lies further below the highest, so ours are raised too


def read_saved_logits(path: Path) -> tuple[NDArray[np.int32], Floats]:
    """The ids of each chunk, and the logits after those of its second half but the last.

    After a mark of 8 bytes come three sizes and the ids. A row is a step, a lowest value, and 16-bit multiples.
    """
    length, vocabulary, chunks = map(int, np.fromfile(path, np.int32, 3, offset=8))
    ids = np.fromfile(path, np.int32, chunks * length, offset=20).reshape(chunks, length)
    layout = np.dtype([("step", "f4"), ("lowest", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(path, layout, offset=20 + ids.nbytes)
    return ids, (rows["codes"][:, :vocabulary] * rows["step"][:, None]).reshape(chunks, -1, vocabulary)


def _log_probabilities(logits: Floats) -> NDArray[np.float64]:
    raised = np.maximum(logits.astype(np.float64) - logits.max(-1, keepdims=True), -KEPT_NATS)
    return np.asarray(raised - np.log(np.exp(raised).sum(-1, keepdims=True)))


def divergence(source: Floats, other: Floats) -> float:
    want, got = _log_probabilities(source), _log_probabilities(other)
    return float((np.exp(want) * (want - got)).sum(-1).mean())


def main(arguments: list[str] | None = None) -> None:
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("text", metavar="TEXTFILE")
    parser.add_argument("files", nargs="+", metavar="GGUF")
    parser.add_argument("--peer-perplexity", required=True, metavar="COMMAND", help="with any flags of its own")
    for name, default in (("chunks", 8), ("length", 128)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args(arguments)
    source = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    scored = slice(args.length // 2, -1)
    print("| File | Ours | Peer's | Ours / peer's |\n|---|---:|---:|---:|")
    for file in args.files:
        with tempfile.NamedTemporaryFile() as saved:
            flags = [
                "-m",
                file,
                "-f",
                args.text,
                "-c",
                args.length,
                "--chunks",
                args.chunks,
                "--save-all-logits",
                saved.name,
            ]
            run(*shlex.split(args.peer_perplexity), *flags)
            chunks, peers = read_saved_logits(Path(saved.name))
        sums = np.zeros(2)
        with ggsmith.Model(file, context=args.length, device="CPU") as model, torch.no_grad():
            for ids, peer in zip(chunks.tolist(), peers, strict=True):
                ids = model.tokenize("")[:1] + ids[len(model.tokenize("")[:1]) :]  # the peer starts each with any BOS
                want = source(torch.tensor([ids])).logits[0, scored].numpy()
                model.reset()
                sums += divergence(want, model.eval(ids)[scored]), divergence(want, peer)
        ours, theirs = sums / len(chunks)
        print(f"| {Path(file).name} | {ours:.4g} | {theirs:.4g} | {ours / theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
