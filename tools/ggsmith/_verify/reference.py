"""The source model, run by transformers in F32, on weights that stay on disk."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from .._convert.checkpoint.tensor import Array, Weights
from .._convert.source_model import Checkpoint
from .._convert.towers.llava_original import is_original
from .._errors import Error
from .lazy_weights import lazy_weight

_REMEDY = "`ggsmith verify --no-logits` checks everything else."
# They would make transformers fetch or run code, or quantize again.
_LEFT_OUT = re.compile(r"auto_map|(quantization|compression)_config|_?(attn|experts)_implementation.*")
TOKENS_IN_PASS = 4096  # texts run together up to this length in all, and share one reading of the layers' weights


def _is_stale(name: str, section: dict[str, Any]) -> bool:
    """torch refuses a padding token past the embedding, though only training uses it."""
    value, vocab = section[name], section.get("vocab_size")
    return name == "pad_token_id" and isinstance(value, int) and isinstance(vocab, int) and not -vocab <= value < vocab


def config_of(fields: dict[str, Any]) -> Any:
    def cleaned(section: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in section.items() if not _LEFT_OUT.fullmatch(name)}
        kept |= {name: None for name in kept if _is_stale(name, section)}
        # The converter takes only a limit that no float reaches, but torch refuses the 1e308 of some configs.
        kept |= dict.fromkeys(kept.keys() & {"time_step_limit", "mamba_dt_limit"}, (0.0, math.inf))
        return {name: cleaned(value) if isinstance(value, dict) else value for name, value in kept.items()}

    return transformers.AutoConfig.for_model(**cleaned(fields))


def _parameter(checkpoint: Checkpoint, weights: Weights, name: str) -> Any:
    decoder = checkpoint.decoder
    if name not in weights and (found := re.fullmatch(r"(.*\.experts)\.(gate_up|up|down)_proj", name)):
        experts = range(decoder.sizes.experts)
        parts = [[weights[f"{found[1]}.{i}.{part}_proj.weight"] for i in experts] for part in found[2].split("_")]
        values = torch.cat([torch.stack([lazy_weight(each) for each in part]) for part in parts], dim=1)
    else:
        values = lazy_weight(weights[name])
    return torch.transpose(values, -2, -1) if decoder.is_stored_transposed(name) else values


def _class_for(config: Any) -> Any:
    both = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    return next(classes for classes in both if type(config) in classes)[type(config)]


def _assembled(checkpoint: Checkpoint, with_tower: bool, changes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config and a state dict, from the weights as the converter reads them."""
    decoder, untied = checkpoint.decoder, {"tie_word_embeddings": False}
    own = checkpoint.config.fields | {"vocab_size": decoder.sizes.vocab} if checkpoint.like else decoder.config.fields
    fields, weights = own | untied | changes, checkpoint.weights
    if not checkpoint.vision or not with_tower:
        fields = {name: value for name, value in fields.items() if name != "vision_config"}
    else:
        placeholder = {"image_token_index": decoder.sizes.vocab - 1} if checkpoint.projector.is_translated else {}
        fields = checkpoint.projector.config.fields | untied | placeholder | {"text_config": fields}
        fields.pop("audio_config", None)
        weights = weights | checkpoint.projector_weights
    config = config_of(fields)
    with torch.device("meta"):
        names = {name: decoder.usual_name(name) for name in _class_for(config)(config).state_dict()}
    present = {name: usual for name, usual in names.items() if usual in weights or ".tower." not in usual}
    return config, {name: _parameter(checkpoint, weights, usual) for name, usual in present.items()}


def reads_it_itself(checkpoint: Checkpoint) -> bool:
    """For other checkpoints, transformers would need a GPU, further libraries, or their own code."""
    config = checkpoint.config
    return checkpoint.is_plain and config.get("model_type") in transformers.CONFIG_MAPPING and not is_original(config)


def check_own_class(checkpoint: Checkpoint) -> None:
    """--like is only as good as its judge."""
    config, model_type = checkpoint.config, str(checkpoint.config.get("model_type"))
    is_known = model_type in transformers.CONFIG_MAPPING
    if not is_known or transformers.CONFIG_MAPPING[model_type] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise config.refusal(
            "model_type",
            f"transformers {transformers.__version__} has no such language model to verify --like against, and a "
            "checkpoint's own code is never run. Try a newer transformers.",
        )


def _load(checkpoint: Checkpoint, with_tower: bool, changes: dict[str, Any]) -> Any:
    if reads_it_itself(checkpoint):  # it gets the tensors as they are stored, and does its own renaming and joining
        config = config_of(checkpoint.config.fields | changes)
        state = {name: lazy_weight(tensor) for name, tensor in checkpoint.stored.items()}
    else:
        has_no_text_class = checkpoint.decoder.family.model_type.endswith(("_vl_text", "_vl_moe_text"))
        config, state = _assembled(checkpoint, with_tower or has_no_text_class, changes)
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    return _class_for(config).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        attn_implementation="eager" if caps_scores or checkpoint.like else None,  # the default ignores a cap
        experts_implementation="eager",  # the others take a whole stack at once
        generation_config=transformers.GenerationConfig(),
        local_files_only=True,
    )


@contextlib.contextmanager
def quietly(checkpoint: Checkpoint) -> Iterator[None]:
    log = transformers.logging
    verbosity, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:  # it has no class of its own for a checkpoint that it cannot take
        cause = " ".join(str(error).split()).rstrip(".")
        raise Error(f"{checkpoint.source.location} cannot be run by transformers: {cause:.300}. {_REMEDY}") from None
    finally:
        log.set_verbosity(verbosity)
        if has_bars:
            log.enable_progress_bar()


class Reference:
    def __init__(self, checkpoint: Checkpoint, with_tower: bool, changes: dict[str, Any] | None = None) -> None:
        """`changes` replace fields of a text model's config."""
        self._checkpoint = checkpoint
        with quietly(checkpoint):
            self._model = _load(checkpoint, with_tower, changes or {})
        self._decoder = self._model.get_decoder()
        children = self._decoder.named_children()
        self._name, self._layers = next(
            (name, child) for name, child in children if isinstance(child, torch.nn.ModuleList)
        )

    def _run(self, ids: torch.Tensor, layers: int | None = None, **inputs: Any) -> Array:
        """With `layers`, the model is cut to that depth."""
        setattr(self._decoder, self._name, self._layers[:layers])
        with quietly(self._checkpoint):
            return np.asarray(self._model(ids, **inputs, use_cache=False).logits[0])

    def logits(self, ids: list[int], layers: int | None = None) -> Array:
        return self._run(torch.tensor([ids]), layers)

    def _output_inputs(self, texts: Sequence[list[int]], rows: int) -> torch.Tensor:
        """What the output matrix would multiply, [text, row, width]. It is given no rows instead."""
        found = []

        def intercept(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            found.append(inputs[0][:, -rows:])
            return inputs[0][:, :0]

        with self._model.get_output_embeddings().register_forward_pre_hook(intercept):
            self._run(torch.tensor(texts))
        return found[0]

    def _logits_from(self, output_inputs: torch.Tensor) -> Array:
        """The model itself runs, with no layers, since it may scale or cap what the output matrix gives."""
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: output_inputs[None]):
            return self.logits([0], layers=0)

    def last_logits_of_each(self, texts: Sequence[list[int]], rows: int) -> Iterator[Array]:
        """The texts have one length. They pass the layers together, but their logits are too large to hold at once."""
        together = max(TOKENS_IN_PASS // len(texts[0]), 1)
        for first in range(0, len(texts), together):
            yield from map(self._logits_from, self._output_inputs(texts[first : first + together], rows))

    def embeddings(self, image_inputs: dict[str, Any]) -> Array:
        with quietly(self._checkpoint):
            found = self._model.get_image_features(**image_inputs, return_dict=True).pooler_output
            return np.asarray(torch.cat([part.reshape(-1, part.shape[-1]) for part in found]))

    def _token_kinds(self, is_image: torch.Tensor, image_inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs that tell the model which tokens are a picture's, if it needs any."""
        config = self._model.config
        if config.model_type == "gemma4_unified":  # left to itself, it makes another mask than Gemma 4's
            states, positions = torch.empty(*is_image.shape, 0), torch.arange(is_image.shape[1])[None]
            masks = self._model.create_masks_for_generate(config, states, None, None, positions, is_image)
            return {"attention_mask": masks}
        if config.model_type == "gemma3":
            return {"token_type_ids": is_image}
        return {"mm_token_type_ids": is_image} if image_inputs.keys() & {"image_grid_thw", "image_position_ids"} else {}

    def logits_after_image(
        self, ids: list[int], image_inputs: dict[str, Any], rows: int, layers: int | None = None
    ) -> Array:
        """Of the last `rows` ids. A picture's are negative."""
        given = torch.tensor([ids])
        with quietly(self._checkpoint):
            kinds = self._token_kinds((given < 0).int(), image_inputs)
            given = given.where(given >= 0, self._model.config.image_token_id)
        return self._run(given, layers, **image_inputs, **kinds, logits_to_keep=rows)
