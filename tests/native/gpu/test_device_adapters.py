"""Adapters on a device, whole and split, against the CPU back end."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ggsmith
from tests.support import gpus
from tests.support.adapters import random_pairs, write_adapter
from tests.support.judges import F32_BOUND, F32_CACHE, logit_error

IDS = list(range(5, 75))


@pytest.mark.slow
def test_adapters_match_the_cpu_wherever_their_weights_are(gpu_build, device, family, tmp_path):
    splits = [{}, {"gpu_layers": 1}, {"override_tensor": "attn_output|ffn_down|exps=CPU"}]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpus.use_engine, [gpu_build]) as pool:

        def logits_of(file, **options):
            options |= F32_CACHE
            return np.concatenate(pool.submit(gpus.logits_of, file, IDS, **options).result())

        for model_type in ("phi3", "deepseek_v3"):
            base = ggsmith.convert(family(model_type), tmp_path / f"{model_type}.gguf", type="f16")
            keys = {"general.architecture": ggsmith.inspect(base)["metadata"]["general.architecture"]}
            table = np.random.default_rng(0).normal(0, 0.2, (448, 2)).astype(np.float32)
            pairs = random_pairs(base) | {"token_embd.weight.lora_a": table, "token_embd.weight.lora_b": table[:64]}
            lora = {write_adapter(tmp_path / f"{model_type}-lora.gguf", pairs, keys): 0.7}
            want = logits_of(base, device="CPU", lora=lora)
            assert logit_error(logits_of(base, device=device), want) > 0.1
            for split in splits:
                assert 0 < logit_error(logits_of(base, device=device, lora=lora, **split), want) < F32_BOUND, split
