"""Keeps the bulk of a request out of memory while it arrives and while it waits."""

import io
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from .._errors import cause_and_remedy
from .errors import ApiError
from .settings import SMALL_BODY


@contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ApiError(f"the server cannot keep the request in its TMPDIR: {cause_and_remedy(error)}", 503) from None


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries again to write what a full disk refused
        file.close()


class Spool:
    """Bytes that move to a temporary file with no name once they are many. It serves one thread at a time."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(SMALL_BODY)  # noqa: SIM115 - it lasts as long as self
        self.close = weakref.finalize(self, _discard, self._file)
        self.size = 0

    def add(self, data: bytes) -> range:
        """Returns where it lies."""
        with _naming_the_folder():
            self._file.seek(0, io.SEEK_END)
            self._file.write(data)
            self._file.flush()
        self.size += len(data)
        return range(self.size - len(data), self.size)

    def read(self, part: range) -> bytes:
        with _naming_the_folder():
            self._file.seek(part.start)
            return self._file.read(len(part))
