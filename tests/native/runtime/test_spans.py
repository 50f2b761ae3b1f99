"""In Gemma, a picture's tokens see each other, wherever batches, calls, rings and replays cut the sequence."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ggsmith
from ggsmith._binding.handles import ViewsHandle
from ggsmith._binding.library import library
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from ggsmith._generate.prompts import bitmap_of
from tests.support.checkpoints import PROSE, VOCAB
from tests.support.judges import F32_CACHE, logit_error
from tests.support.servers import assistant, serving, user
from tests.support.vision import F32_VISION_BOUND, MARKER, Source, picture, save_long_gemma

LENGTH = 4096  # at which the layers with a window have rings
TEXT, PICTURES = f"{PROSE} {MARKER} and {MARKER} {PROSE}", [picture(96, 96), picture(70, 70, seed=1)]


@pytest.fixture(scope="module", params=["gemma3", pytest.param("gemma4", marks=pytest.mark.slow)])
def long(request, tmp_path_factory):
    folder = save_long_gemma(tmp_path_factory.mktemp("long") / "model", request.param)
    text = ggsmith.convert(folder, folder.parent / "m.gguf", type="f32", mmproj_type="f32")
    source, mmproj = Source(folder), text.with_name("mmproj-m.gguf")
    with LoadedModel(text, mmproj=mmproj, context=LENGTH, **F32_CACHE) as model:
        prompt, (ids, _, logits) = model.prompt(TEXT, PICTURES), source.answer(TEXT, PICTURES)
        first = ids.index(-1)
        span = range(first, first + len(prompt.picture_run(first)[1]))
        assert prompt.ids == ids and len(span) > 512
        yield SimpleNamespace(**locals())


def append(context, sequence, prompt, end, wanted=1):
    logits = np.empty((wanted, VOCAB), np.float32)
    context.append_part(sequence, prompt, range(len(context.held[sequence]), end), wanted, logits)
    return logits


def assert_as_source(long, got, end):
    assert logit_error(got, long.logits[end - len(got) : end]) < F32_VISION_BOUND


def test_a_picture_longer_than_a_batch_in_any_parts(long):
    context, count = long.model.new_context(2), len(long.prompt)
    assert_as_source(long, append(context, 0, long.prompt, count, wanted=count), count)
    for end in (long.span[1], long.span[300], long.span[-1], long.span.stop + 40, count):
        assert_as_source(long, append(context, 1, long.prompt, end, wanted=1), end)


def test_views_may_be_appended_in_parts(long):
    context, logits = long.model.new_context(1), np.empty((1, VOCAB), np.float32)
    append(context, 0, long.prompt, long.span.start)
    views, key = ViewsHandle(long.model.projector, bitmap_of(PICTURES[0])), long.prompt.keys[long.span.start]
    for part in (range(100), range(100, len(long.span))):
        context.append_view(0, views, key, part, logits)
        assert_as_source(long, logits, long.span.start + part.stop)


def test_replays_and_copies_keep_pictures_whole(long):
    context, count = long.model.new_context(2), len(long.prompt)
    append(context, 0, long.prompt, count)
    for seed in range(2):  # past the ring, and over the prompt's snapshots
        ids = np.random.default_rng(seed).integers(4, 390, 900).tolist()
        context.append([Piece(0, ids, 1)], np.empty(VOCAB, np.float32))
    for kept in (count - 1, long.span.stop + 200, long.span.stop, long.span[200]):
        context.copy(0, 1, kept)
        assert_as_source(long, append(context, 1, long.prompt, count), count)
    context.truncate(0, long.span[-1])
    assert_as_source(long, append(context, 0, long.prompt, count), count)


@pytest.mark.slow
def test_the_rest_of_a_picture_that_was_cut_sees_only_itself(long):
    context, kept, logits = long.model.new_context(2), long.span[200], np.empty((1, VOCAB), np.float32)
    embeddings = long.source.answer(TEXT, PICTURES)[1]
    inputs = long.source.inputs(TEXT, PICTURES)
    kinds = {name: torch.nn.functional.pad(inputs[name][:, :kept], (0, 1)) for name in inputs if "type_ids" in name}
    with torch.no_grad():
        states = long.source.model.get_input_embeddings()(torch.tensor([[*long.ids[: long.span.start], *[9] * 201]]))
        states[0, long.span.start : kept] = torch.tensor(embeddings[:200])
        want = long.source.model(inputs_embeds=states, **kinds).logits[0, -1:].numpy()
    append(context, 0, long.prompt, long.span.stop + 3)
    context.copy(0, 1, kept)
    context.truncate(0, kept)
    for sequence in (0, 1):
        context.append([Piece(sequence, [9], 1)], logits)
        assert logit_error(logits, want) < F32_VISION_BOUND


def test_what_cannot_be_run_whole_is_refused_and_changes_nothing(long):
    context = long.model.new_context(1)
    append(context, 0, long.prompt, 3)
    with pytest.raises(ggsmith.Error, match="does not end with the 5 tokens of the picture"):
        context.append_part(0, long.prompt, range(long.span[5], long.span[9]), 0, np.empty(0, np.float32))
    assert_as_source(long, append(context, 0, long.prompt, 8), 8)
    with LoadedModel(long.text, mmproj=long.mmproj, context=long.span[50], **F32_CACHE) as model:
        context, prompt = model.new_context(1), model.prompt(TEXT, PICTURES)
        with pytest.raises(ggsmith.Error, match=f"{long.span.stop} tokens up to a picture's end"):
            append(context, 0, prompt, long.span[9])
        assert_as_source(long, append(context, 0, prompt, 8), 8)


def test_a_context_that_was_made_without_the_projector_says_so(long):
    engine, views = library(), ViewsHandle(long.model.projector, bitmap_of(PICTURES[0]))
    context = engine.gs_context_create(long.model.handle.pointer, None)
    assert engine.gs_eval_views(context, views.pointer, 0, 0, 1, None) == -1
    assert b"a placement that has the projector" in ctypes.string_at(engine.gs_error())
    engine.gs_context_free(context)


@pytest.mark.slow
def test_the_server_reuses_pictures_and_serves_several_at_once(long):
    def best_score(*messages):
        reply = server.chat(*messages, max_tokens=1, logprobs=True, extra_body={"ignore_eos": True})
        return reply.choices[0].logprobs.content[0].logprob, reply.usage.prompt_tokens_details.cached_tokens

    def sources_score(*parts):
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
        prompt = long.model.chat_prompt([{"role": "user", "content": content}])
        pictures = [part for part in parts if not isinstance(part, str)]
        ids, _, logits = long.source.answer(prompt.text.text.decode(), pictures)
        assert ids == prompt.ids
        return pytest.approx(float(torch.tensor(logits[-1]).log_softmax(0).max()), abs=1e-4)

    turns = [(PROSE, PICTURES[0], "one"), (PROSE, PICTURES[0], "two", PICTURES[1]), ("No", PICTURES[1], PROSE)]
    flags = ["-m", long.text, "-c", LENGTH, "-np", 2, "-ctk", "f32", "-ctv", "f32"]
    with serving(*flags) as server, ThreadPoolExecutor(3) as pool:
        assert best_score(user(*turns[0])) == (sources_score(*turns[0]), 0)
        best_score(user(*turns[0]), assistant("I see"), user("More"))
        score, cached = best_score(user(*turns[1]))
        assert score == sources_score(*turns[1]) and cached > len(long.span)
        scores = pool.map(lambda parts: best_score(user(*parts))[0], turns)
        assert list(scores) == [sources_score(*parts) for parts in turns]
