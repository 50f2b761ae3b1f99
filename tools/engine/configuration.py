"""A run's options: those that it is given, over those that its build folder remembers."""

import json
import os
import platform
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from ..ggsmith._toolchain import systems
from ..ggsmith._toolchain.errors import stop, warn
from . import options
from .options import Options

DEFAULT_FOLDER, FILE_NAME = Path("build"), "options.json"
_REMEMBERED = [option.name for option in fields(Options) if option.metadata["is_remembered"]]

# Where an option came from, from the weakest to the strongest. So one that was once typed outlasts a shell's CFLAGS.
_ORIGINS = ("environment", "command line")
_Layers = dict[str, dict[str, str]]


def _load(path: Path) -> _Layers:
    try:
        stored = json.loads(path.read_text("utf-8"))
        return {
            origin: {name: str(stored[origin][name]) for name in _REMEMBERED if name in stored[origin]}
            for origin in _ORIGINS
        }
    except (FileNotFoundError, NotADirectoryError):
        return {origin: {} for origin in _ORIGINS}
    except (OSError, ValueError, KeyError, TypeError):
        stop(f"{path} does not hold a build's options. Give fresh=1 to forget them.")


def _flat(layers: _Layers) -> dict[str, str]:
    return {name: text for origin in _ORIGINS for name, text in layers[origin].items()}


def _is_default(name: str, text: str) -> bool:
    return options.read({name: text}) == Options()


def _words(texts: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(text)}" for name, text in texts.items() if not _is_default(name, text))


class Configuration:
    """Says which options come from the folder, since nothing else on the screen does."""

    def __init__(self, arguments: Mapping[str, str], environment: Mapping[str, str], is_release: bool) -> None:
        inherited = {name: environment[name] for name in vars(Options()) if name.isupper() and name in environment}
        given = dict(zip(_ORIGINS, (inherited, dict(arguments)), strict=True))
        now = options.read(_flat(given))
        target = now.target or (f"linux-{platform.machine()}" if is_release else "")
        self.out = Path(now.build_dir or DEFAULT_FOLDER / (target and systems.parse(target).name))

        recalls = now.remember and not now.fresh
        earlier = _load(self.out / FILE_NAME) if recalls else {origin: {} for origin in _ORIGINS}
        self._layers = {origin: earlier[origin] | given[origin] for origin in _ORIGINS}
        if recalled := _words(
            {name: text for name, text in _flat(self._layers).items() if text != _flat(given).get(name)}
        ):
            print(f"{self.out} remembers {recalled}. Give fresh=1 to forget them.")
        if is_release:
            typed = self._layers["command line"]
            typed["target"] = typed.get("target") or target
            typed.setdefault("debug_files", str(int(systems.parse(typed["target"]).os == "linux")))
        self.options = options.read(_flat(self._layers))
        if is_release and recalls and not now.build_dir:
            self._warn_of_other_sources()

    def _warn_of_other_sources(self) -> None:
        usual, own = _flat(_load(DEFAULT_FOLDER / FILE_NAME)), _flat(self._layers)
        if missing := _words({name: usual[name] for name in ("patches", "manifest") if name in usual.keys() - own}):
            warn(f"{DEFAULT_FOLDER} has {missing}, but the release is built in {self.out}, without. Give it again.")

    def remember(self) -> None:
        """The file is written only when it changes, so that `sudo scons install` leaves it to its owner."""
        kept = {origin: {n: layer[n] for n in _REMEMBERED if n in layer} for origin, layer in self._layers.items()}
        path, text = self.out / FILE_NAME, json.dumps(kept, indent=1) + "\n"
        try:
            if not path.exists() or path.read_bytes() != text.encode():
                self.out.mkdir(parents=True, exist_ok=True)
                (partial := path.with_name(f".{FILE_NAME}.{os.getpid()}")).write_text(text, "utf-8")
                partial.replace(path)
        except OSError as error:
            stop(f"{path}: {error.strerror}. Give a build_dir that can be written.")
