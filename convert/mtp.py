"""Layers for multi-token prediction. transformers ignores them, and llama.cpp drafts tokens with them.

In a file they follow the model's own layers, and count in its block_count."""

import re
from dataclasses import dataclass, field

from .._errors import Error
from .checkpoint.tensor import Weights
from .decoder import MTP_PREFIX, Decoder
from .families.common.hybrid import RATIOS_KEY, RECURRENT_KEY
from .families.common.meaning import MTP_KEY
from .families.common.sizes import MAX_LAYERS
from .families.common.weight import within
from .gguf.writer import Metadata

_REMEDY = "Or leave the layers for multi-token prediction out, with --no-mtp."


@dataclass(frozen=True)
class MtpLayers:
    """What they add to a file, or change in it."""

    metadata: Metadata = field(default_factory=dict)
    tensors: Weights = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def mtp_layers(decoder: Decoder, weights: Weights) -> MtpLayers:
    """The tensors decide how many there are: a fine-tuned model's config often counts some that were not saved."""
    family, sizes = decoder.family, decoder.sizes
    weights = {name: tensor for name, tensor in weights.items() if decoder.is_mtp(name)}
    if not (weights and family.mtp_layer):
        return MtpLayers()
    numbers = {found[1] for name in weights if (found := re.match(rf"{MTP_PREFIX}layers\.(\d+)\.", name))}
    count = max(min(len(numbers), MAX_LAYERS - sizes.layers), 1)
    wanted = []
    for index in range(count):
        wanted += within(MTP_PREFIX, f"blk.{sizes.layers + index}.", family.mtp_layer(sizes, index))
    try:
        tensors = decoder.matched(wanted, weights)
    except Error as error:
        raise Error(f"{error} {_REMEDY}") from None
    keys: Metadata = {"block_count": sizes.layers + count, MTP_KEY: count}
    if isinstance(flags := decoder.metadata.get(f"{family.architecture}.{RECURRENT_KEY}"), list):
        keys[RECURRENT_KEY] = [*map(bool, flags), *[False] * count]
    if isinstance(ratios := decoder.metadata.get(f"{family.architecture}.{RATIOS_KEY}"), list):
        keys[RATIOS_KEY] = [*map(int, ratios), *[max(map(int, ratios))] * count]
    warning = (
        f"{sizes.config.path}: llama.cpp's build 9222 cannot load this family with its mtp layers. "
        "ggsmith and later builds can. --no-mtp leaves them out."
    )
    metadata = {f"{family.architecture}.{key}": value for key, value in keys.items()}
    return MtpLayers(metadata, tensors, () if family.llama_cpp_has_mtp else (warning,))
