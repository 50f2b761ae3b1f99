"""`scons install`."""

import os
from pathlib import Path

from ..ggsmith._toolchain.errors import stop
from . import consumers, engine
from .engine import Engine
from .project import Project

_LIB = Path("lib")


def declare(project: Project, built: Engine) -> list[Path]:
    options = project.options
    prefix = Path(options.PREFIX).expanduser().absolute()
    libraries = Path(os.path.relpath(prefix / Path(options.LIBDIR).expanduser(), prefix))

    def place_of(path: Path) -> Path:
        """From the prefix."""
        place = path.relative_to(project.out)
        return libraries / place.relative_to(_LIB) if place.is_relative_to(_LIB) else place

    def destination(place: Path) -> Path:
        return Path(options.DESTDIR or "/").expanduser() / Path(os.path.normpath(prefix / place)).relative_to("/")

    files = {place_of(path): path for path in built.files if path not in built.links}
    for place, path in files.items():
        if destination(place).resolve() == path.resolve():
            stop(f"{destination(place).parent} is in the build folder. Give another PREFIX or LIBDIR.")
    if libraries != _LIB:  # what leads to the libraries is made again
        run_path = os.path.relpath(prefix / libraries, prefix / "bin")
        programs = engine.programs(project, "installed", built.link_name, built.archive, run_path)
        files |= {Path("bin", path.name): path for path in programs}
        library, link_name, archive = map(place_of, (built.library, built.link_name, built.archive))
        for place, text in consumers.describe(project, library, link_name, archive, built.opened).items():
            files[place] = project.commands.write(project.out / "installed" / place.name, text)
    files[Path("share/doc/ggsmith/LICENSE")] = Path("LICENSE")
    links = [
        project.symlink(destination(place_of(library)), destination(place_of(link)))
        for link, library in built.links.items()
    ]
    return [*links, *(project.copy(path, destination(place)) for place, path in files.items())]
