"""The files that pkg-config and CMake read. They name no folder, so the tree can be moved, and no flag of ours."""

import os
from pathlib import Path

from .project import Project

_PKG_CONFIG = """\
prefix=${{pcfiledir}}/../{up}
includedir=${{prefix}}/include
libdir=${{prefix}}/{libraries}

Name: ggsmith
Description: Runs GGUF language models
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lggsmith
Libs.private: -lm -pthread
"""

_CMAKE_TARGETS = """\
if(NOT TARGET ggsmith::ggsmith)
  get_filename_component(_ggsmith_prefix "${{CMAKE_CURRENT_LIST_DIR}}/../../{up}" ABSOLUTE)

  add_library(ggsmith::ggsmith SHARED IMPORTED)
  set_target_properties(ggsmith::ggsmith PROPERTIES
    IMPORTED_LOCATION "${{_ggsmith_prefix}}/{library}"
    IMPORTED_SONAME "{soname}"
    IMPORTED_IMPLIB "${{_ggsmith_prefix}}/{link_name}"
    INTERFACE_INCLUDE_DIRECTORIES "${{_ggsmith_prefix}}/include")

  add_library(ggsmith::static STATIC IMPORTED)
  set_target_properties(ggsmith::static PROPERTIES
    IMPORTED_LOCATION "${{_ggsmith_prefix}}/{archive}"
    INTERFACE_INCLUDE_DIRECTORIES "${{_ggsmith_prefix}}/include"
    INTERFACE_LINK_LIBRARIES "m;-pthread")

  unset(_ggsmith_prefix)

  # The script must follow the project's own rules, be they in this folder or elsewhere.
  if(NOT CMAKE_VERSION VERSION_LESS 3.21)
    foreach(_ggsmith_folder "${{CMAKE_CURRENT_SOURCE_DIR}}" "${{CMAKE_SOURCE_DIR}}")
      cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [==[${{_ggsmith_folder}}]==]
        CALL install SCRIPT [==[${{CMAKE_CURRENT_LIST_DIR}}/ggsmith-runtime.cmake]==] ALL_COMPONENTS)")
    endforeach()
  endif()
endif()
"""

_CMAKE_RUNTIME = """\
# Runs at the end of a project's install. libggsmith opens its variants from its own folder, which CMake cannot see,
# so they go wherever the project has installed the library.
foreach(_ggsmith_file IN LISTS CMAKE_INSTALL_MANIFEST_FILES)
  get_filename_component(_ggsmith_name "${{_ggsmith_file}}" NAME)
  get_filename_component(_ggsmith_folder "${{_ggsmith_file}}" DIRECTORY)
  if(_ggsmith_name STREQUAL "{library_name}")
    foreach(_ggsmith_name {opened})
      list(FIND CMAKE_INSTALL_MANIFEST_FILES "${{_ggsmith_folder}}/${{_ggsmith_name}}" _ggsmith_index)
      if(_ggsmith_index LESS 0)
        file(INSTALL DESTINATION "${{_ggsmith_folder}}" TYPE MODULE
          FILES "${{CMAKE_CURRENT_LIST_DIR}}/../../{to_library}/${{_ggsmith_name}}")
      endif()
    endforeach()
  endif()
endforeach()
"""

# Every release serves the programs that were written for an earlier one.
_CMAKE_VERSION = """\
set(PACKAGE_VERSION "{plain_version}")
if(NOT PACKAGE_FIND_VERSION VERSION_GREATER PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
"""


def describe(project: Project, library: Path, link_name: Path, archive: Path, opened: list[Path]) -> dict[Path, str]:
    """Each file's place and text. All places start from the prefix, and may lead out of it."""
    libraries, prefix = archive.parent, Path(project.options.PREFIX).expanduser().absolute()
    fields = {
        "version": project.version,
        "plain_version": project.plain_version,
        "up": os.path.relpath(prefix, prefix / libraries),
        "libraries": libraries,
        "library": library,
        "library_name": library.name,
        "soname": "@rpath/" * (project.system.os == "macos") + library.name,
        "to_library": os.path.relpath(prefix / library.parent, prefix / libraries),
        "link_name": link_name,
        "archive": archive,
        "opened": " ".join(path.name for path in opened),
    }
    templates = {
        "pkgconfig/ggsmith.pc": _PKG_CONFIG,
        "cmake/ggsmith/ggsmith-config.cmake": _CMAKE_TARGETS,
        "cmake/ggsmith/ggsmith-config-version.cmake": _CMAKE_VERSION,
        "cmake/ggsmith/ggsmith-runtime.cmake": _CMAKE_RUNTIME,
    }
    return {libraries / name: template.format(**fields) for name, template in templates.items()}
