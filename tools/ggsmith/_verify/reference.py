"""The source model, run by transformers in F32."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from .._convert.checkpoint.files import MODEL_FILES
from .._convert.checkpoint.source import read_json
from .._convert.checkpoint.tensor import Array, Weights
from .._convert.families.qwen2_vl import QWEN2_VL_TEXT
from .._convert.source_model import Checkpoint
from .._convert.towers.llava_original import is_original
from .._errors import Error

_REMEDY = "`ggsmith verify --no-logits` checks everything else."
# They would make transformers fetch or run code, or quantize again.
_LEFT_OUT = re.compile(r"auto_map|(quantization|compression)_config|_?(attn|experts)_implementation.*")


def _config(fields: dict[str, Any]) -> Any:
    def cleaned(section: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in section.items() if not _LEFT_OUT.fullmatch(name)}
        return {name: cleaned(value) if isinstance(value, dict) else value for name, value in kept.items()}

    return transformers.AutoConfig.for_model(**cleaned(fields))


def _parameter(checkpoint: Checkpoint, weights: Weights, name: str) -> Any:
    decoder = checkpoint.decoder
    if found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
        names = [
            f"{found[1]}.{i}.{part}_proj.weight" for i in range(decoder.sizes.experts) for part in found[2].split("_")
        ]
        values = np.stack([weights[each].floats() for each in names])
        return torch.from_numpy(values.reshape(decoder.sizes.experts, -1, values.shape[-1]))
    values = weights[name].floats().reshape(weights[name].shape)
    return torch.tensor(values.T if decoder.is_stored_transposed(name) else values)


@contextlib.contextmanager
def _with_plain_indexes(folder: Path) -> Iterator[str]:
    """Links to a folder's files. transformers cannot read an index with a byte order mark, so those are saved anew."""
    with tempfile.TemporaryDirectory(prefix="ggsmith-") as links:
        for path in folder.iterdir():
            if path.name in MODEL_FILES and path.suffix == ".json":
                Path(links, path.name).write_text(json.dumps({"metadata": {}} | read_json(path)))
            else:
                Path(links, path.name).symlink_to(path.absolute())
        yield links


def _class_for(config: Any) -> Any:
    both = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    return next(classes for classes in both if type(config) in classes)[type(config)]


def _assembled(checkpoint: Checkpoint, with_tower: bool) -> tuple[Any, dict[str, Any]]:
    """A config and a state dict, from the weights as the converter reads them."""
    decoder, untied = checkpoint.decoder, {"tie_word_embeddings": False}
    fields, weights = decoder.config.fields | untied, checkpoint.weights
    if not checkpoint.vision or not with_tower:
        fields = {name: value for name, value in fields.items() if name != "vision_config"}
    else:
        placeholder = {"image_token_index": decoder.sizes.vocab - 1} if checkpoint.projector.is_translated else {}
        fields = checkpoint.projector.config.fields | untied | placeholder | {"text_config": fields}
        weights = weights | checkpoint.projector_weights
    config = _config(fields)
    with torch.device("meta"):
        names = {name: decoder.usual_name(name) for name in _class_for(config)(config).state_dict()}
    present = {name: usual for name, usual in names.items() if usual in weights or ".tower." not in usual}
    return config, {name: _parameter(checkpoint, weights, usual) for name, usual in present.items()}


def reads_it_itself(checkpoint: Checkpoint) -> bool:
    """For other checkpoints, transformers would need a GPU, further libraries, or their own code."""
    config = checkpoint.config
    return checkpoint.is_plain and config.get("model_type") in transformers.CONFIG_MAPPING and not is_original(config)


def _load(checkpoint: Checkpoint, with_tower: bool) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "sdpa", "local_files_only": True, "weights_only": True}
    options["generation_config"] = transformers.GenerationConfig()
    if reads_it_itself(checkpoint):
        config = _config(checkpoint.config.fields)
        with _with_plain_indexes(checkpoint.config.path.parent) as folder:
            return _class_for(config).from_pretrained(folder, config=config, **options)
    config, state = _assembled(
        checkpoint, with_tower or checkpoint.decoder.family is QWEN2_VL_TEXT
    )  # which has no class
    return _class_for(config).from_pretrained(None, config=config, state_dict=state, **options)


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


def check_memory(checkpoint: Checkpoint) -> None:
    needed = 4 * sum(tensor.size for tensor in checkpoint.tensors.values())
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise Error(
            f"{checkpoint.source.location} needs {needed / 1e9:.0f} GB to run in transformers, and this machine has "
            f"{present / 1e9:.0f} GB. {_REMEDY}"
        )


class Reference:
    def __init__(self, checkpoint: Checkpoint, with_tower: bool) -> None:
        self._checkpoint = checkpoint
        with quietly(checkpoint):
            self._model = _load(checkpoint, with_tower)
        self._decoder = self._model.get_decoder()
        children = self._decoder.named_children()
        self._name, self._layers = next(
            (name, child) for name, child in children if isinstance(child, torch.nn.ModuleList)
        )

    def logits(self, ids: list[int], layers: int | None = None) -> Array:
        """With `layers`, of the model cut to that depth."""
        setattr(self._decoder, self._name, self._layers[:layers])
        with quietly(self._checkpoint):
            return np.asarray(self._model(torch.tensor([ids]), use_cache=False).logits[0])

    def embeddings(self, image_inputs: dict[str, Any]) -> Array:
        with quietly(self._checkpoint):
            found = self._model.get_image_features(**image_inputs, return_dict=True).pooler_output
            return np.asarray(torch.cat([part.reshape(-1, part.shape[-1]) for part in found]))

    def logits_after_image(self, ids: list[int], image_inputs: dict[str, Any], rows: int) -> Array:
        """Of the last `rows` ids. A picture's are negative."""
        setattr(self._decoder, self._name, self._layers)
        given = torch.tensor([ids])
        kinds = {"mm_token_type_ids": (given < 0).int()} if "image_grid_thw" in image_inputs else {}
        with quietly(self._checkpoint):
            given = given.where(given >= 0, self._model.config.image_token_id)
            return np.asarray(
                self._model(given, **image_inputs, **kinds, use_cache=False, logits_to_keep=rows).logits[0]
            )
