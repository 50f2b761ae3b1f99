"""--lora and --lora-scaled, in llama.cpp's syntax."""

import argparse
import csv


def _items(text: str) -> list[str]:
    """A comma in quotes is part of a name."""
    try:
        return next(csv.reader([text])) or [""]
    except csv.Error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a list; give files, with commas between") from None


def _plain(text: str) -> list[tuple[str, float]]:
    return [(item, 1.0) for item in _items(text)]


def _scaled(text: str) -> list[tuple[str, float]]:
    try:
        return [(path, float(scale)) for path, scale in (item.rsplit(":", 1) for item in _items(text))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.80} lacks a scale; give one as in adapter.gguf:0.5") from None


def add_adapter_options(command: argparse.ArgumentParser) -> None:
    """Both fill `lora`, with pairs of a path and a scale."""
    for flag, parse, form, explanation in (
        ("--lora", _plain, "GGUF,...", "LoRA adapters to apply"),
        ("--lora-scaled", _scaled, "GGUF:SCALE,...", "the same, each with a factor"),
    ):
        command.add_argument(flag, dest="lora", action="extend", default=[], type=parse, metavar=form, help=explanation)
