"""What a vision family says, and how a checkpoint's tensors divide between its text model and its projector."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...checkpoint.config import Config
from ...checkpoint.tensor import Weights
from ...families.common.family import UNCAPPED_LOGITS
from ...gguf.writer import Metadata
from .projector import Projector

# Each version of transformers has its own prefixes. Without them, a name gets the usual `model.` in front.
RENAMES = {
    r"^((model|language_model|text_model|llm)\.)+": "",
    r"^((vision_tower|vision_model|visual|vpm)\.)+": "tower.",
    r"^mm_projector\.0\.": "multi_modal_projector.linear_1.",
    r"^mm_projector\.2\.": "multi_modal_projector.linear_2.",
    r"^(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
}
IN_PROJECTOR = re.compile(
    r"model\.(tower|multi_modal_projector|mm_projector|connector|resampler|image_newline|embed_vision)\b"
)


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    model_types: tuple[str, ...]
    text_config: Callable[[Config], Config] = lambda config: config  # for a text family with a wrapper_type
    describe: Callable[[Projector], None]
    last_weight: str  # of the projector: the one that was trained to suit this text model
    meaning: Callable[[dict[str, Any]], dict[str, Any]] = lambda keys: keys  # as in meaning_of
    optional_keys: tuple[str, ...] = ()  # of the image processor, for which a reader has defaults of its own
    tokens: tuple[str, ...] = ()  # that go around a picture's, and that the tokenizer must have
    has_tower: Callable[[Config], bool] = lambda config: True  # if none has, the checkpoint is a text model
    is_optional: bool = False  # unless it is asked for, a projector that cannot be written is left out with a warning

    def meaning_of(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """A projector file's keys, with the absent ones filled in, and without those that play no part."""
        return self.meaning({"clip.use_gelu": False, "clip.use_silu": False, **metadata})

    def may_lack(self, key: str) -> bool:
        """Other converters write none of our own keys."""
        return key in self.optional_keys or key.startswith("clip.ggsmith.")

    def pair_key(self, weights: Weights) -> Metadata:
        """Both files carry this name, so that another model's projector is refused even if its width fits."""
        if not (tensor := weights.get(f"model.{self.last_weight}")) or not tensor.size:
            return {}
        digest = hashlib.sha256(tensor.floats(*next(tensor.slabs())).tobytes()).hexdigest()
        return {"general.ggsmith.pair": f"{self.model_types[0]}-{digest[:8]}"}


def without(keys: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key != name}


def inner_config(config: Config, **defaults: object) -> Config:
    """The text model's section, with what the outer config says about tokens and ties."""
    outer = {name: config.get(name) for name in ("bos_token_id", "eos_token_id") if config.get(name) is not None}
    tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings", False) else {}
    unscaled = {} if config.get("model_type") == "llava_next" else {"logits_scaling": 1}  # it alone applies Granite's
    inner = config.section("text_config").fields
    return Config(config.path, defaults | inner | outer | tied | UNCAPPED_LOGITS | unscaled)
