"""Answers from outside the project: transformers, tokenizers and stock llama.cpp."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from .commands import find_tool, output_of


def source_ids(folder, text):
    """AutoTokenizer rebuilds some tokenizers and drops steps, so the file is read directly."""
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def source_logits(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def logit_error(got, want):
    """The largest error over the largest logit, in the worst row."""
    assert got.shape == want.shape
    return (np.abs(got - want).max(-1) / np.abs(want).max(-1)).max()


def stock_tool(name):
    return find_tool(name, os.environ.get("LLAMA_CPP_BIN"))


def stock_ids(file, text):
    return json.loads(
        output_of(stock_tool("llama-tokenize"), "-m", file, "-p", text, "--ids", "--no-escape", "--log-disable")
    )


def stock_last_logits(file, text):
    """Returns the ids that llama.cpp made of the text, and the logits after the last."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-c", 1024, "-fa", "off", "--no-escape", "--save-logits", "--logits-output-dir", folder]
        output_of(stock_tool("llama-debug"), "-m", file, "-p", text, *flags)
        stem = Path(folder, f"llamacpp-{file.stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def stock_quantized(file, type_name, folder):
    output = folder / f"stock-{type_name}.gguf"
    output_of(stock_tool("llama-quantize"), file, output, type_name)
    return output
