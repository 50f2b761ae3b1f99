"""Qwen3's embedders and rerankers, which take the state of a text's last token."""

from ..checkpoint.config import Size
from ..families.common.family import Description
from ..families.common.sizes import Sizes
from ..families.common.weight import Weight, module
from ..families.qwen3 import QWEN3
from .common.family import encoder_of

# Qwen3-Reranker was trained on this text. Its first release has it only in its model card.
RERANKER_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {prompt}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _classifier(sizes: Sizes) -> list[Weight]:
    return module("model.score", "cls.output", (Size(1, "a reranker's 1 label"), sizes.width))


def _describe(sizes: Sizes) -> Description:
    keys, tensors = QWEN3.describe(sizes)
    return keys | ({} if sizes.config.flag("is_causal", True) else {"attention.causal": False}), tensors


QWEN3_EMBEDDING = encoder_of(
    QWEN3,
    classifier=_classifier,
    classifier_pooling=lambda config: "lasttoken",
    llama_cpp_classifier_pooling="lasttoken",
    heads=("lm_head", "model.score"),
    describe=_describe,
    can_outgrow_context=lambda config: True,
    fixed={**QWEN3.fixed, "use_sliding_window": (False,), "is_causal": (True, False)},
)
