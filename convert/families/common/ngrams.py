"""Qwen4's per-layer embeddings (PLE): one layer adds rows of a large table, named by hashes of the latest tokens."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Self

import numpy as np

from ...._errors import Error
from ...checkpoint.config import Config, Size
from ...checkpoint.rearrange import join_rows
from ...checkpoint.source import REMEDY_MISWRITTEN
from ...checkpoint.tensor import FLOATS, Tensor, Weights, rounded_up
from ...gguf.writer import Metadata, Uint64
from .parts import zero_centred_norm
from .recurrent import MAX_TAPS, convolution
from .sizes import MAX_VOCAB, MAX_WIDTH, Sizes
from .weight import Weight, module, within

MAX_NGRAM, MAX_NGRAM_HEADS, MAX_ROWS = 8, 64, 2**31 - 1  # as in llama.cpp
_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(0|[1-9]\d{0,8})\.weight")


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _read_layer(sizes: Sizes) -> int | None:
    """The config counts layers from 1."""
    listed = sizes.config.get("ple_layer_ids", [])
    if not isinstance(listed, list) or any(type(each) is not int or not 0 < each <= sizes.layers for each in listed):
        raise sizes.config.refusal("ple_layer_ids", f"Set it to a list of layers, from 1 to {sizes.layers}.")
    if len(set(listed)) > 1:
        raise sizes.config.refusal("ple_layer_ids", "GGUF's qwen4exp cannot express that. Use a model with one.")
    return listed[0] - 1 if listed else None


@dataclass(frozen=True)
class Ngrams:
    sizes: Sizes
    layer: int
    longest: int
    heads: int  # for all lengths together
    width: int  # of all heads together
    taps: int

    @classmethod
    def of(cls, sizes: Sizes) -> Self | None:
        if (layer := _read_layer(sizes)) is None:
            return None
        config = sizes.config
        longest = config.count("ngram_size", MAX_NGRAM, lowest=2)
        heads = (longest - 1) * config.count("heads_per_ngram", MAX_NGRAM_HEADS // (longest - 1))
        width = config.size("ple_embed_dim", MAX_WIDTH, sizes.width)
        if width % heads:
            raise config.refusal("ple_embed_dim", f"Set it to a multiple of the {heads} n-gram heads.")
        taps = config.size("ple_conv_kernel_size", (MAX_TAPS - 1) // longest + 1)  # they lie `longest` tokens apart
        return cls(sizes, layer, longest, heads, width, taps)

    @property
    def _owner(self) -> str:
        return f"model.layers.{self.layer}.ple.ple_embedding"

    @property
    def _rows(self) -> Size:
        """Each head has a prime number of its own."""
        base = self.sizes.config.count("ngram_vocab_size_base", MAX_ROWS // self.heads)
        multiple = self.sizes.config.count("make_ngram_vocab_size_divisible_by", MAX_ROWS)
        rows = rounded_up(sum(islice(_primes_from(base), self.heads)), multiple)
        if rows > MAX_ROWS:
            raise self.sizes.config.refusal("ngram_vocab_size_base", f"Use a table of up to {MAX_ROWS} rows.")
        return Size(rows, f"{rows} for ngram_vocab_size_base {base}")

    def table(self) -> list[Weight]:
        shape = (self._rows, self.width // self.heads)
        return module(f"{self._owner}.ngram_embedding", "per_layer_token_embd", shape)

    def in_layer(self, all_streams: int) -> list[Weight]:
        weights = [
            *module("key_proj", "key", (all_streams, self.width)),
            *module("value_proj", "value", (self.sizes.width, self.width)),
            *convolution("conv1d", "conv1d", all_streams, self.taps),
        ]
        for name in ("norm_key", "norm_query", "norm_conv"):
            weights += zero_centred_norm(name, name, all_streams)
        return within("ple.", "ple_", weights)

    def keys(self) -> Metadata:
        config, listed = self.sizes.config, self.sizes.config.get("eos_token_id")
        first_end = Config(config.path, {"eos_token_id": listed[0]}) if listed and isinstance(listed, list) else config
        if self.width != self.sizes.width:
            self.sizes.warn("ple_embed_dim differs from hidden_size, so llama.cpp cannot load the file. ggsmith can.")
        keys: Metadata = {
            "ple.layers": [self.layer],
            "ple.ngram_size": self.longest,
            "ple.heads_per_ngram": self.heads // (self.longest - 1),
            "ple.conv_kernel": self.taps,
            "ple.eos_token_id": first_end.count("eos_token_id", MAX_VOCAB, lowest=0),
            "embedding_length_per_layer_input": self.width // self.heads,
        }
        if config.get("image_token_id") is not None:
            keys["ple.image_token_id"] = config.count("image_token_id", MAX_VOCAB, lowest=0)
        return keys

    def _take_integers(self, weights: Weights, name: str, length: int) -> list[int]:
        if not (tensor := weights.pop(f"{self._owner}.{name}", None)):
            raise Error(
                f"{self.sizes.config.path} calls for the tensor {self._owner}.{name}, which is missing. "
                "Use a whole language model, with the config that belongs to its weights."
            )
        if tensor.dtype.kind != "i" or tensor.shape != (length,):
            raise Error(
                f"{tensor.origin} should be {length} integers, but is {tensor.dtype} of the shape "
                f"{list(tensor.shape)}. Use a checkpoint whose hash constants were saved as they are."
            )
        return list(map(int, np.ravel(tensor.read(0, length))))

    def take_hash_keys(self, weights: Weights) -> Metadata:
        """transformers draws them from the config, but those that a checkpoint stores win."""
        multipliers = self._take_integers(weights, "layer_multipliers", self.longest)
        offsets = self._take_integers(weights, "ngram_heads_offsets", self.heads)
        lengths = self._take_integers(weights, "ngram_heads_vocab_sizes", self.heads)
        rows = self._rows
        if not all(0 <= first < first + length <= rows for first, length in zip(offsets, lengths, strict=True)):
            raise Error(
                f"{self.sizes.config.path} gives the n-gram table {rows} rows, and the ranges of its heads in "
                f"{self._owner} do not lie within them. Use the config that belongs to these weights."
            )
        lists = {"ple.layer_multipliers": multipliers, "ple.head_offsets": offsets, "ple.head_vocab_sizes": lengths}
        return {key: list[int](Uint64(number % 2**64) for number in numbers) for key, numbers in lists.items()}


def _joined(table: str, shards: dict[int, Tensor]) -> Tensor:
    for number in range(len(shards)):
        if not (shard := shards.get(number)):
            raise Error(f"{shards[max(shards)].origin} is there, but shard_{number} is missing. {REMEDY_MISWRITTEN}")
        if shard.dtype not in FLOATS:
            raise Error(f"{shard.origin} is {shard.dtype}, but {table}.weight_scale is missing. {REMEDY_MISWRITTEN}")
        if len(shard.shape) != 2 or shard.row_size != shards[0].row_size:
            raise Error(f"{shard.origin} has the shape {list(shard.shape)}, unlike its table. {REMEDY_MISWRITTEN}")
    return replace(join_rows([shards[number] for number in range(len(shards))]), name=f"{table}.shard_*.weight")


def with_whole_tables(weights: Weights) -> Weights:
    """Joins a table's shards, and reads none."""
    whole, tables = Weights(), dict[str, dict[int, Tensor]]()
    for name, tensor in weights.items():
        if (found := _SHARD.fullmatch(name)) and f"{found[1]}.weight" not in weights:
            tables.setdefault(found[1], {})[int(found[2])] = tensor
        else:
            whole[name] = tensor
    return whole | {f"{table}.weight": _joined(table, shards) for table, shards in tables.items()}
