"""A PEFT adapter as updates to a GGUF file's tensors. Of the base it reads only the config."""

import logging
import os
import re
from collections.abc import Iterable

from .._errors import Error
from .checkpoint.adapter import Adapter
from .checkpoint.config import Config, optional_config
from .checkpoint.factored import Factored
from .checkpoint.hub import open_source
from .checkpoint.source import Folder, expecting_layout, read_json, read_text
from .checkpoint.tensor import Tensor, Weights
from .decoder import Decoder
from .encoders import ENCODERS
from .families import MODEL_TYPES
from .source_model import OTHER_TYPES, base_of
from .towers import vision_family_of
from .towers.common.family import IN_PROJECTOR, RENAMES

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
REMEDY_MERGE = "Leave out --adapter, to merge it into its base."
_NO_PRODUCT = re.compile(r"conv(1d)?\.weight|^(position|per_layer_token)_embd")  # so no engine applies a pair to it
_EXTRA_PARTS = {"magnitude_vector": "DoRA's magnitudes (use_dora)", "B.bias": "a bias (lora_bias)"}


def _inexpressible(origin: object, what: str) -> Error:
    return Error(f"{origin} {what}, which a GGUF adapter cannot express. {REMEDY_MERGE}")


def _added_tokens(folder: Folder) -> set[str] | None:
    if not (path := folder.find("tokenizer.json")):
        return None
    with expecting_layout(path):
        return {token["content"] for token in read_json(path).get("added_tokens") or []}


def _chat_template(folder: Folder) -> object:
    path = folder.find("chat_template.jinja")
    return read_text(path) if path else optional_config(folder, "tokenizer_config.json").get("chat_template")


class LoraSource:
    """Making one refuses all that is more than pairs of matrices on the text model."""

    def __init__(self, source: Folder, base: str | os.PathLike[str] | None = None) -> None:
        if not source.has("adapter_config.json"):
            raise Error(f"{source.location} has no adapter_config.json. Give a LoRA adapter, as PEFT saves it.")
        self.source, self.given_base, self.adapter = source, base, Adapter(source)
        self._refuse_more_than_pairs()
        self.base = open_source(base) if base else base_of(source, self.adapter.config)
        path = self.base.require("config.json", "Give the base model's folder or hub id with --base.")
        self.config = Config(path, read_json(path))
        if self.config.get("model_type") in ENCODERS.keys() - MODEL_TYPES:
            raise self.config.refusal("model_type", f"An encoder's adapter is only merged. {REMEDY_MERGE}")
        self._vision = vision_family_of(self.config)
        text_config, renames = (self._vision.text_config(self.config), RENAMES) if self._vision else (self.config, {})
        self.decoder = Decoder(text_config, None, renames, OTHER_TYPES)
        self._refuse_other_tokens()
        self.base_tensors, self.updates = self._tensors()
        self._refuse_places(self.updates)

    def _refuse_more_than_pairs(self) -> None:
        adapter = self.adapter
        for parts in adapter.wrappers.values():
            for name in parts.keys() & _EXTRA_PARTS.keys():
                raise _inexpressible(parts[name].origin, f"holds {_EXTRA_PARTS[name]}")
        for tokens in adapter.tokens.values():
            raise _inexpressible(tokens.rows.origin, "holds trained tokens (trainable_token_indices)")
        for name, tensor in (adapter.base_tensors | adapter.replacements).items():
            if name.endswith("bias") and adapter.config.get("bias", "none") != "none":
                raise _inexpressible(tensor.origin, "is a trained bias (bias)")
        cause = "modules_to_save" if adapter.config.get("modules_to_save") else "save_embedding_layers"
        for tensor in adapter.replacements.values():
            raise _inexpressible(tensor.origin, f"replaces a whole tensor ({cause})")

    def _refuse_other_tokens(self) -> None:
        """The base's file brings the tokenizer. Without the base's, only a resized matrix shows."""
        where, own, wanted = self.source.location, self.adapter.vocab_size, self.decoder.sizes.vocab
        if own and own != wanted:
            raise _inexpressible(where, f"has {own} tokens where {self.config.path} has {wanted}: added tokens")
        tokens = _added_tokens(self.source)
        if tokens and (known := _added_tokens(self.base)) is not None and (new := sorted(tokens - known)):
            raise _inexpressible(where, f"has added tokens, such as {new[0]!r:.60}")

    def _rename(self, name: str) -> str | None:
        """A tower that training never reached has zeros in B, and changes nothing."""
        usual_name = self.decoder.usual_name(name)
        if not self.decoder.ignores(name) and not (self._vision and IN_PROJECTOR.match(usual_name)):
            return usual_name
        parts = self.adapter.wrappers.get(name.removesuffix(".weight"), {})
        if self._vision and IN_PROJECTOR.match(usual_name) and (up := parts.get("B")) and up.floats().any():
            raise _inexpressible(up.origin, "adapts the vision tower or its projector")
        return None

    def _tensors(self) -> tuple[Weights, dict[str, Factored]]:
        """By GGUF's names: the base's, as zeros, and the updates."""
        wanted = self.decoder.wanted
        sources = (source for weight in wanted for source in weight.sources)
        changed: Weights = {name: Factored.zeros(name, self.config.path, shape) for name, shape in sources}
        self.adapter.merge_into(changed, self._rename)

        def is_changed(tensor: Tensor) -> bool:
            return not isinstance(tensor, Factored) or bool(tensor.updates)

        shapes, updates = Weights(), {}
        for weight in wanted:
            shapes[weight.target] = tensor = weight.made_from(lambda source: changed[source.name])
            if not any(is_changed(changed[source.name]) for source in weight.sources):
                continue
            if not isinstance(tensor, Factored) or _NO_PRODUCT.search(weight.target):
                raise _inexpressible(self.source.location, f"adapts {weight.sources[0].name}")
            updates[weight.target] = tensor
        return shapes, updates

    @property
    def is_tied(self) -> bool:
        """Whether the base's file has one matrix for the embedding and the output."""
        return self.decoder.is_tied and self.decoder.family.llama_cpp_has_tie

    def _refuse_places(self, targets: Iterable[str]) -> None:
        if OUTPUT in targets and self.is_tied:
            raise _inexpressible(self.updates[OUTPUT].origin, "adapts an output matrix that is tied to the embedding")
        if not targets:
            raise Error(f"{self.source.location} adapts no matrix of the text model. Give another adapter.")

    def log_warnings(self) -> None:
        log, where = logging.getLogger("ggsmith"), self.source.location
        own, known = _chat_template(self.source), _chat_template(self.base)
        if own and own != known and self.base.has("tokenizer_config.json"):
            log.warning(
                f"{where} has a chat template of its own, and an adapter's file holds none. "
                "Put it into the base's file with `ggsmith edit --chat-template`."
            )
        if EMBEDDING in self.updates and self.is_tied:
            log.warning(f"{where} adapts an embedding that is tied to the output matrix, which llama.cpp cannot run.")
