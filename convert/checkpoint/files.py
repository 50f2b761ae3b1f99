"""Which files hold a checkpoint's weights: those that transformers would take, and no others."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ..._errors import Error
from .pickles import read_pickle
from .safetensors import read_safetensors
from .source import REMEDY_DAMAGED, Folder, expecting_layout, read_json, refuse_lfs_pointer
from .tensor import Weights

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _inside(source: Folder, name: str, named_by: Path) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise Error(f"{named_by} names {name}, which is outside the checkpoint. {REMEDY_DAMAGED}")
    return source.require(name, f"{named_by.name} lists it. Download that file.")


def _read_files(source: Folder, first: Path) -> Weights:
    paths, weights = [first], Weights()
    if first.name.endswith(".index.json"):
        with expecting_layout(first):
            paths = [_inside(source, name, first) for name in sorted(set(read_json(first)["weight_map"].values()))]
    for path in paths:
        refuse_lfs_pointer(path)
        for tensor in read_safetensors(path) if path.suffix == ".safetensors" else read_pickle(path):
            if earlier := weights.get(tensor.name):
                raise Error(f"{tensor.name} is in both {earlier.path} and {path}. {REMEDY_DAMAGED}")
            weights[tensor.name] = tensor
    return weights


def read_first(source: Folder, names: Iterable[str]) -> Weights:
    for name in names:
        if path := source.find(name):
            return _read_files(source, path)
    raise Error(f"{source.location} has no weights: none of {', '.join(names)}. {REMEDY_DAMAGED}")


def read_named(source: Folder, name: str, named_by: Path) -> Weights:
    with expecting_layout(named_by):
        return _read_files(source, _inside(source, name, named_by))
