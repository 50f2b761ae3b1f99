"""Holds binaries to a CPU's instructions, a version of glibc, and lists of libraries and exports."""
