import errno
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EEXIST: "Choose another path.",
    errno.EISDIR: "Give a file.",
    errno.ELOOP: "Check the path's links.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EACCES: "Check the permissions of the file and its folders.",
    errno.EPERM: "Check the permissions of the file and its folders.",
    errno.EROFS: "Choose a place on a disk that can be written.",
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some of your quota, or choose another disk.",
    errno.EFBIG: "Raise `ulimit -f`, or choose a disk that takes larger files.",
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.ENFILE: "Close other programs.",
    errno.ENOMEM: "Close other programs, or raise the memory limit.",
    errno.EIO: "Check the disk.",
}


class Error(Exception):
    """Bad input, or a limit that was reached. The message names the file, the cause and the remedy."""


def cause_and_remedy(error: OSError) -> str:
    """Of a call that the system refused."""
    return f"{error.strerror or error}. {_REMEDIES.get(error.errno or 0, 'Check the path and its disk.')}"


@contextmanager
def naming_files() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # a reader that has had enough is no fault of a file's
        raise
    except OSError as error:
        raise Error(f"{error.filename or 'a file'}: {cause_and_remedy(error)}") from None


def missing_extra(purpose: str, module: str | None, extra: str) -> Error:
    """pip finds the extra in the ggsmith that is installed, whether that came from a wheel or a checkout."""
    return Error(f"{purpose} needs {module}, which is not installed. Run `pip install 'ggsmith[{extra}]'`.")


def check_installed(purpose: str, module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise missing_extra(purpose, module, extra)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise Error("the text is not valid UTF-8. Save it as UTF-8.") from None


def whole(what: str, value: int, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    """Checks a number's range. On its way to the engine, one that does not fit would wrap with no error."""
    if not lowest <= value <= highest:
        raise Error(f"{what} is {value}; it must be from {lowest} to {highest}.")
    return value
