"""Writes an adapter as a GGUF file, in llama.cpp's layout. native/model/adapter.h describes that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type

from .._binding.header import HEADER
from .._errors import Error, naming_files
from .checkpoint.factored import Factored
from .checkpoint.rearrange import stacked, transposed
from .checkpoint.source import Folder
from .checkpoint.tensor import Tensor
from .general_keys import Description
from .gguf.key_files import path_of
from .gguf.writer import Layout, Metadata, entries_of, lay_out
from .lora_source import EMBEDDING, REMEDY_MERGE, LoraSource
from .options import Options
from .output import check_output, output_path, whole_files
from .pipeline import Request
from .quantize.encoding import fill, own_threads
from .quantize.mixes import MIXES

ADAPTER_TYPES = ("f32", "f16", "bf16", "q8_0")
ALPHA_KEY = "adapter.lora.alpha"
MAX_RANK = HEADER.constant("GS_MAX_RANK")


def _pair(name: str, update: Factored, alpha: float) -> tuple[Tensor, Tensor]:
    """A file has one alpha, and an engine multiplies by alpha / rank. B takes whatever else the scale is."""
    rank = max(1, *(matrix.rank for matrix in update.matrices))
    if rank > MAX_RANK:
        raise Error(f"{update.origin} gives {name} the rank {rank}; the limit is {MAX_RANK}. {REMEDY_MERGE}")
    lefts, rights = zip(*(matrix.factors(rank) for matrix in update.scaled(rank / alpha).matrices), strict=True)
    if name == EMBEDDING:
        return lefts[0], transposed(rights[0])
    return (stacked(rights), stacked(lefts)) if len(update.shape) == 3 else (rights[0], lefts[0])


def _typed_tensors(source: LoraSource, alpha: float, usual: Type) -> Iterator[tuple[str, Tensor, Type]]:
    """B's rows are as short as the rank, so they are seldom whole blocks."""
    for name, update in source.updates.items():
        for side, tensor in zip("ab", _pair(name, update, alpha), strict=True):
            yield f"{name}.lora_{side}", tensor, Type.F16 if tensor.row_size % GGML_QUANT_SIZES[usual][0] else usual


def layout_of(source: LoraSource, type_name: str, more_entries: dict[str, bytes]) -> Layout:
    mix, alpha = MIXES[type_name], source.adapter.config.real("lora_alpha", 8)
    architecture = source.decoder.family.architecture
    keys: Metadata = {"general.architecture": architecture, "general.type": "adapter"}
    keys |= {"general.file_type": int(mix.file_type), "general.quantization_version": GGML_QUANT_VERSION}
    keys |= {
        "adapter.type": "lora",
        ALPHA_KEY: float(alpha),
        f"{architecture}.block_count": source.decoder.sizes.layers,
    }
    return lay_out([*entries_of(keys), *more_entries.values()], _typed_tensors(source, alpha, mix.usual))


@dataclass(frozen=True)
class LoraConversion:
    source: LoraSource
    output: Path
    layout: Layout
    force: bool

    @property
    def layouts(self) -> dict[Path, Layout]:
        return {self.output: self.layout}

    def log_warnings(self) -> None:
        self.source.log_warnings()

    @naming_files()
    def write(self, threads: int | None, check: Callable[[Path], None] = lambda path: None) -> None:
        """`check` is given the filled file under its temporary name. If it raises, the file never gets its own."""
        with whole_files({self.output: self.layout.size}, self.force) as (partial,), own_threads(threads) as workers:
            fill(partial, self.layout, workers)
            check(partial)
        self.log_warnings()


def _refuse_model_options(request: Request) -> None:
    plain = Options()
    flags = {
        "--mmproj": request.mmproj,
        "--mmproj-type": request.mmproj_type,
        "--vision-tower": request.vision_tower,
        "--like": request.like,
        "--tensor-type": request.options.tensor_types,
    }
    for name, value in vars(request.options).items():
        flags[f"--{name.replace('_', '-')}"] = value and value != getattr(plain, name)
    if given := [flag for flag, value in flags.items() if value]:
        raise Error(f"{given[0]} is for a whole model, and does not go with --adapter. Leave out one.")


@naming_files()
def plan(folder: Folder, request: Request) -> LoraConversion:
    _refuse_model_options(request)
    type_name = "f16" if request.type.lower() == "auto" else request.type.lower()
    if type_name not in ADAPTER_TYPES:
        raise Error(f"{type_name!r} is not an adapter's type. Use one of: {', '.join(ADAPTER_TYPES)}.")
    path = output_path(request.output, f"{folder.name}-lora-{type_name}.gguf", type_name)
    source = LoraSource(folder, request.base)
    description = Description.of(folder, source.base, source.config, source.decoder, request.metadata, request.name)
    keys = description.entries_for(source.base_tensors, {})
    check_output(
        path, request.force, filter(None, [*folder.files_used, *source.base.files_used, path_of(request.metadata)])
    )
    return LoraConversion(source, path, layout_of(source, type_name, keys), request.force)
