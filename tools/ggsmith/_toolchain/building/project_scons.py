"""A program: SCons, in which each environment has the variant's compilers, as if they stood on make's command line."""

import os
from typing import Any

_COMPILERS = ("CC", "CXX", "NVCC", "SYCLCXX")


def _main() -> None:
    from SCons.Environment import Base
    from SCons.Script import main

    initialize = Base.__init__

    def initialize_for_variant(self: Any, *arguments: Any, **settings: Any) -> None:
        initialize(self, *arguments, **settings)
        self.Replace(**{name: os.environ[name] for name in _COMPILERS if name in os.environ})
        self["ENV"] = {**os.environ, **self["ENV"]}
        self.PrependENVPath("PATH", os.environ["PATH"])

    Base.__init__ = initialize_for_variant
    main()


if __name__ == "__main__":
    _main()
