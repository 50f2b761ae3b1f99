"""A decoder's dimensions, checked against the engine's limits."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ...._binding.header import HEADER
from ...checkpoint.config import Config, Size
from ...gguf.writer import Metadata

MAX_LAYERS = HEADER.constant("GS_MAX_LAYERS")
MAX_HEADS = HEADER.constant("GS_MAX_HEADS")
MAX_EXPERTS = HEADER.constant("GS_MAX_EXPERTS")
MAX_HEAD_SIZE = HEADER.constant("GS_MAX_HEAD_SIZE")
MAX_WIDTH = HEADER.constant("GS_MAX_WIDTH")
MAX_VOCAB = HEADER.constant("GS_MAX_VOCAB")
MAX_CONTEXT = HEADER.constant("GS_MAX_CONTEXT")


@dataclass(frozen=True)
class Sizes:
    """A layer with a shape of its own passes a copy to its parts, as in `attention(replace(sizes, head=512))`."""

    config: Config
    layers: int
    context: int
    vocab: int
    width: int
    hidden: int  # the feed-forward part's width
    heads: int
    kv_heads: int
    head: int
    experts: int
    experts_used: int

    @classmethod
    def of(cls, config: Config, has_experts: bool) -> Self:
        layers = config.size("num_hidden_layers", MAX_LAYERS)
        context = config.size("max_position_embeddings", MAX_CONTEXT)
        vocab = config.size("vocab_size", MAX_VOCAB)
        width = config.size("hidden_size", MAX_WIDTH)
        hidden = config.size("intermediate_size", MAX_WIDTH, 4 * width)
        heads = config.count("num_attention_heads", MAX_HEADS)
        kv_heads = config.count("num_key_value_heads", heads, heads)
        head = config.size("head_dim", MAX_HEAD_SIZE, width // heads)
        experts = config.size("num_local_experts", MAX_EXPERTS) if has_experts else 0
        experts_used = config.count("num_experts_per_tok", experts) if has_experts else 0
        if heads % kv_heads:
            raise config.refusal("num_key_value_heads", f"Set it to a divisor of num_attention_heads, {heads}.")
        return cls(config, layers, context, vocab, width, hidden, heads, kv_heads, head, experts, experts_used)

    def of_heads(self, heads: int) -> Size:
        """The width of so many heads, side by side."""
        return Size(heads * self.head, f"{heads} heads x head_dim {self.head}")

    def layer_kinds(self, name: str, known: Sequence[str]) -> list[str] | None:
        """A field that has one of these words for each layer. None if it is absent."""
        kinds = self.config.get(name)
        if kinds is None or (
            isinstance(kinds, list) and len(kinds) == self.layers and all(kind in known for kind in kinds)
        ):
            return kinds
        raise self.config.refusal(name, f"Give {' or '.join(known)} for each of {self.layers} layers.")

    def warn(self, message: str) -> None:
        logging.getLogger("ggsmith").warning(f"{self.config.path}: {message}")

    def keys(self) -> Metadata:
        keys: Metadata = {
            "vocab_size": self.vocab,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
        }
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": self.experts_used}
        return keys
