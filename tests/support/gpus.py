"""The GPU tool chains, and the Python package on an engine with back ends."""

import ctypes
import multiprocessing
import os
import sys

import ggsmith
from ggsmith._binding import handles, library, locations
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel

from .commands import CHECKOUT, find_tool, output_of

# SYCL compiles the kernels for a CPU when they are first used, so processes share the result. With AVX2's few
# registers, LLVM's usual allocator takes several minutes for that.
os.environ |= {
    "SYCL_CACHE_PERSISTENT": "1",
    "SYCL_CACHE_DIR": str(CHECKOUT / "build/sycl-cache"),
    "CL_CONFIG_LLVM_OPTIONS": "-optimize-regalloc=false",
}


def _compiler(name, folder):
    return find_tool(name, os.pathsep.join([os.environ["PATH"], str(CHECKOUT / folder)]))


def gpu_options(device="SYCL0"):
    """With a CUDA device, only its back end. Else both, and only the oldest and the newest of CUDA's chips."""
    cuda = ["cuda=1", f"NVCC={_compiler('nvcc', '.venv/cuda/bin')}", "CXX=g++"]
    if device.startswith("CUDA"):
        return cuda
    return [*cuda, "cuda_arch=75,120", "sycl=1", f"SYCLCXX={_compiler('icpx', '.venv/sycl/bin')}"]


def own_chips():
    """The option that builds for this machine's GPUs alone."""
    chips = output_of(find_tool("nvidia-smi"), "--query-gpu=compute_cap", "--format=csv,noheader")
    return f"cuda_arch={','.join(sorted(set(chips.replace('.', '').split())))}"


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


def _count_in(stand_in, name):
    """A variable of tests/native/gpu/faulty_backend.c."""
    return ctypes.c_size_t.in_dll(ctypes.CDLL(stand_in), name).value


def allocations_around_a_run(stand_in, file):
    with ggsmith.Model(file, context=64) as model:
        model.eval([1])
        before = _count_in(stand_in, "allocations")
        model.eval(range(60))
        return before, _count_in(stand_in, "allocations")


def after_a_fallback(stand_in, file, has_other_context):
    """The devices of contexts that share a placement, of which one is too long, and whether any memory is taken."""
    model = handles.ModelHandle(file)
    placement = handles.PlacementHandle(model, None, handles.PlacementOptions(gpu_layers=-1, device="", overrides=""))
    os.environ["DEVICE_BYTES"] = str(50 * 2**20)
    shape = {"sequences": 1, "threads": 1, "key_type": "f16", "value_type": "f16"}
    contexts = [
        handles.ContextHandle(model, placement, handles.ContextOptions(length=length, **shape))
        for length in [64] * has_other_context + [2**20, 64]
    ]
    assert all((each.device == "CPU") == ("too little free memory" in (each.warning or "")) for each in contexts)
    result = [each.device for each in contexts], _count_in(stand_in, "bytes_taken") > 0
    model.close()
    return result


def ggsmith_in(tree):
    """The words that run the command with that engine."""
    choice = f"import pathlib, ggsmith._binding.locations as l; l.engine_folder = lambda: pathlib.Path({str(tree)!r})"
    return sys.executable, "-c", f"{choice}; from ggsmith._cli.main import main; main()"
