"""What may come with the weights, in a file or a config field of its own, and change what they mean."""

import logging

from ..._errors import Error
from .config import Config
from .source import Folder

# They list matrices that were rotated, and whose inputs must be rotated to match as the model runs.
ROTATION_FILES = ("hadamard_packing.json", "hadamard.json")
_REMEDY_ROTATED = "ggsmith does not rotate their inputs to match. Use a checkpoint whose weights were not rotated."


def refuse_rotated_weights(source: Folder, config: Config) -> None:
    for name in ROTATION_FILES:
        if source.has(name):
            raise Error(f"{source.location} has {name}, so its weights are rotated. {_REMEDY_ROTATED}")
    for name in config.fields:
        if "hadamard" in name and config.get(name):
            raise config.refusal(name, f"Its weights are rotated. {_REMEDY_ROTATED}")


def warn_of_own_code(config: Config) -> None:
    """Some checkpoints, such as Phi-3's, bring a copy of transformers' own file for their model type."""
    model_type, classes = config.get("model_type"), config.get("auto_map")
    own = classes.get("AutoModelForCausalLM") if isinstance(classes, dict) else None
    if own and f"modeling_{model_type}." not in str(own):
        logging.getLogger("ggsmith").warning(
            f"{config.path}: auto_map names the checkpoint's own code, {own!s:.100}, which is never run. "
            f"The file holds a plain {model_type} model, so it answers differently if that code does."
        )
