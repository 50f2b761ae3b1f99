"""The slow builds. Each is made once, on demand; in a run of all their tests the first demand starts them all."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

from .commands import CHECKOUT, built
from .gpus import gpu_options, own_chips
from .variants import SANITIZED, THROUGH_SIMDE

DIST = CHECKOUT / "build/dist"

_DEVICES = {"gpu": "SYCL0", "cuda": "CUDA0"}
_OPTIONS = {
    **{name: ["test-programs"] for name in _DEVICES},
    "sanitized": ["test-programs", "sanitize=address,undefined", f"variants={','.join(SANITIZED)}"],
    "thread-sanitized": ["test-programs", "sanitize=thread", "variants=x64"],
    "linux-aarch64": ["release", "kernel-test", "target=linux-aarch64"],
    "linux-x86_64": ["release", "kernel-test"],
    "simde": ["kernel-test", "simde=1", "CFLAGS=-O1", f"variants={','.join(THROUGH_SIMDE)}"],
    "windows-x86_64": ["release", "kernel-test", "target=windows-x86_64"],
    "macos-arm64": ["release", "target=macos-arm64", "variants=neon,i8mm"],
}


def _build(name):
    backends = gpu_options(_DEVICES[name]) if name in _DEVICES else []
    if name == "cuda":
        backends.append(own_chips())
    built(*_OPTIONS[name], *backends, f"build_dir=build/{name}", f"dist_dir={DIST}")


def build_for_device(device):
    """For tools/try-gpu. It also makes the usual build, whose quantizers the converter needs."""
    built()
    _build("cuda" if device.startswith("CUDA") else "gpu")


class Builds:
    def __init__(self):
        shutil.rmtree(DIST, ignore_errors=True)
        self._queue = ThreadPoolExecutor(1)
        self._start = functools.cache(lambda name: self._queue.submit(_build, name))

    def start_all(self):
        for name in _OPTIONS:
            if name not in ("windows-x86_64", "cuda"):  # which only --wine and --device ask for
                self._start(name)

    def folder(self, name):
        self._start(name).result()
        return CHECKOUT / "build" / name

    def dist(self):
        """Waits until no release is being written."""
        self._queue.submit(print, end="").result()
        return DIST

    def close(self):
        self._queue.shutdown(cancel_futures=True)
