"""Answers from outside the project: transformers, tokenizers and stock llama.cpp."""

import copy
import json
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

import ggsmith

from .checkpoints import PROSE
from .commands import find_tool, output_of, run
from .files import metadata_of, rewrite, weights_of

# Bounds on logit_error. With F32 weights and an F32 cache, only the order of sums differs from transformers'.
F16_BOUND, F32_BOUND = 0.01, 3e-5
F32_CACHE = {"cache_type_k": "f32", "cache_type_v": "f32"}  # with which the CPU rounds no float products either
UNKNOWN_TO_STOCK = ("qwen4exp",)  # architectures that came after its build


def source_ids(folder, text):
    """AutoTokenizer rebuilds some tokenizers and drops steps, so the file is read directly."""
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def _rotate_in_f64(rope, arguments, named, result):
    positions = named.get("position_ids", arguments[-1])
    angles = (positions[..., None] * rope.inv_freq.double()).repeat(1, 1, 2)
    return tuple((rope.attention_scaling * part).float() for part in (angles.cos(), angles.sin()))


class _F64ForF32(torch.overrides.TorchFunctionMode):
    """transformers casts to F32 in norms, routers and the delta rule, whatever the model's type."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, arguments), **{name: widened(value) for name, value in (named or {}).items()})


@torch.no_grad()
def answer_of(model, ids, field="logits"):
    """With the delta rule, F32 moves transformers' own logits by up to 6e-5, and by another amount on each CPU. So such
    a model judges in F64."""
    if not any(type(each).__name__.endswith("GatedDeltaNet") for each in model.modules()):
        return model(torch.tensor([list(ids)]))[field][0]
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")  # the others have no F64
    with _F64ForF32():
        answer = exact(torch.tensor([list(ids)]))[field][0]
    return answer.float()


def source_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def source_logits(folder, ids, exact_angles=False):
    """transformers rounds RoPE's angles to F32, which after 1,000 tokens moves its own logits by F32_BOUND."""
    model = source_model(folder)
    if exact_angles:
        model.model.rotary_emb.register_forward_hook(_rotate_in_f64, with_kwargs=True)
    return answer_of(model, ids).numpy()


def logit_error(got, want):
    """The largest error over the largest logit, in the worst row."""
    assert got.shape == want.shape
    return (np.abs(got - want).max(-1) / np.abs(want).max(-1)).max()


def with_f32_cache(file, **options):
    return ggsmith.Model(file, **F32_CACHE, **options)


def stock_tool(name):
    return find_tool(name, os.environ.get("LLAMA_CPP_BIN"))


def stock_perplexity(file, *flags):
    """The program logs from a thread and exits without waiting for it, so a run may lose its last lines."""
    for _ in range(50):
        result = run(stock_tool("llama-perplexity"), "-m", file, *flags)
        assert result.returncode == 0, result.stderr
        if found := re.search(r"PPL = ([\d.]+) ", result.stderr):
            return float(found[1])
    raise AssertionError(f"llama-perplexity never printed its result:\n{result.stderr}")


def stock_ids(file, text):
    return json.loads(
        output_of(stock_tool("llama-tokenize"), "-m", file, "-p", text, "--ids", "--no-escape", "--log-disable")
    )


def stock_last_logits(file, text, context=1024, flags=("-fa", "off")):
    """Returns the ids that llama.cpp made of the text, and the logits after the last."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-c", context, *flags, "--no-escape", "--save-logits", "--logits-output-dir", folder]
        output_of(stock_tool("llama-debug"), "-m", file, "-p", text, *flags)
        stem = Path(folder, f"llamacpp-{file.stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def stock_quantized(file, type_name, folder):
    output = folder / f"stock-{type_name}.gguf"
    output_of(stock_tool("llama-quantize"), file, output, type_name)
    return output


def assert_runs_as_its_decoded_values(file, folder):
    """Both engines round activations to 8 bits. Ours may be off by no more than stock llama.cpp is."""
    own_kernels = ("-fa", "off", "-ub", 16)  # larger batches go to BLAS, as floats
    decoded = rewrite(file, folder / "f32.gguf", tensors={name: (w, None) for name, w in weights_of(file).items()})
    (ids, want), (_, stock) = (stock_last_logits(each, PROSE, flags=own_kernels) for each in (decoded, file))
    assert np.linalg.norm(ggsmith.Model(file).eval(ids)[-1] - want) <= 1.25 * np.linalg.norm(stock - want)
    assert logit_error(stock, want) < 0.1


def assert_both_engines_match(folder, file, text=PROSE * 2):
    """With their usual F16 caches. An F32 file is also judged with an F32 cache, where small faults show."""
    ids = source_ids(folder, text)
    want, model = source_logits(folder, ids), ggsmith.Model(file)
    assert model.tokenize(text) == ids
    assert logit_error(model.eval(ids), want) < F16_BOUND
    if all(tensor["type"] == "F32" for tensor in ggsmith.inspect(file)["tensors"]):
        assert logit_error(with_f32_cache(file).eval(ids), want) < F32_BOUND
    if metadata_of(file)["general.architecture"] in UNKNOWN_TO_STOCK:
        return file
    ids_in_stock, logits = stock_last_logits(file, text)
    assert ids_in_stock == ids
    assert logit_error(logits, want[-1]) < F16_BOUND
    return file
