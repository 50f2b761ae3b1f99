"""A manifest's [build] table."""

from dataclasses import dataclass

SYSTEMS = ("cmake", "make", "scons")


@dataclass(frozen=True)
class Recipe:
    manifest: str  # its path, for messages
    source: str
    system: str
    programs: tuple[str, ...]  # in the build folder
    name: str  # of the package
    version: str = ""
    folder: str = "."  # where the source has its CMakeLists.txt, Makefile or SConstruct
    options: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # none stands for the project's default
    variants: tuple[str, ...] = ("all",)
    files: tuple[str, ...] = ()  # patterns in the build folder, for what the programs open while they run
    allow: tuple[str, ...] = ()  # patterns of functions that the audit leaves alone
    glibc: str | None = None
    glibcxx: str | None = None
    cxxabi: str | None = None

    @property
    def where(self) -> str:
        return f"{self.manifest}: [build]"
