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

from .._convert.checkpoint import Checkpoint
from .._convert.source import read_json
from .._convert.weights.files import MODEL_FILES
from .._convert.weights.tensor import Array
from .._errors import Error

_REMEDY = "`ggsmith verify --no-logits` checks everything else."
# They would make transformers fetch or run code, or quantize again.
_LEFT_OUT = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")


def _config(fields: dict[str, Any]) -> Any:
    def cleaned(section: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in section.items() if not _LEFT_OUT.fullmatch(name)}
        return {name: cleaned(value) if isinstance(value, dict) else value for name, value in kept.items()}

    return transformers.AutoConfig.for_model(**cleaned(fields))


def _parameter(checkpoint: Checkpoint, name: str) -> Any:
    weights, decoder = checkpoint.weights, checkpoint.decoder
    if found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
        names = [
            f"{found[1]}.{i}.{part}_proj.weight" for i in range(decoder.sizes.experts) for part in found[2].split("_")
        ]
        values = np.stack([weights[each].floats() for each in names])
        return torch.from_numpy(values.reshape(decoder.sizes.experts, -1, values.shape[-1]))
    values = weights[name].floats().reshape(weights[name].shape)
    return torch.tensor(values.T if re.search(decoder.family.transposed, name) else values)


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


def _load(checkpoint: Checkpoint) -> Any:
    """transformers reads a plain checkpoint by itself. For others it would need a GPU, or further libraries."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "local_files_only": True, "weights_only": True}
    config = _config(checkpoint.config.fields)
    if checkpoint.is_plain:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        options["generation_config"] = transformers.GenerationConfig()
        with _with_plain_indexes(checkpoint.config.path.parent) as folder:
            return kind.from_pretrained(folder, config=config, **options)
    config = config.get_text_config()
    config.update({"tie_word_embeddings": False, "vocab_size": checkpoint.decoder.sizes.vocab})
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        names = list(kind(config).state_dict())
    return kind.from_pretrained(
        None, config=config, state_dict={name: _parameter(checkpoint, name) for name in names}, **options
    )


@contextlib.contextmanager
def _quietly(checkpoint: Checkpoint) -> Iterator[None]:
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
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        with _quietly(checkpoint):
            self._model = _load(checkpoint)
        self._decoder = self._model.get_decoder()
        children = self._decoder.named_children()
        self._name, self._layers = next(
            (name, child) for name, child in children if isinstance(child, torch.nn.ModuleList)
        )

    def logits(self, ids: list[int], layers: int | None = None) -> Array:
        """With `layers`, of the model cut to that depth."""
        setattr(self._decoder, self._name, self._layers[:layers])
        with _quietly(self._checkpoint):
            return np.asarray(self._model(torch.tensor([ids]), use_cache=False).logits[0])
