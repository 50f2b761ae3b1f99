"""`scons` builds the engine into build/. `scons -h` lists the options."""

import os

from SCons.Script import Alias, Default, Help, SetOption

from tools.build import engine, options

env = options.configure()
SetOption("num_jobs", len(os.sched_getaffinity(0)))

Default(Alias("engine", engine.library(env) + engine.variant_libraries(env) + engine.programs(env)))
ceilings = Alias("ceilings", engine.ceilings(env))
Alias("test-programs", ["engine", ceilings, *engine.test_programs(env)])

Help("""
Targets:
  engine         libggsmith, its variants, ggsmith-run and ggsmith-bench (the default)
  test-programs  the engine and the C programs that the tests drive
  ceilings       the benchmark's probe of this CPU's limits
""")
