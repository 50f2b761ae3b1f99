from collections.abc import Iterator
from contextlib import contextmanager

from ..._errors import Error, naming_files


def printable(text: str) -> str:
    """Patches and other projects' file names must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def ending_on_errors() -> Iterator[None]:
    try:
        with naming_files():
            yield
    except Error as error:
        raise SystemExit(f"error: {printable(str(error))}") from None
