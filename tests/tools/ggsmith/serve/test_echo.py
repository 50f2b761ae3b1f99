"""A prompt's own scores, which evaluation harnesses ask for with `echo` and `logprobs`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import END, PROSE
from tests.support.servers import serving

SCORED = {"echo": True, "logprobs": 1, "max_tokens": 1}  # as lm-evaluation-harness sends them


@pytest.fixture(scope="module")
def exact(tiny_as):
    with serving("-m", tiny_as("f32"), "-ctk", "f32", "-ctv", "f32", "-c", 256) as server:
        yield server


@pytest.fixture(scope="module")
def judge(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach().numpy()


def random_ids(seed, count):
    return np.random.default_rng(seed).integers(8, 400, count).tolist()


def assert_scored(logprobs, ids, judge):
    want = judge(ids)[:-1]
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(want[range(len(want)), ids[1:]], abs=1e-4)
    assert [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]] == pytest.approx(want.max(1), abs=1e-4)


def test_a_batch_of_prompts_is_scored_as_transformers_does_whatever_the_slots_hold(exact, judge):
    context = random_ids(0, 150)
    prompts = [context + random_ids(seed, seed) for seed in range(1, 6)] + [context[:1]]
    exact.complete(context, max_tokens=1)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(exact.complete, "The keeper", max_tokens=60, extra_body={"ignore_eos": True})
        reply = exact.complete(prompts, **SCORED)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        assert len(choice.logprobs.token_logprobs) == len(ids) + 1
        assert_scored(choice.logprobs, ids, judge)
    alone = exact.complete("The keeper", max_tokens=60, extra_body={"ignore_eos": True})
    assert beside.result().choices[0].text == alone.choices[0].text


def test_with_no_reply_a_text_is_scored_and_each_token_has_its_offset(exact, judge, tiny):
    text = f"naïve 北极星 {PROSE[:80]}"
    encoded = transformers.AutoTokenizer.from_pretrained(tiny)(text, return_offsets_mapping=True)
    reply = exact.complete(text, n=2, **SCORED | {"max_tokens": 0})
    assert reply.usage.completion_tokens == 0
    for choice in reply.choices:
        assert choice.text == text and len(choice.logprobs.tokens) == len(encoded.input_ids)
        assert_scored(choice.logprobs, encoded.input_ids, judge)
        placed = zip(choice.logprobs.tokens, choice.logprobs.text_offset, encoded.offset_mapping, strict=True)
        assert all(offset == start for token, offset, (start, _) in placed if "\\x" not in token)


def test_a_reply_that_ends_at_once_still_has_the_score_that_a_harness_drops(exact, judge):
    ids = random_ids(7, 9)
    (choice,) = exact.complete(ids, logit_bias={END: 100}, **SCORED).choices
    assert choice.finish_reason == "stop"
    assert choice.logprobs.token_logprobs[len(ids) :] == pytest.approx([judge(ids)[-1, END]], abs=1e-4)


def test_a_stream_has_the_scores_of_the_whole(exact):
    options = SCORED | {"max_tokens": 3}
    whole = exact.complete(random_ids(8, 100), **options).choices[0].logprobs
    parts = [chunk.choices[0].logprobs for chunk in exact.complete(random_ids(8, 100), stream=True, **options)]
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset
    assert [score for part in parts for score in part.token_logprobs] == pytest.approx(whole.token_logprobs, abs=1e-4)
