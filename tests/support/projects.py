"""Small projects for `ggsmith build`, with each build system. Their programs print what they were compiled for."""

import json
import shutil

from .commands import GGSMITH, run
from .repositories import Repository, write_files

# `scale` is written so that a compiler uses the widest vectors that it is allowed.
KERNEL = """
#include "kernel.h"

const char *level(void) {
#if defined(__AVX512F__)
    return "avx512";
#elif defined(__AVX2__)
    return "avx2";
#elif defined(__SSE4_2__)
    return "sse4.2";
#elif defined(__ARM_FEATURE_DOTPROD)
    return "dotprod";
#else
    return "plain";
#endif
}

void scale(float *values, int count) {
    for (int i = 0; i < count; i++) values[i] *= FACTOR;
}
"""
HEADER = "#define FACTOR 3\nconst char *level(void);\nvoid scale(float *values, int count);\n"
SERVER = """
#include <stdio.h>

#include "kernel.h"

int main(int argc, char **argv) {
    float values[64] = {[63] = 2};
    scale(values, 64);
    printf("%s %g", level(), values[63]);
    for (int i = 1; i < argc; i++) printf(" [%s]", argv[i]);
    return argc - 1;
}
"""

# As many real ones do, these set their own compiler and flags. The Makefile lists no headers and gives no run path.
BUILD_FILES = {
    "scons": {
        "SConstruct": """
env = Environment(tools=["gcc", "gnulink"], CCFLAGS=["-O3", *ARGUMENTS.get("more", "").split()], CPPPATH=["."])
env.SharedLibrary("lib/kernel", ["kernel.c"])
env.Program("bin/server", Glob("server/*.c"), LIBS=["kernel"], LIBPATH=["lib"])
"""
    },
    "make": {
        "Makefile": """
CC = gcc
CFLAGS = -O3 -I. -fPIC $(more)
bin/server: server/main.o server/other.o lib/libkernel.so
\tmkdir -p bin && $(CC) server/*.o -Llib -lkernel -o $@
lib/libkernel.so: kernel.o
\tmkdir -p lib && $(CC) -shared $^ -o $@
"""
    },
    "cmake": {
        "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.14)
project(engine C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
add_compile_options(${more})
include_directories(.)
add_library(kernel SHARED kernel.c)
file(GLOB sources server/*.c)
add_executable(server ${sources})
target_link_libraries(server kernel)
install(TARGETS server kernel)
"""
    },
}


class Maintainer:
    """Someone who keeps a server of their own, and builds it inside a pinned upstream."""

    def __init__(self, folder, system, upstream_files=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.upstream = folder, Repository(folder / "upstream")
        files = {"kernel.c": KERNEL, "kernel.h": HEADER, "LICENSE": "Theirs\n", **BUILD_FILES[system]}
        self.pin = self.upstream.commit(files | (upstream_files or {}))
        self.write({"server/main.c": SERVER, "server/other.c": "int other;\n"})
        self.source = {"git": "upstream", "rev": self.pin}
        self.recipe = {"system": system, "variants": ["x64", "haswell"], "programs": ["bin/server"]}

    def write(self, files):
        write_files(self.folder, files)

    def patch(self, files):
        self.write({"patches/1.patch": self.upstream.diff(files)})
        self.source["patches"] = ["patches/*.patch"]

    def write_manifest(self):
        def lines(table):
            return [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]

        source = ["[sources.engine]", *lines(self.source), 'overlay = { "server" = "server" }']
        self.write({"ggsmith.toml": "\n".join([*source, "[build]", *lines(self.recipe), ""])})

    def build(self, *flags, **options):
        self.write_manifest()
        result = run(*GGSMITH, "build", *flags, cwd=self.folder, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def built(self, *flags, **options):
        result = self.build(*flags, **options)
        assert result.returncode == 0, result.stderr
        return result

    def object_times(self):
        objects = (path for pattern in ("*.o", "*.os") for path in (self.folder / "build").rglob(pattern))
        return {path: path.stat().st_mtime_ns for path in objects}

    def compiled_by(self, change):
        """The variant and the source of each object that a build makes after this change."""
        before = self.object_times()
        change()
        self.built()
        newer = [path for path, time in self.object_times().items() if before.get(path) != time]
        return sorted((path.relative_to(self.folder).parts[1], path.name.partition(".")[0]) for path in newer)

    def unpacked(self, folder):
        """The package, far from where it was built."""
        (archive,) = (path for path in (self.folder / "dist").iterdir() if path.name != "SHA256SUMS")
        shutil.unpack_archive(archive, self.folder / "unpacked")
        (top,) = (self.folder / "unpacked").iterdir()
        return top.rename(folder)
