"""The GPU tool chains, and the Python package on an engine with back ends."""

import multiprocessing
import os
import sys

import ggsmith
from ggsmith._binding import library, locations
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel

from .commands import CHECKOUT, find_tool

# SYCL takes half a minute to compile the kernels for a CPU, so processes share the result.
os.environ |= {"SYCL_CACHE_PERSISTENT": "1", "SYCL_CACHE_DIR": str(CHECKOUT / "build/sycl-cache")}


def _compiler(name, folder):
    return find_tool(name, os.pathsep.join([os.environ["PATH"], str(CHECKOUT / folder)]))


def gpu_options(device="SYCL0"):
    """With a CUDA device, only its back end. Else both, and only the oldest and the newest of CUDA's chips."""
    cuda = ["cuda=1", f"NVCC={_compiler('nvcc', '.venv/cuda/bin')}", "CXX=g++"]
    if device.startswith("CUDA"):
        return cuda
    return [*cuda, "cuda_arch=75,120", "sycl=1", f"SYCLCXX={_compiler('icpx', '.venv/sycl/bin')}"]


def use_engine(tree):
    """For a fresh process. One that has imported NumPy or torch may have a C++ library that is too old for SYCL."""
    locations.engine_folder = lambda: tree
    library.library()


def logits_of(file, ids, **placement):
    """A prompt, a few tokens at once, and then one at a time."""
    with ggsmith.Model(file, context=len(ids), **placement) as model:
        assert model.device == placement["device"]
        parts = (ids[:-5], ids[-5:-2], ids[-2:-1], ids[-1:])
        return [model.eval(part) for part in parts]


def logits_after_going_back(file, **placement):
    """To where only a snapshot has the window of a ring."""
    import numpy as np  # not before use_engine

    with LoadedModel(file, context=2048, **placement) as model:
        context, logits = model.new_context(1), np.empty((1, model.vocab_size), np.float32)
        for count in (100, 700):
            context.append([Piece(0, [i * 7 % 400 for i in range(count)], 1)], logits)
        context.truncate(0, 105)
        context.append([Piece(0, [9], 1)], logits)
        return logits


def image_outputs(text, mmproj, images, **placement):
    """The first picture's tokens, and the logits of a prompt with all of them and of one more token."""
    with ggsmith.Model(text, mmproj=mmproj, context=2048, **placement) as model:
        prompt = model.prompt("one " + "<__media__> more" * len(images), images)
        return model.embed_image(images[0]), [model.eval(prompt), model.eval([7])]


def message_after_a_fork(file, device):
    model, messages = ggsmith.Model(file, device=device), multiprocessing.SimpleQueue()
    model.eval([1])

    def child():
        try:
            messages.put(model.eval([1]))
        except ggsmith.Error as error:
            messages.put(str(error))
        model.close()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    assert process.exitcode == 0 and model.eval([2]).any()
    return messages.get()


def ggsmith_in(tree):
    """The words that run the command with that engine."""
    choice = f"import pathlib, ggsmith._binding.locations as l; l.engine_folder = lambda: pathlib.Path({str(tree)!r})"
    return sys.executable, "-c", f"{choice}; from ggsmith._cli.main import main; main()"
