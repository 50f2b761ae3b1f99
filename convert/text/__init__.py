"""Text models. Each family is a row of data in its own file, and `decoder` turns any of them into GGUF's terms."""

from .llama import LLAMA

FAMILIES = (LLAMA,)
