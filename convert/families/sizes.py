"""A decoder's dimensions, checked against the engine's limits."""

from ..checkpoint.config import Config
from ..gguf.writer import Metadata

MAX_LAYERS, MAX_HEADS, MAX_EXPERTS, MAX_HEAD_SIZE = 1024, 1024, 1024, 512
MAX_WIDTH, MAX_VOCAB, MAX_CONTEXT = 1 << 18, 1 << 22, 1 << 24


class Sizes:
    def __init__(self, config: Config, has_experts: bool) -> None:
        self.config = config
        self.layers = config.count("num_hidden_layers", MAX_LAYERS)
        self.context = config.count("max_position_embeddings", MAX_CONTEXT)
        self.vocab = config.count("vocab_size", MAX_VOCAB)
        self.width = config.count("hidden_size", MAX_WIDTH)
        self.hidden = config.count("intermediate_size", MAX_WIDTH, 4 * self.width)
        self.heads = config.count("num_attention_heads", MAX_HEADS)
        self.kv_heads = config.count("num_key_value_heads", self.heads, self.heads)
        self.head = config.count("head_dim", MAX_HEAD_SIZE, self.width // self.heads)
        self.experts = config.count("num_local_experts", MAX_EXPERTS) if has_experts else 0
        self.experts_used = config.count("num_experts_per_tok", self.experts) if has_experts else 0
        if self.heads % self.kv_heads:
            raise config.refusal("num_key_value_heads", f"Set it to a divisor of num_attention_heads, {self.heads}.")

    def keys(self) -> Metadata:
        return {
            "vocab_size": self.vocab,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
        } | ({"expert_count": self.experts, "expert_used_count": self.experts_used} if self.experts else {})

    def named(self, name: str) -> tuple[int, str]:
        """A dimension of a Weight, and how config.json arrives at it."""

        def field(name: str, value: int) -> tuple[int, str]:
            return value, f"{self.config.aliases.get(name, name)} {value}"

        heads = {"q": self.heads, "kv": self.kv_heads, "qkv": self.heads + 2 * self.kv_heads}
        return {
            "vocab": field("vocab_size", self.vocab),
            "context": field("max_position_embeddings", self.context),
            "width": field("hidden_size", self.width),
            "hidden": field("intermediate_size", self.hidden),
            "2 hidden": (2 * self.hidden, f"2 x intermediate_size {self.hidden}"),
            "experts": field("num_local_experts", self.experts),
            "head": field("head_dim", self.head),
            **{name: (count * self.head, f"{count} heads x head_dim {self.head}") for name, count in heads.items()},
        }[name]
