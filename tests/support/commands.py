"""Runs programs as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
GGSMITH = (sys.executable, "-m", "ggsmith")


def run(*command, env=None, **options):
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    options = {"capture_output": True, "encoding": "utf-8", "errors": "replace", "timeout": 600} | options
    return subprocess.run(words, env=os.environ | {name: str(value) for name, value in (env or {}).items()}, **options)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result.stdout


def assert_refused(result, *words):
    """One line that holds all the words, a failing exit, and no output."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    assert all(str(word) in result.stderr for word in words), result.stderr


def scons(*arguments):
    return run(sys.executable, "-m", "SCons", "-Q", *arguments, cwd=CHECKOUT)


def find_tool(name, folder=None):
    if path := shutil.which(name, path=folder):
        return Path(path)
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
