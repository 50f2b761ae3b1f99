"""Text models. Each family is a row of data in its own file, and `decoder` turns any of them into GGUF's terms."""

from .gemma import GEMMA3
from .gpt2 import GPT2
from .llama import LLAMA, MISTRAL, MIXTRAL
from .phi import PHI3
from .qwen import QWEN2, QWEN2_VL_TEXT, QWEN3, QWEN3_MOE

FAMILIES = (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, QWEN2_VL_TEXT, GEMMA3, PHI3, GPT2)
MODEL_TYPES = tuple(name for family in FAMILIES for name in (family.model_type, family.wrapper_type) if name)
