"""Times many short texts' way to vectors in ggsmith, sentence-transformers and ONNX Runtime, alternately and on the
same threads. Tokenizing and pooling count, and loading does not. Each peer runs at its best batch size.

Run it from the checkout, with sentence-transformers and onnxruntime installed: python -m tools.bench.embedding
"""

import argparse
import functools
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import ggsmith

from .rounds import CHECKOUT, positive, print_table

BATCH_SIZES = (16, 32, 64, 128)
FEWEST_WORDS, MOST_WORDS = 5, 20
SETTLING_SECONDS = 0.3  # a runtime's threads spin for a while after their work, and would slow the next one

Embedder = Callable[[list[str]], Any]


def _short_texts(count: int) -> list[str]:
    """Runs of the manual's words, of about a sentence each."""
    pages = (page.read_text("utf-8") for page in sorted(CHECKOUT.glob("docs/*.md")))
    words = [word for page in pages for word in page.split() if word.rstrip(".,").isalpha()]
    chance = random.Random(0)
    starts = (chance.randrange(len(words) - MOST_WORDS) for _ in range(count))
    return [" ".join(words[start : start + chance.randint(FEWEST_WORDS, MOST_WORDS)]) for start in starts]


def _in_onnx_runtime(name: str, file: str, threads: int) -> Callable[[list[str], int], Any]:
    """With mean pooling, and with texts of like lengths in a batch, as sentence-transformers has them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(name, file), options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_padding()

    def embed_batch(texts: list[str]) -> Any:
        encoded = tokenizer.encode_batch_fast(texts)
        ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        return (mask[:, None].astype(np.float32) @ states)[:, 0]

    def embed(texts: list[str], batch_size: int) -> Any:
        order = np.argsort(list(map(len, texts)))
        batches = (order[at : at + batch_size] for at in range(0, len(texts), batch_size))
        return _unit(np.concatenate([embed_batch([texts[i] for i in batch]) for batch in batches]))[np.argsort(order)]

    return embed


def _unit(vectors: Any) -> Any:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _timed(embed: Embedder, texts: list[str]) -> tuple[float, Any]:
    time.sleep(SETTLING_SECONDS)
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def _at_best_batch_size(embed: Callable[..., Any], texts: list[str]) -> Embedder:
    embed(texts[: BATCH_SIZES[0]], batch_size=BATCH_SIZES[0])
    choices = [functools.partial(embed, batch_size=size) for size in BATCH_SIZES]
    return min(choices, key=lambda choice: _timed(choice, texts)[0])


def _round(embedders: dict[str, Embedder], texts: list[str]) -> dict[str, float]:
    """The first is the one that the others are measured against."""
    results = {name: _timed(embed, texts) for name, embed in embedders.items()}
    figures = {f"{name}, s": seconds for name, (seconds, _) in results.items()}
    (judge, (its_seconds, want)), *others = results.items()
    for name, (seconds, got) in others:
        figures[f"Speed of {name} / {judge}"] = its_seconds / seconds
        figures[f"Largest 1 - cosine of {name}"] = float(np.square(_unit(got) - _unit(want)).sum(1).max() / 2)
    return figures


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or a hub id")
    parser.add_argument("--types", nargs="+", default=["q8_0", "f16"], help="of our files")
    parser.add_argument("--onnx-model", default="Xenova/all-MiniLM-L6-v2", help="the same model's hub id in ONNX")
    parser.add_argument("--onnx-files", nargs="*", default=["model", "model_quantized"], help="in its onnx/ folder")
    for name, default in (("threads", 2), ("rounds", 5), ("texts", 1000)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default %(default)s")
    args = parser.parse_args(arguments)
    torch.set_num_threads(args.threads)
    texts, source = _short_texts(args.texts), SentenceTransformer(args.model, device="cpu")
    embedders = {"sentence-transformers": _at_best_batch_size(source.encode, texts)}
    for file in args.onnx_files:
        embed = _in_onnx_runtime(args.onnx_model, f"onnx/{file}.onnx", args.threads)
        embedders[f"ONNX Runtime {file}.onnx"] = _at_best_batch_size(embed, texts)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.types:
            path = ggsmith.convert(args.model, Path(folder, f"{name}.gguf"), type=name)
            model = ggsmith.Model(path, threads=args.threads, device="CPU")
            model.embed(texts[: BATCH_SIZES[-1]])  # to warm the caches
            embedders[f"ggsmith {name}"] = model.embed
        tokens = sum(len(model.tokenize(text)) for text in texts)
        print(f"{len(texts):,} texts of {tokens / len(texts):.1f} tokens on average, on {args.threads} threads.\n")
        print_table([_round(embedders, texts) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
