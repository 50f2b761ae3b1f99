"""Runs programs as a user would."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
GGSMITH = (sys.executable, "-m", "ggsmith")
SHARED_OPTIONS = ("remember=0", "werror=1", f"cache_dir={CHECKOUT}/build/cache")


def run(*command, env=None, **options):
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "timeout": 600} | options
    return subprocess.run(words, env=os.environ | {name: str(value) for name, value in (env or {}).items()}, **options)


def restore_ctrl_c():
    """A `preexec_fn`. When the tests run as a background job, their children inherit SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result.stdout


def assert_refused(result, *words):
    """One line that holds all the words, a failing exit, and no output."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    assert all(str(word) in result.stderr for word in words), result.stderr


def scons(*arguments, cwd=CHECKOUT, **options):
    """The options that a developer's build folder remembers neither reach a test, nor are lost to one."""
    return run(sys.executable, "-m", "SCons", "-Q", "remember=0", *arguments, cwd=cwd, timeout=1200, **options)


def built(*arguments, **options):
    """What SCons prints for a build that must succeed. Objects that another test has compiled come from a cache."""
    result = scons(*SHARED_OPTIONS, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def find_tool(name, folder=None):
    return Path(shutil.which(name, path=folder) or _missing(name))


def find_folder(path, package):
    return Path(path) if Path(path).is_dir() else _missing(package)


def emulator(cpu, arch="x86_64"):
    """The words that run a program under qemu, as exactly this CPU."""
    libraries = (
        ["-L", find_folder("/usr/aarch64-linux-gnu/lib", "libc6-arm64-cross").parent] if arch == "aarch64" else []
    )
    return [find_tool(f"qemu-{arch}"), *libraries, "-cpu", cpu]


def copy_checkout(folder):
    """The checkout's files, without anything that was built."""
    names = output_of(find_tool("git"), "ls-files", "-coz", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in (name for name in names if (CHECKOUT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    return folder
