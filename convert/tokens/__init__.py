"""A checkpoint's tokenizer, special tokens and chat templates, as GGUF metadata."""
