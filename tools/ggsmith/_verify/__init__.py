"""Compares a GGUF file with the checkpoint that it came from. `report` is the way in."""
