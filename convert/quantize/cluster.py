"""Encodes slabs on a Dask cluster. Workers only read, so one that dies or runs twice cannot harm the output."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._binding import library
from ..._errors import Error, missing_extra
from ..checkpoint.tensor import SLAB_VALUES, Array
from .encoding import Slab, Workers

CONNECT_SECONDS = 10


def _version() -> str:
    return library.version()


def _packed(slab: Slab) -> bytes:
    import cloudpickle

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            """A worker has another working directory."""
            return (Path, (str(item.absolute()),)) if isinstance(item, Path) else super().reducer_override(item)

    Packer(packed := io.BytesIO()).dump(slab)
    return packed.getvalue()


def _encode(version: str, packed: bytes) -> Array:
    if version != _version():
        raise Error(f"a worker has ggsmith {_version()}, and this machine {version}. Install the same on all.")
    try:
        return pickle.loads(packed).encode()  # type: ignore[no-any-return]
    except Error as error:
        raise Error(f"on a worker, which must see the files under the same paths: {error}") from None


@contextmanager
def cluster_workers(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ModuleNotFoundError:
        raise missing_extra("--scheduler", "Dask", "cluster") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"no Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise Error(
                f"the scheduler at {address} has no workers. Start some with `dask worker {address}`."
            ) from None
        ahead = 2 * sum(client.nthreads().values())
        try:
            yield Workers(
                lambda slab: client.submit(_encode, _version(), _packed(slab), pure=False), 8 * SLAB_VALUES, ahead
            )
        except (distributed.KilledWorker, distributed.CancelledError, ConnectionError) as error:
            raise Error(f"the cluster at {address} could not finish: {error}. See its logs.") from None
