"""Turns Hugging Face checkpoints into GGUF files. `pipeline` is the way in."""
