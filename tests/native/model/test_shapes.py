"""Shapes that no converted family has yet, made by editing a file so that its answer stays the same."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ggsmith
from tests.support.files import rewrite, weights_of
from tests.support.judges import F32_BOUND, logit_error, source_logits, with_f32_cache

IDS = list(range(5, 75))
HEAD_SIZE = 16


def assert_matches_transformers(tiny, tiny_as, tmp_path, metadata, matrices):
    tensors = {name: (np.ascontiguousarray(values), Type.F32) for name, values in matrices.items()}
    file = rewrite(tiny_as("f32"), tmp_path / "m.gguf", metadata, tensors)
    assert logit_error(with_f32_cache(file).eval(IDS), source_logits(tiny, IDS)) < F32_BOUND


def test_each_layer_may_have_its_own_counts(tiny, tiny_as, tmp_path):
    """The second layer gets a copy of its KV head for each head, and hidden values that are always 0."""
    weights, changed = weights_of(tiny_as("f32")), {}
    for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight"):
        changed[name] = weights[name].reshape(2, HEAD_SIZE, 64).repeat(2, 0).reshape(-1, 64)
    for name in ("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"):
        changed[name] = np.pad(weights[name], [(0, 32), (0, 0)])
    changed["blk.1.ffn_down.weight"] = np.pad(weights["blk.1.ffn_down.weight"], [(0, 0), (0, 32)])
    counts = {"llama.attention.head_count_kv": [2, 4], "llama.feed_forward_length": [96, 128]}
    assert_matches_transformers(tiny, tiny_as, tmp_path, counts, changed)


def test_values_may_have_another_size_than_keys(tiny, tiny_as, tmp_path):
    """Each head's values get eight zeros."""
    changed, padding = {}, [(0, 0), (0, 8), (0, 0)]
    for name, values in weights_of(tiny_as("f32")).items():
        if "attn_v" in name:
            changed[name] = np.pad(values.reshape(2, HEAD_SIZE, 64), padding).reshape(-1, 64)
        elif "attn_output" in name:
            changed[name] = np.pad(values.T.reshape(4, HEAD_SIZE, 64), padding).reshape(-1, 64).T
    assert_matches_transformers(tiny, tiny_as, tmp_path, {"llama.attention.value_length": HEAD_SIZE + 8}, changed)


@pytest.mark.parametrize("counts", [[96], [96, 0], [96.0, 96.5]])
def test_a_layer_without_a_whole_count_is_refused(tiny_as, tmp_path, counts):
    with pytest.raises(ggsmith.Error, match=r"feed_forward_length should have a whole number .* for layer 1"):
        ggsmith.Model(rewrite(tiny_as("f16"), tmp_path / "m.gguf", {"llama.feed_forward_length": counts}))
