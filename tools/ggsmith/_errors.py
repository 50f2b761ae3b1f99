from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Bad input, or a limit that was reached. The message names the file, the cause and the remedy."""


@contextmanager
def naming_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{error.filename or 'a file'}: {error.strerror}. Check the path and its permissions.") from None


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
