"""A checkpoint's weights, from the files on disk to plain float tensors that are read a few rows at a time."""
