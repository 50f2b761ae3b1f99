"""Layers with a window keep only their latest tokens, and sequences still go back and forth as if they kept all."""

import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import VOCAB
from tests.support.commands import output_of
from tests.support.families import save_family
from tests.support.files import rewrite, weights_of
from tests.support.judges import F16_BOUND, F32_CACHE, logit_error, source_logits
from tests.support.servers import serving
from tests.support.vision import picture

LENGTH = 4096  # a ring for a window of 24 has 640 tokens
POISON = 3


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(4, 390, count).tolist()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    layers = ["sliding_attention", "sliding_attention", "full_attention"]
    config = {"num_hidden_layers": 3, "layer_types": layers, "max_position_embeddings": LENGTH}
    return save_family(tmp_path_factory.mktemp("gemma"), "gemma3_text", tie_word_embeddings=False, **config)


@pytest.fixture(scope="module")
def windowed(gemma, tmp_path_factory):
    """Quantized, so that a token has the same bits in any batch. The token POISON makes the logits NaN."""
    folder = tmp_path_factory.mktemp("windowed")
    file = ggsmith.convert(gemma, folder, type="q8_0")
    table = weights_of(file)["token_embd.weight"].copy()
    table[POISON] = np.nan
    return rewrite(file, folder / "poisoned.gguf", tensors={"token_embd.weight": (table, Type.F32)})


def last_logits(context, sequence, ids):
    logits = np.empty((1, VOCAB), np.float32)
    context.append([Piece(sequence, ids, 1)], logits)
    return logits


def afresh(file, ids):
    with LoadedModel(file, context=LENGTH) as model:
        return last_logits(model.new_context(1), 0, ids)


def test_every_kind_of_state_goes_back_and_forth_and_a_chat_replays_little(build):
    assert output_of(build / "lib/check-states") == "ok\n"


def test_no_state_leaves_its_memory(sanitized_build):
    assert output_of(sanitized_build / "lib/check-states") == "ok\n"


def test_a_text_that_goes_around_the_ring_matches_transformers(gemma, tmp_path):
    ids = random_ids(1500)
    model = ggsmith.Model(ggsmith.convert(gemma, tmp_path, type="f32"))
    parts = [ids[:700], *([id_] for id_ in ids[700:780]), ids[780:]]
    assert logit_error(np.vstack([model.eval(part) for part in parts]), source_logits(gemma, ids)) < F16_BOUND


def test_going_back_any_way_gives_the_bits_of_a_fresh_sequence(windowed):
    context = LoadedModel(windowed, context=LENGTH).new_context(2)
    last_logits(context, 1, random_ids(2000))
    last_logits(context, 0, random_ids(900, seed=1))
    for seed, (kept, added) in enumerate([(1995, 700), (2100, 900), (2001, 1), (300, 1200), (300, 5), (0, 3)]):
        context.truncate(1, kept)
        got = last_logits(context, 1, random_ids(added, seed))
        assert np.array_equal(got, afresh(windowed, context.held[1])), kept
    assert np.array_equal(last_logits(context, 0, [9]), afresh(windowed, context.held[0]))


def test_a_copy_goes_on_with_the_bits_of_a_fresh_sequence(windowed):
    context = LoadedModel(windowed, context=LENGTH).new_context(2)
    last_logits(context, 0, random_ids(1500))
    for length in (1500, 1200, 100):  # the ring still has the first two
        context.copy(0, 1, length)
        assert np.array_equal(last_logits(context, 1, [9, 8]), afresh(windowed, [*random_ids(1500)[:length], 9, 8]))
    assert np.array_equal(last_logits(context, 0, [7]), afresh(windowed, [*random_ids(1500), 7]))


def test_a_failed_call_that_overwrote_the_ring_changes_no_sequence(windowed):
    context = LoadedModel(windowed, context=LENGTH).new_context(2)
    for sequence in (0, 1):
        last_logits(context, sequence, random_ids(800, sequence))
    pieces = [Piece(0, random_ids(700), 0), Piece(1, [POISON] * 1300, 1)]
    with pytest.raises(ggsmith.Error, match="not finite"):
        context.append(pieces, np.empty((1, VOCAB), np.float32))
    for sequence in (0, 1):
        assert np.array_equal(last_logits(context, sequence, [9]), afresh(windowed, [*random_ids(800, sequence), 9]))


def test_a_replay_has_the_pictures_and_their_positions(vision_model, tmp_path):
    files = vision_model("qwen2-vl")
    text = rewrite(files.text, tmp_path / "m.gguf", {"qwen2vl.attention.sliding_window": 100})
    model = LoadedModel(text, mmproj=files.mmproj, context=2048, **F32_CACHE)
    context, prompt = model.new_context(2), model.prompt("a <__media__> b", [picture(170, 120)])
    context.append_part(0, prompt, range(len(prompt.keys)), 0, np.empty((0, VOCAB), np.float32))
    want = last_logits(context, 0, [9])
    for seed in range(2):  # the second prompt takes the place of the first one's snapshot
        last_logits(context, 0, random_ids(800, seed))
    context.copy(0, 1, len(prompt.keys))
    context.truncate(0, len(prompt.keys))
    assert logit_error(last_logits(context, 0, [9]), want) < 1e-5
    context.truncate(0, 0)
    assert logit_error(last_logits(context, 1, [9]), want) < 1e-5


def test_the_server_reuses_a_prefix_that_the_ring_has_lost(windowed):
    def complete(server, ids):
        reply = server.complete(ids, max_tokens=8, logprobs=1)
        return reply.choices[0].logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens

    shared, other = random_ids(1200), [390, *random_ids(50, seed=2)]
    with serving("-m", windowed, "-c", LENGTH, "-np", 1) as server:
        want, _ = complete(server, shared + other)
        complete(server, shared + random_ids(1000, seed=1))
        assert complete(server, shared + other) == (want, len(shared))


def test_mostly_windowed_layers_hold_16000_tokens_in_under_a_third_of_the_memory(tmp_path):
    """Of what the caches would take if every layer kept every token. The working memory is counted against it."""
    shape = {"num_hidden_layers": 6, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256}
    folder = save_family(tmp_path / "m", "gemma3_text", sliding_window=512, max_position_embeddings=16384, **shape)
    program = """if True:
        import mmap, sys, ggsmith
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        model = ggsmith.Model(sys.argv[1], threads=2, cache_type_k="f32", cache_type_v="f32")
        before = resident()
        model.generate([5 + i % 380 for i in range(16000)], max_tokens=1)
        print(resident() - before)"""
    grown = int(output_of(sys.executable, "-c", program, ggsmith.convert(folder, tmp_path, type="q8_0")))
    full_layer = 16000 * 2 * 256 * 4
    assert full_layer < grown < 6 * full_layer / 3


def test_layers_that_share_a_cache_run_only_the_wanted_rows_and_give_the_same_bits(tmp_path):
    folder = save_family(tmp_path / "model", "gemma4_text", max_position_embeddings=LENGTH)
    file = ggsmith.convert(folder, tmp_path, type="q8_0")
    texts, wanted = [random_ids(1300), random_ids(90, seed=1)], [{0, 63, 300, 301, 511, 1299}, {17, 89}]
    want = [
        ggsmith.Model(file, context=LENGTH).eval(ids)[sorted(rows)] for ids, rows in zip(texts, wanted, strict=True)
    ]
    pieces = [Piece(s, [id_], int(i in wanted[s])) for s, ids in enumerate(texts) for i, id_ in enumerate(ids)]
    got = np.empty((8, VOCAB), np.float32)
    with LoadedModel(file, context=LENGTH) as model:
        model.new_context(2).append(pieces, got)
        steps = model.handle.describe_plan()["steps"]
    assert np.array_equal(got, np.vstack(want))
    ops = [step["op"] for step in steps]
    assert ops[ops.index("select") :].count("attention") == 2
