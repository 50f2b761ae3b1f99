"""What the command line chooses, and the limits that it does not."""

from dataclasses import dataclass

from .._generate.sampling import Sampling

LARGEST_BODY = 32 << 20
SMALL_BODY = 1 << 20  # more than this waits in a temporary file
BODY_SECONDS = 60  # for a client to send it
MOST_IMAGES = 16  # in a request; together they may have as many pixels as one
MOST_CHOICES = 16  # a request's prompts times its n
MOST_MESSAGES = 4096
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_TOP_LOGPROBS = 20
OPENAI_SAMPLING = Sampling(temperature=1, top_k=0, top_p=1, min_p=0)


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    host: str
    port: int
    api_key: bytes | None
    slots: int
    queue: int
    prefills: bool
    reasoning_format: str  # for requests that give none
    origins: tuple[str, ...]  # of the pages that may call, beside those on this machine
    send_seconds: int
    sampling: Sampling  # for what a request leaves out
