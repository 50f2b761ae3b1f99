"""SmolLM3: a Llama without RoPE in every fourth layer. GGUF has no key for another pattern."""

from dataclasses import replace

from .common.family import Description
from .common.parts import SWIGLU, rms_epsilon
from .common.rope import describe_rope
from .common.sizes import Sizes
from .common.windows import all_but_every, sliding_layers
from .llama import LLAMA


def _describe(sizes: Sizes) -> Description:
    config, remedy = sizes.config, "GGUF cannot express that. Use a model where just every fourth layer has no RoPE."
    has_rope = config.get("no_rope_layers")  # despite its name, and perhaps for more layers than there are
    if has_rope is None:
        if config.get("no_rope_layer_interval", 4) != 4:
            raise config.refusal("no_rope_layer_interval", remedy)
    elif not isinstance(has_rope, list) or has_rope[: sizes.layers] != all_but_every(4, sizes.layers):
        raise config.refusal("no_rope_layers", remedy)
    remedy = "GGUF cannot express that. Use a model with full attention throughout."
    if any(sliding_layers(sizes, default=[])):
        raise config.refusal("layer_types", remedy)
    if config.get("layer_types") is None and config.get("use_sliding_window") and config.get("sliding_window"):
        raise config.refusal("use_sliding_window", remedy)
    rope, tensors = describe_rope(sizes, ("default", "linear", "yarn"))
    return rms_epsilon(sizes) | rope, tensors


SMOLLM3 = replace(
    LLAMA,
    architecture="smollm3",
    model_type="smollm3",
    describe=_describe,
    unread=(),
    defaults={"vocab_size": 128256, "max_position_embeddings": 32768, "num_key_value_heads": 4}
    | {"rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": True},
    fixed=SWIGLU | dict.fromkeys(("attention_bias", "mlp_bias"), (False,)),
)
