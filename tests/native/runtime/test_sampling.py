"""Sampling, judged by transformers' logits processors in llama.cpp's order."""

import numpy as np
import pytest
import torch
import transformers

from ggsmith import Sampling
from ggsmith._binding.library import last_error, library
from ggsmith._generate.sampling import native_options

LOGITS = np.random.default_rng(4).normal(0, 1.5, 24).astype(np.float32)
HISTORY = np.array([LOGITS.argmax(), LOGITS.argmin(), *LOGITS.argsort()[[-2, -2, 5]]], np.int32)
OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}


def sample(logits=LOGITS, history=HISTORY, **settings):
    options = native_options(Sampling(**settings)).struct
    return library().gs_sample(options, logits.ctypes, len(logits), history.ctypes, len(history))


def expected_distribution(s):
    seen = torch.from_numpy(HISTORY[-s.repeat_last_n :]).long()[None]
    stages = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(s.repeat_penalty),
            transformers.TopKLogitsWarper(s.top_k or len(LOGITS)),
            transformers.TopPLogitsWarper(s.top_p),
            transformers.MinPLogitsWarper(s.min_p),
            transformers.TemperatureLogitsWarper(s.temperature),
        ]
    )
    return stages(seen, torch.tensor(LOGITS)[None]).softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        OFF,
        OFF | {"temperature": 0.4},
        OFF | {"top_k": 5},
        OFF | {"top_p": 0.7},
        OFF | {"min_p": 0.2},
        OFF | {"repeat_penalty": 1.8},
        OFF | {"repeat_penalty": 1.8, "repeat_last_n": 3},
        {"top_k": 12, "top_p": 0.9, "min_p": 0.1, "temperature": 2.0, "repeat_penalty": 1.3},
    ],
    ids=str,
)
def test_frequencies_match_transformers(settings):
    draws, want = 20_000, expected_distribution(Sampling(**settings))
    options = native_options(Sampling(**settings)).struct
    arguments = LOGITS.ctypes, len(LOGITS), HISTORY.ctypes, len(HISTORY)
    drawn = []
    for seed in range(draws):
        options.seed = seed
        drawn.append(library().gs_sample(options, *arguments))
    counts = np.bincount(drawn, minlength=len(LOGITS))
    assert np.all(np.abs(counts - draws * want) <= 4.5 * np.sqrt(draws * want * (1 - want)) + (want > 0))


def test_greedy_takes_the_first_of_the_best_after_the_penalty():
    logits, history = np.array([1, 3, 3, -np.inf, 4], np.float32), np.array([4], np.int32)
    assert sample(logits, history, temperature=0) == 4
    assert sample(logits, history, temperature=0, repeat_penalty=2) == 1


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 1], [-np.inf, -np.inf]])
def test_logits_with_no_distribution_are_refused(logits):
    assert sample(np.array(logits, np.float32)) == -1


def test_one_seed_draws_afresh_at_each_position():
    assert len({sample(history=np.zeros(length, np.int32), seed=1, **OFF) for length in range(100)}) > 8


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": np.nan}, "temperature is nan"),
        ({"top_p": 1.5}, "top-p is 1.5"),
        ({"min_p": 2}, "min-p is 2"),
        ({"repeat_penalty": 0}, "penalty is 0"),
    ],
)
def test_a_setting_out_of_range_is_refused(settings, cause):
    assert sample(**settings) == -1
    assert cause in last_error()
