"""A program: SCons, in which each environment has the variant's compilers, as if they stood on make's command line."""

import os
from typing import Any

import SCons.Environment
import SCons.Script

_COMPILERS = ("CC", "CXX", "NVCC", "SYCLCXX")
_initialize = SCons.Environment.Base.__init__


def _initialize_for_variant(self: Any, *arguments: Any, **settings: Any) -> None:
    _initialize(self, *arguments, **settings)
    self.Replace(**{name: os.environ[name] for name in _COMPILERS if name in os.environ})
    self["ENV"] = {**os.environ, **self["ENV"]}
    self.PrependENVPath("PATH", os.environ["PATH"])


if __name__ == "__main__":
    SCons.Environment.Base.__init__ = _initialize_for_variant
    SCons.Script.main()
