"""How a command meets a machine that fails it: streams that are closed or full, and lack of memory."""

import errno
import io
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._errors import Error, cause_and_remedy

# How torch, C++, the threading module and the dynamic loader say that memory ran out.
_LACK_OF_MEMORY = re.compile(r"can't allocate memory|bad_alloc|can't start new thread|failed to map segment", re.I)


class _StandardOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # or Python's last flush would fail again
            if error.errno == errno.EPIPE:
                raise
            if error.errno == errno.EBADF:
                raise Error("standard output is closed. Send it to a file, or to /dev/null.") from None
            raise Error(f"standard output cannot be written: {cause_and_remedy(error)}") from None


def _stand_in(mode: int) -> int:
    """Takes the lowest free descriptor, which a closed stream would otherwise leave to the next output file."""
    os.set_inheritable(descriptor := os.open(os.devnull, mode), True)
    return descriptor


def _prepare_streams() -> None:
    if sys.stdin is None:
        sys.stdin = os.fdopen(_stand_in(os.O_RDONLY))
    if sys.stdout is None:
        _stand_in(os.O_RDONLY)  # so that only a command which prints something fails
    if sys.stderr is None:
        sys.stderr = os.fdopen(_stand_in(os.O_WRONLY), "w")
    if sys.stdout is sys.__stdout__:
        buffer = io.BufferedWriter(_StandardOutput(1, "w", closefd=False))
        by_lines = bool(buffer.isatty() or os.environ.get("PYTHONUNBUFFERED"))
        sys.stdout = io.TextIOWrapper(buffer, "utf-8", "surrogateescape", line_buffering=by_lines)


def _is_lack_of_memory(error: BaseException | None) -> bool:
    """Libraries wrap it in errors of their own."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or bool(_LACK_OF_MEMORY.search(str(error)))
        or _is_lack_of_memory(error.__cause__)
    )


@contextmanager
def running_a_command() -> Iterator[None]:
    """Standard output is UTF-8. Its faults and lack of memory are raised as `Error`."""
    _prepare_streams()
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os._exit(128 + signal.SIGPIPE)
    except Error:
        raise
    except Exception as error:
        if not _is_lack_of_memory(error):
            raise
        raise Error(
            "there is not enough memory. Close other programs, raise the memory limit, "
            "or ask for less: fewer threads, a shorter context or fewer chunks."
        ) from None
