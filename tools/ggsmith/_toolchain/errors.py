import sys
from typing import NoReturn


class StepError(Exception):
    """Fails a step while the build runs. The message names the cause and the remedy."""


def stop(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
