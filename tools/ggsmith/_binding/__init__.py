"""The C library, as Python objects. No other package uses ctypes.

`header` reads ggsmith.h, `library` loads the engine, `handles` has its objects, and `arrays` its plain functions.
"""
