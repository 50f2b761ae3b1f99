"""EmbeddingGemma: Gemma 3's layers, whose tokens see both ways."""

from ..families.common.family import Description
from ..families.common.sizes import Sizes
from ..families.gemma3 import GEMMA3, LAYERS_OF_27B
from .common.family import encoder_of


def _describe(sizes: Sizes) -> Description:
    if sizes.layers == LAYERS_OF_27B:  # whose scores the layers scale in another way
        raise sizes.config.refusal("num_hidden_layers", "GGUF cannot express an embedder of that depth. Use another.")
    keys, tensors = GEMMA3.describe(sizes)
    return keys | {"attention.causal": False}, tensors


EMBEDDING_GEMMA = encoder_of(
    GEMMA3,
    architecture="gemma-embedding",
    wrapper_type=None,
    heads=("lm_head",),
    describe=_describe,
    assumed=lambda sizes: GEMMA3.assumed(sizes) | {"attention.causal": False},
    can_outgrow_context=lambda config: True,
    fixed={**GEMMA3.fixed, "use_bidirectional_attention": (True,)},
    unread=("final_logit_softcapping",),
)
