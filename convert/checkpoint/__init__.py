"""A checkpoint's files: its folder or hub repository, its config, and its weights as lazily read float tensors."""
