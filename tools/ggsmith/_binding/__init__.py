"""The C library, as Python objects."""
