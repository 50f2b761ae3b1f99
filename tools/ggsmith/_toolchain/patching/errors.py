from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The message names the file, the cause and the remedy."""


def printable(text: str) -> str:
    """Patches and other projects' file names must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def ending_on_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise SystemExit(f"error: {printable(str(error))}") from None
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        raise SystemExit(f"error: {printable(str(cause))}. Check the path, its permissions and the disk.") from None
