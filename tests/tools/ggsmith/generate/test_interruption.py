"""Ctrl-C while a prompt is read."""

import io
import signal

import numpy as np
import pytest

import ggsmith
from ggsmith._binding.handles import ContextHandle
from ggsmith._cli.answering import Answerer
from ggsmith._cli.interactive import Chat
from ggsmith._generate import pacing
from ggsmith._generate.replies.tools import ToolUse
from ggsmith._generate.session import Session
from tests.support.checkpoints import PROSE
from tests.support.vision import picture

GREEDY = ggsmith.Sampling(temperature=0)


@pytest.fixture(autouse=True)
def slow_machine(monkeypatch):
    monkeypatch.setattr(pacing, "PIECE_SECONDS", 0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Arrives during the engine's second call. Gives the number of tokens in each call."""
    counts, evaluate = [], ContextHandle.eval

    def interrupted(handle, inputs, logits):
        counts.append(len(inputs))
        evaluate(handle, inputs, logits)
        if len(counts) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ContextHandle, "eval", interrupted)
    return counts


def test_eval_stops_early_and_leaves_the_sequence_as_it_was(tiny_as, ctrl_c):
    model, fresh = ggsmith.Model(tiny_as("q8_0")), ggsmith.Model(tiny_as("q8_0"))
    ids = model.tokenize(PROSE * 8)
    model.eval(ids[:9])
    with pytest.raises(KeyboardInterrupt):
        model.eval(ids[9:])
    assert sum(ctrl_c) < len(ids) / 8
    assert np.array_equal(model.eval(ids[9:20]), fresh.eval(ids[:20])[9:])


def test_a_chat_takes_the_turn_back_and_goes_on(tiny_as, ctrl_c, monkeypatch, capsys):
    long_turn = " ".join(PROSE.split() * 8)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{long_turn}\nHello\n".encode())))
    session = Session(tiny_as("q8_0"))
    Chat(Answerer(session, 5, GREEDY, None, ToolUse({}, {}), "auto", None), []).run()
    assert sum(ctrl_c) < len(session.tokenize(long_turn)) / 4
    fresh = ggsmith.Model(tiny_as("q8_0"))
    want = fresh.generate(fresh.chat_prompt([{"role": "user", "content": "Hello"}]), max_tokens=5, sampling=GREEDY)
    assert capsys.readouterr().out == f"\n{want}\n"


def assert_pieces_change_no_logit(monkeypatch, model, prompt):
    in_pieces = model.eval(prompt)
    model.reset()
    monkeypatch.setattr(pacing, "FEWEST_TOKENS", len(prompt))
    assert np.array_equal(in_pieces, model.eval(prompt))


@pytest.mark.parametrize("model_type", ["phi3", "gemma3_text", "qwen3_moe"])
def test_pieces_change_no_logit(family, tmp_path, monkeypatch, model_type):
    model = ggsmith.Model(ggsmith.convert(family(model_type), tmp_path, type="q8_0"))
    assert_pieces_change_no_logit(monkeypatch, model, model.tokenize(PROSE * 40)[: model.context])


def test_pieces_change_no_logit_around_pictures(vision_model, monkeypatch):
    files = vision_model("qwen2-vl")
    model = ggsmith.Model(files.text, mmproj=files.mmproj)
    prompt = model.prompt(f"It <__media__> {PROSE} <__media__> {PROSE}", [picture(224, 168), picture(84, 56)])
    assert_pieces_change_no_logit(monkeypatch, model, prompt)
