"""Which files hold a checkpoint's weights: those that transformers would take, and no others."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ..._errors import Error
from .hub import HubModel
from .pickles import read_pickle
from .safetensors import read_safetensors
from .source import REMEDY_MISWRITTEN, Folder, expecting_layout, read_json, refuse_lfs_pointer, refuse_web_page
from .tensor import Weights

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_OTHER_FORMATS = (".safetensors", ".gguf", ".pth", ".h5", ".msgpack", ".onnx", ".npz")


def _inside(source: Folder, name: str, named_by: Path) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise Error(f"{named_by} names {name}, which is outside the checkpoint. Move that file in, and name it there.")
    return source.require(name, f"{named_by.name} lists it. Download that file.")


def _read_files(source: Folder, first: Path) -> Weights:
    paths, weights = [first], Weights()
    if first.name.endswith(".index.json"):
        with expecting_layout(first):
            paths = [_inside(source, name, first) for name in sorted(set(read_json(first)["weight_map"].values()))]
    for path in paths:
        refuse_lfs_pointer(path)
        refuse_web_page(path)
        for tensor in read_safetensors(path) if path.suffix == ".safetensors" else read_pickle(path):
            if earlier := weights.get(tensor.name):
                raise Error(f"{tensor.name} is in both {earlier.path} and {path}. {REMEDY_MISWRITTEN}")
            weights[tensor.name] = tensor
    return weights


def _remedy_for_no_weights(source: Folder) -> str:
    names = [PurePosixPath(name).name for name in source.names_in("")]
    if any(re.fullmatch(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)", name) for name in names):
        return "Its shards need their index; put that file beside them."
    if other := next((name for name in names if name.endswith(_OTHER_FORMATS)), None):
        return f"{other} is not one that transformers reads. Use the model as save_pretrained writes it."
    return "Put the weights beside the config."


def read_first(source: Folder, names: Sequence[str]) -> Weights:
    if source.spares_downloads and names is MODEL_FILES and (outlined := _outline_on_hub(source)):
        return outlined
    for name in names:
        if path := source.find(name):
            return _read_files(source, path)
    if source.assumed_absent.intersection(names):
        raise source.uncertainty("a file of weights")
    raise Error(f"{source.location} has no weights: none of {', '.join(names)}. {_remedy_for_no_weights(source)}")


def read_named(source: Folder, name: str, named_by: Path) -> Weights:
    with expecting_layout(named_by):
        return _read_files(source, _inside(source, name, named_by))


def outline(source: Folder) -> Weights | None:
    """A model's tensors with no more than their headers downloaded. None if that cannot be done, as for pickles on
    the hub."""
    return _outline_on_hub(source) if isinstance(source, HubModel) else read_first(source, MODEL_FILES)


def _outline_on_hub(source: Folder) -> Weights | None:
    if not (isinstance(source, HubModel) and (name := next(filter(source.has, MODEL_FILES), None))):
        return None
    names = [name]
    if name.endswith(".index.json"):
        with expecting_layout(index := source.require(name)):
            names = sorted(set(read_json(index)["weight_map"].values()))
    if not all(isinstance(each, str) and each.endswith(".safetensors") and source.has(each) for each in names):
        return None
    return {tensor.name: tensor for each in names for tensor in source.tensors_in(each)}
