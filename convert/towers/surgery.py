"""Writes the files that llama.cpp's LLaVA surgery scripts made, for the scripts that read them."""

from pathlib import Path

from ..._errors import Error, check_installed
from ..checkpoint import files, quantized
from ..checkpoint.config import optional_config
from ..checkpoint.source import Folder
from ..checkpoint.tensor import Weights
from ..output import check_output, whole_files

_PROJECTOR_PARTS = {"mm_projector", "multi_modal_projector", "image_newline"}


def _parts(source: Folder) -> dict[str, Weights]:
    config = optional_config(source, "config.json")
    quantized.check_method(config)
    stored = quantized.dequantize(files.read_first(source, files.MODEL_FILES), config)
    projector = {name: tensor for name, tensor in stored.items() if _PROJECTOR_PARTS & set(name.split("."))}
    if not projector:
        raise Error(f"{source.location} has no mm_projector or multi_modal_projector tensors. Give a LLaVA checkpoint.")
    tower = {
        f"vision_model.{name.rpartition('vision_tower.')[2].removeprefix('vision_model.')}": tensor
        for name, tensor in stored.items()
        if "vision_tower." in name
    }
    return {"llava.projector": projector} | ({"llava.clip": tower} if tower else {})


def write_parts(source: Folder, folder: Path, force: bool) -> list[Path]:
    """State dicts in F32, as torch.save writes them."""
    check_installed("surgery", "torch", "verify")
    import torch

    parts = {folder / name: weights for name, weights in _parts(source).items()}
    for path in parts:
        check_output(path, force, source.files_used)
    sizes = {path: 4 * sum(tensor.size for tensor in weights.values()) for path, weights in parts.items()}
    with whole_files(sizes, force) as partials:  # each file then grows a little, past its size
        for partial, weights in zip(partials, parts.values(), strict=True):
            with partial.open("r+b") as file:
                torch.save({name: torch.tensor(t.floats().reshape(t.shape)) for name, t in weights.items()}, file)
    return list(parts)
