#!/usr/bin/env python3
"""Stages sources with their patches, and reviews a new pin. See `python prepare.py --help`."""

from tools.ggsmith._toolchain.patching.cli import main

if __name__ == "__main__":
    main()
