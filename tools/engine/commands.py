"""Build steps that run a list of words, with no shell in between."""

import hashlib
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from SCons.Action import Action
from SCons.CacheDir import CacheDir
from SCons.Node import Node
from SCons.Script import CScanner, DefaultEnvironment, Environment, GetOption

from ..ggsmith._toolchain.errors import StepError, stop
from .options import Options


class _ContentCache(CacheDir):  # type: ignore[misc]
    """SCons would make the build folder a part of the key."""

    def cachepath(self, node: Node) -> tuple[str | None, str | None]:
        if not self.is_enabled():
            return None, None
        contents = [child.get_cachedir_csig() for child in node.children()]
        key = hashlib.sha256(repr([node.name, node.get_build_env()["KEY"], contents]).encode()).hexdigest()
        folder = Path(self.path, key[:2])
        return str(folder), str(folder / key)


def _act(target: list[Node], source: list[Node], env: Environment) -> int:
    try:
        result = env["WORK"]()
    except StepError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return result.returncode if isinstance(result, subprocess.CompletedProcess) else 0


def _announce(target: list[Node], source: list[Node], env: Environment) -> str:
    return str(env["ANNOUNCEMENT"])


class Commands:
    """Adds steps to the build. One runs again when its key or its inputs change, but not when they only move."""

    def __init__(self, options: Options, out: Path) -> None:
        DefaultEnvironment(tools=[])
        self.env = Environment(tools=[])
        self.env.SConsignFile(str(out.absolute() / "signatures"))
        self._action = Action(_act, strfunction=_announce, varlist=["KEY"])
        self._verbose = options.verbose or GetOption("no_exec")
        self._compilations: list[dict[str, Any]] = []
        self._cached = self.env.Clone()
        if options.cache_dir:
            try:
                Path(options.cache_dir).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                stop(f"{options.cache_dir}: {error.strerror}. Give a cache_dir that can be written.")
            self._cached.CacheDir(options.cache_dir, _ContentCache)

    def node(self, path: Path) -> Node:
        return self.env.fs.File(str(path.absolute()))

    def step(
        self,
        announcement: str,
        outputs: Sequence[Path],
        inputs: Sequence[Path],
        key: object,
        work: Callable[[], object],
        env: Environment | None = None,
        **settings: object,
    ) -> None:
        """`work` fails by raising, or by returning a process that failed."""
        (env or self.env).Command(
            [self.node(path) for path in outputs],
            [self.node(path) for path in inputs],
            self._action,
            WORK=work,
            ANNOUNCEMENT=announcement,
            KEY=hashlib.sha256(repr(key).encode()).hexdigest(),
            **settings,
        )

    def run(
        self, verb: str, outputs: Sequence[Path], inputs: Sequence[Path], words: list[str], key: object, **more: Any
    ) -> None:
        announcement = shlex.join(words) if self._verbose else f"{verb} {outputs[0]}"
        self.step(announcement, outputs, inputs, key, lambda: subprocess.run(words), **more)

    def compile(
        self, output: Path, source: Path, program: list[str], includes: list[Path], flags: list[str], key: object
    ) -> None:
        words = [*program, *(f"-I{folder}" for folder in includes), *flags, "-c", str(source), "-o", str(output)]
        self._compilations.append(
            {"directory": str(Path.cwd()), "file": str(source), "output": str(output), "arguments": words}
        )
        folders = [self.env.fs.Dir(str(folder.absolute())) for folder in includes]
        self.run("compile", [output], [source], words, key, env=self._cached, source_scanner=CScanner, CPPPATH=folders)

    def alias(self, name: str, paths: Sequence[Path]) -> Node:
        return self.env.Alias(name, [self.node(path) for path in paths])

    def task(self, name: str, inputs: Sequence[Path], work: Callable[[], object]) -> None:
        """A target that is no file, and so runs each time it is asked for."""
        env = self.env.Override({"WORK": work, "ANNOUNCEMENT": name})
        self.env.AlwaysBuild(env.Alias(name, [self.node(path) for path in inputs], self._action))

    def write(self, output: Path, text: str) -> Path:
        self.step(f"write {output}", [output], [], text, lambda: output.write_text(text, "utf-8"))
        return output

    def write_database(self, output: Path) -> Path:
        return self.write(output, json.dumps(self._compilations, indent=1))
