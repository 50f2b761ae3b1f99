"""The files that pkg-config and CMake read. They name no folder, so the tree can be moved, and no flag of ours."""

from pathlib import Path

from .project import Project

_PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
includedir=${{prefix}}/include
libdir=${{prefix}}/lib

Name: ggsmith
Description: Runs GGUF language models
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lggsmith
Libs.private: -lm -pthread
"""

_CMAKE_TARGETS = """\
if(NOT TARGET ggsmith::ggsmith)
  get_filename_component(_ggsmith_prefix "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)

  add_library(ggsmith::ggsmith SHARED IMPORTED)
  set_target_properties(ggsmith::ggsmith PROPERTIES
    IMPORTED_LOCATION "${{_ggsmith_prefix}}/{library}"
    IMPORTED_IMPLIB "${{_ggsmith_prefix}}/{link_name}"
    INTERFACE_INCLUDE_DIRECTORIES "${{_ggsmith_prefix}}/include")

  add_library(ggsmith::static STATIC IMPORTED)
  set_target_properties(ggsmith::static PROPERTIES
    IMPORTED_LOCATION "${{_ggsmith_prefix}}/{archive}"
    INTERFACE_INCLUDE_DIRECTORIES "${{_ggsmith_prefix}}/include"
    INTERFACE_LINK_LIBRARIES "m;-pthread")

  unset(_ggsmith_prefix)
endif()
"""

# Every release serves the programs that were written for an earlier one.
_CMAKE_VERSION = """\
set(PACKAGE_VERSION "{version}")
if(NOT PACKAGE_FIND_VERSION VERSION_GREATER PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
"""


def describe(project: Project, library: Path, link_name: Path, archive: Path) -> list[Path]:
    paths = {"library": library, "link_name": link_name, "archive": archive}
    fields = {name: path.relative_to(project.out) for name, path in paths.items()}
    return [
        project.commands.write(project.out / name, template.format(version=project.version, **fields))
        for name, template in (
            ("lib/pkgconfig/ggsmith.pc", _PKG_CONFIG),
            ("lib/cmake/ggsmith/ggsmith-config.cmake", _CMAKE_TARGETS),
            ("lib/cmake/ggsmith/ggsmith-config-version.cmake", _CMAKE_VERSION),
        )
    ]
