"""Runs SCons when the package is built, and puts the engine inside it."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithEngine(build_py):
    def run(self) -> None:
        subprocess.run([sys.executable, "-m", "SCons", "-Q"], check=True)
        if self.editable_mode:  # the package then uses the checkout's build/ directly
            return
        package = Path(self.build_lib, "ggsmith")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for pattern in ("bin/*", "lib/*.so", "include/*"):
            for product in Path("build").glob(pattern):
                folder = package / "_engine" / product.parent.name
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(product, folder)


class WheelForAnyPython(bdist_wheel):
    """The engine is loaded through ctypes, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithEngine, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build/python"}},
)
