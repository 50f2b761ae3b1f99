"""Runs another project's own CMake, Make or SCons once for each CPU variant."""
