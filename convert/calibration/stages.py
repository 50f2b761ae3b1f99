"""The long work before a file is filled, in a folder beside it that outlives an interruption."""

import fcntl
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type

from ..._binding import library
from ..._errors import Error
from ..._generate.sampling import Sampler, Sampling
from ..._generate.session import Session
from ..checkpoint.tensor import F32
from ..gguf.reader import Encoded
from ..gguf.writer import bytes_of
from ..options import Progress
from ..quantize.encoding import write_file
from ..quantize.recipe import Improver, Recipe
from ..texts import chunk_length, spread, spread_chunks
from .layers import blocks_path, quantize_layers
from .network import Network
from .sensitivity import best_types, measure_costs
from .streams import usual_chunks

FEWEST_TOKENS = 1024
SURVEYED_CHUNKS = 8
DRAWN_CHUNKS, DRAWN_LENGTH = 8, 128


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(library.thread_count(threads))
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise Error(
            "the GPU's memory is full. Give fewer --chunks, or set CUDA_VISIBLE_DEVICES= for the CPU."
        ) from None
    finally:
        torch.set_num_threads(before)


def _drawn_chunks(model: Session, progress: Progress) -> list[list[int]]:
    """Without a text, the model writes its own."""
    length, chunks = chunk_length(model, DRAWN_LENGTH), []
    for seed in range(DRAWN_CHUNKS):
        ids = model.tokenize("The")[:length]
        while len(ids) < length:
            sampler = Sampler(Sampling(temperature=1, seed=seed), ids, None)
            drawn = list(model.sample_tokens(ids, sampler, length - len(ids), reuses_cache=True))
            ids += drawn or model.tokenize("\n")[-1:]  # a text that has ended goes on in a new line
        chunks.append(ids)
        progress("writing a text", len(chunks), DRAWN_CHUNKS)
    return chunks


@dataclass(frozen=True)
class _Specimen:
    """The unquantized model and the text's tokens, which all types of a set share."""

    network: Network
    digest: str  # of the model
    chunks: list[list[int]]


def _specimen(recipe: Recipe, source: Path, threads: int | None, progress: Progress) -> _Specimen:
    options = recipe.options
    write_file(source, recipe.unchanged_layout(), threads, force=True)
    with Session(source, threads=threads, device="CPU", context=None) as model:
        network = Network(source, model)
        if options.calibrate:
            text, length = Path(options.calibrate), chunk_length(model)
            most = options.chunks or usual_chunks(network, length)
            chunks = spread_chunks(model, text, length, FEWEST_TOKENS, most, options.parse_special)
        elif not network.output:
            raise Error(
                f"{recipe.path}: --size measures an embedder or a reranker on a text. Give one with --calibrate."
            )
        else:
            chunks = _drawn_chunks(model, progress)
    with source.open("rb") as file:
        return _Specimen(network, hashlib.file_digest(file, "sha256").hexdigest(), chunks)


def _own_work(folder: Path, settings: object) -> Path:
    """The folder for these settings. What others left is removed."""
    if (work := folder / hashlib.sha256(repr(settings).encode()).hexdigest()[:16]).exists():
        logging.getLogger("ggsmith").warning(f"resuming the work in {folder}.")
    for other in folder.iterdir():
        if other.is_dir() and other != work:
            shutil.rmtree(other)
    work.mkdir(exist_ok=True)
    return work


def _improve(recipe: Recipe, specimen: _Specimen, folder: Path, progress: Progress) -> None:
    options, network, chunks = recipe.options, specimen.network, specimen.chunks
    work = _own_work(folder, (library.version(), specimen.digest, chunks, recipe.types, options.size, recipe.choices()))
    if options.size is not None:
        if not (chosen := work / "types.json").exists():
            surveyed = spread(chunks, SURVEYED_CHUNKS)
            costs = measure_costs(network, surveyed, recipe.choices(), bool(options.calibrate), progress)
            chosen.with_suffix(".partial").write_text(
                json.dumps(best_types(costs, recipe.bytes_as, recipe.spare_bytes()))
            )
            chosen.with_suffix(".partial").replace(chosen)
        recipe.take_types({name: Type(number) for name, number in json.loads(chosen.read_text()).items()})
    if options.calibrate:
        recipe.record_chunks(len(chunks))
        quantize_layers(network, chunks, types := recipe.quantized_types, work, progress)
        for name, type_ in types.items():
            path, tensor = blocks_path(work, name), recipe.tensors[name]
            # A table, or a matrix with rows that multiply nothing, is rounded as usual.
            if path.exists() and path.stat().st_size == bytes_of(type_, tensor.size):
                recipe.tensors[name] = Encoded(name, path, F32, tensor.shape, type_, 0)


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    """The system lets go of the lock when its holder ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    with (path := folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.stat()  # one that has just finished removed it
        except (BlockingIOError, FileNotFoundError):
            raise Error(f"another ggsmith is calibrating {output}. Wait for it, or choose another output.") from None
        yield


@contextmanager
def improver(output: Path) -> Iterator[Improver]:
    """Its function gives a recipe its measured types and calibrated tensors, which last until the next call or the
    block's end. All recipes must be of one model and one text."""
    folder, specimen = output.with_name(f".{output.name}.calibration"), None

    def improve(recipe: Recipe, threads: int | None, progress: Progress) -> None:
        nonlocal specimen
        with torch_threads(threads):
            specimen = specimen or _specimen(recipe, folder / "source.gguf", threads, progress)
            _improve(recipe, specimen, folder, progress)

    with _locked(folder, output):
        try:
            yield improve
        except BaseException:
            (folder / "source.gguf").unlink(missing_ok=True)
            if not any(folder.glob("*/*")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder)
