"""Reads, lays out, splits and edits GGUF files."""
