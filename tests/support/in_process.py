"""Runs a ggsmith command without the cost of a new process."""

import contextlib
import io

from ggsmith._cli.main import _dispatch


def in_process(*words):
    """What it prints. A refusal is a ggsmith.Error, and a failing status a SystemExit."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        _dispatch([str(word) for word in words])
    return output.getvalue()
