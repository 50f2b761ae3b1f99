"""Runs SCons when the package is built, and puts the engine inside it.

`scons release` comes the other way: GGSMITH_ENGINE is then its audited build, and GGSMITH_PLATFORM the wheel's tag.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ENGINE = Path(os.environ.get("GGSMITH_ENGINE") or "build")


class BuildWithEngine(build_py):
    def run(self) -> None:
        if not os.environ.get("GGSMITH_ENGINE"):
            # A wheel is made by SCONSFLAGS alone, and not by what the checkout was last built with.
            words = ["engine"] if self.editable_mode else ["remember=0", "engine", "sbom"]
            subprocess.run([sys.executable, "-m", "SCons", "-Q", f"build_dir={ENGINE}", *words], check=True)
        if self.editable_mode:  # the package then uses the checkout's build/ directly
            return
        package = Path(self.build_lib, "ggsmith")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for pattern in ("bin/*", "lib/*.so*", "include/*"):  # a wheel has no links, so libggsmith.so is a copy
            for product in ENGINE.glob(pattern):
                folder = package / "_engine" / product.parent.name
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(product, folder / product.name)
                (folder / product.name).chmod(0o644 if folder.name == "include" else 0o755)


class WheelForAnyPython(bdist_wheel):
    """The engine is loaded through ctypes, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", os.environ.get("GGSMITH_PLATFORM") or super().get_tag()[2]

    def write_wheelfile(self, wheelfile_base: str, *arguments: Any, **keywords: Any) -> None:
        """The bill of materials goes where PEP 770 has it, in the folder of this file."""
        super().write_wheelfile(wheelfile_base, *arguments, **keywords)
        if Path(self.bdist_dir or "", "ggsmith/_engine").is_dir():  # which an editable wheel lacks
            (folder := Path(wheelfile_base, "sboms")).mkdir()
            shutil.copyfile(ENGINE / "sbom.spdx.json", folder / "sbom.spdx.json")


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithEngine, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build/python"}},
)
