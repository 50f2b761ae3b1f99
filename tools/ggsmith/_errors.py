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
