"""What becomes of the flags that a user gives, in our own build and in another project's."""

import re
import shlex
from collections.abc import Iterable, Sequence

from .errors import stop

# nvcc's own options also start with -W, -m and -f: -Werror KIND, -Wreorder, -m64, -maxrregcount, -fmad, -ftz.
_HOST_FLAG = re.compile(
    r"-W(?!error$|reorder$|(no-)?deprecated-gpu|default-stream|ext-lambda|missing-launch).+"
    r"|-m(?!64$|axrregcount).+|-f(?!mad|tz|atbin|orward|device|random-seed).+|-pthread|-pedantic|-O[gs]|-Ofast"
)


def split(name: str, text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        stop(f"{name} cannot be split into words: {str(error).lower()}. Quote it as for a shell.")


def names_a_cpu(flag: str) -> bool:
    return flag.startswith(("-march=", "-mcpu=")) or flag == "-xHost"


def without_cpu(*flags: str) -> list[str]:
    return [flag for flag in flags if not names_a_cpu(flag)]


def to_host(flags: Iterable[str]) -> list[str]:
    """For nvcc, which splits each value at commas."""
    return [word for flag in flags for word in ("-Xcompiler", flag.replace(",", "\\,"))]


def for_nvcc(user: Sequence[str]) -> list[str]:
    """Those that are the host compiler's go on to it."""
    flags = []
    for previous, flag, following in zip(["", *user], user, [*user[1:], ""], strict=False):
        is_value = previous.startswith("-X") or (previous.startswith("--") and previous.endswith("-options"))
        is_bare_werror = flag == "-Werror" and (not following or following.startswith("-"))
        flags += to_host([flag]) if is_bare_werror or (_HOST_FLAG.fullmatch(flag) and not is_value) else [flag]
    return flags
