"""Gemma 4's markers of channels and tools.

They are special in the source. GGUF makes them user-defined tokens, so that a reply shows them and can be parsed.
"""

GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
)
