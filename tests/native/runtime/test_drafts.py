"""Speculative decoding changes no logits, replays nothing, and drafts what its sources should."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import VOCAB
from tests.support.drafts import MtpJudge, save_with_mtp
from tests.support.files import metadata_of, rewrite, weights_of
from tests.support.judges import F32_CACHE
from tests.support.marks import slow

NGRAMS = {"spec_type": "ngram-simple"}
HYBRID = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def converted(family, tmp_path_factory):
    @functools.cache
    def made(model_type, type_name="q8_0"):
        return ggsmith.convert(family(model_type), tmp_path_factory.mktemp("gguf"), type=type_name)

    return made


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    @functools.cache
    def made(model_type):
        folder = save_with_mtp(tmp_path_factory.mktemp(model_type), model_type)
        return folder, ggsmith.convert(folder, tmp_path_factory.mktemp("gguf"), type="f32")

    return made


def context_of(file, sequences=1, context=256, threads=1, **options):
    return LoadedModel(file, context=context, threads=threads, **options).new_context(sequences)


def append(context, *pieces):
    logits = np.empty((sum(piece.wanted for piece in pieces), VOCAB), np.float32)
    context.append(pieces, logits)
    return logits


def step(context, token, sequence=0):
    return append(context, Piece(sequence, [token], 1))[0]


def whole_draft(context):
    """Accepts it all."""
    tokens = []
    while (token := context.drafts(0).next) >= 0:
        tokens.append(token)
        step(context, token)
    return tokens


def assert_walks_alike(file, length=160, start=20, steps=150, cuts=True, **options):
    """Three sequences follow their drafts or leave them, are cut and copied, and run up to the context's end."""
    chance = np.random.default_rng(0)
    plain = context_of(file, 3, length)
    drafting = context_of(file, 3, length, longest_draft=6, shortest_draft=5, **options)

    def any_ids(count):
        return chance.integers(40, 46, count).tolist()

    def append_to_both(*pieces):
        assert np.array_equal(append(drafting, *pieces), append(plain, *pieces))

    append_to_both(*(Piece(i, any_ids(start + i), 1) for i in range(3)))
    for turn in range(steps):
        room = [i for i in range(3) if len(plain.held[i]) < length and (i == 0 or chance.random() < 0.7)]
        drafted = {i: drafting.drafts(i).next for i in room}
        tokens = {i: id_ if id_ >= 0 and chance.random() < 0.75 else any_ids(1)[0] for i, id_ in drafted.items()}
        append_to_both(*(Piece(i, [token], 1) for i, token in tokens.items()))
        assert all(drafting.reused(i, 0) == len(drafting.held[i]) for i in room), "a rejected draft needs no replay"
        if cuts and turn % 37 == 30:
            for context in (plain, drafting):
                context.truncate(1, len(context.held[1]) - 9)
                context.copy(0, 2, len(context.held[0]) - turn % 2)
            append_to_both(Piece(1, any_ids(3), 1))
    assert len(plain.held[0]) == min(length, start + steps)
    counts = drafting.drafts(0)
    assert 10 < counts.accepted < counts.drafted - 10


@pytest.mark.parametrize(
    ("model_type", "type_name"),
    [
        *[("llama", "q8_0"), ("llama", "f16"), (HYBRID, "q8_0"), ("phi3", "q8_0")],
        *(pytest.param(name, "q8_0", marks=pytest.mark.slow) for name in ("nemotron_h", "lfm2", "qwen4_exp_text")),
        pytest.param("deepseek_v3", "bf16", marks=pytest.mark.slow),
    ],
)
def test_drafts_from_ngrams_change_no_bit(converted, model_type, type_name):
    assert_walks_alike(converted(model_type, type_name), **NGRAMS)


@pytest.mark.slow
def test_drafts_change_no_bit_in_a_recurrent_model_of_floats(converted):
    """A cut is left out: the replay after it rounds as a prompt does, and a draft's snapshot may spare that replay."""
    assert_walks_alike(converted(HYBRID, "bf16"), cuts=False, **NGRAMS)


def test_drafts_change_no_bit_in_a_ring(converted):
    assert_walks_alike(converted("gemma3_text"), length=4096, start=600, steps=80, **NGRAMS)


@pytest.mark.parametrize("others", [{}, NGRAMS])
def test_drafts_from_a_model_change_no_bit(converted, others):
    assert_walks_alike(converted("llama"), draft_model=converted(HYBRID), **others)


def test_drafts_from_an_mtp_layer_change_no_bit(with_mtp, tmp_path):
    assert_walks_alike(ggsmith.convert(with_mtp(HYBRID)[0], tmp_path, type="q8_0"), spec_type="draft-mtp")


def test_ngrams_draft_what_followed_the_longest_match_and_go_on_with_a_period(converted):
    context = context_of(converted("llama"), longest_draft=4, shortest_draft=4, **NGRAMS)
    append(context, Piece(0, [10, 11, 12, 20, 21, 22, 23, 24, 11, 12, 30, 12, 31, 10, 11], 1))
    step(context, 12)
    assert whole_draft(context) == [20, 21, 22, 23]
    for token in (50, 51):
        step(context, token)
        assert whole_draft(context) == []
    step(context, 50)
    assert whole_draft(context) == [51, 50, 51, 50]


def test_drafts_grow_while_they_are_accepted_and_stop_while_they_are_not(converted):
    chance, context = np.random.default_rng(0), context_of(converted("llama"), context=2048, **NGRAMS)
    append(context, Piece(0, text := chance.integers(4, 390, 300).tolist(), 1))
    for token in text:
        step(context, token)
    copying = context.drafts(0)
    assert copying.accepted > 200
    for token in chance.integers(4, 390, 600).tolist():  # nearly each has come before
        step(context, token)
    assert context.drafts(0).drafted - copying.drafted < 100


@pytest.mark.parametrize("model_type", ["llama", HYBRID])
def test_a_model_that_drafts_for_itself_foresees_its_likeliest_tokens(converted, model_type):
    """Also after a rejection, a cut and a copy, which its own sequences must follow."""
    chance, file = np.random.default_rng(0), converted(model_type)
    context = context_of(file, 2, 1024, draft_model=file, longest_draft=4, shortest_draft=4)
    append(context, Piece(0, chance.integers(4, 390, 600).tolist(), 1))
    token, sequence, foreseen = 9, 0, 0
    for turn in range(90):
        likeliest = int(step(context, token, sequence).argmax())
        assert context.drafts(sequence).next in (likeliest, -1)
        foreseen += context.drafts(sequence).next == likeliest
        token = likeliest if chance.random() < 0.8 else int(chance.integers(4, 390))
        if turn == 30:
            context.truncate(0, 570)
        if turn == 60:
            context.copy(0, sequence := 1, 590)
    assert foreseen > 60


@pytest.mark.parametrize("model_type", [HYBRID, "glm4_moe", slow("qwen3_5_text"), slow("qwen3_next")])
def test_an_mtp_layer_drafts_what_transformers_does(with_mtp, model_type):
    (folder, file), chance = with_mtp(model_type), np.random.default_rng(0)
    options = {"threads": 2, "spec_type": "draft-mtp", "longest_draft": 3, "shortest_draft": 3}
    context = context_of(file, **F32_CACHE, **options)
    append(context, Piece(0, chance.integers(4, 390, 70).tolist(), 1))
    drafts = {}
    for turn in range(24):
        step(context, int(chance.integers(4, 390)))
        length, first = len(context.held[0]), context.drafts(0).next
        drafts[length] = whole_draft(context) if turn % 3 else [first]  # every third is rejected
    judge, ids = MtpJudge(folder), context.held[0]
    hidden = judge.hidden_states(ids)
    assert drafts == {length: judge.draft(ids[:length], hidden, len(draft) or 3) for length, draft in drafts.items()}
    assert len({token for draft in drafts.values() for token in draft}) > 15


def test_drafts_leave_a_recurrent_model_the_snapshots_of_its_prompt(converted):
    ids, reached = np.random.default_rng(0).integers(40, 46, 200).tolist(), []
    for options in ({}, NGRAMS | {"shortest_draft": 5}):
        context = context_of(converted(HYBRID), **options)
        append(context, Piece(0, ids[:100], 1))
        for token in ids[100:]:
            step(context, token)
        context.truncate(0, 95)
        reached.append(context.reused(0, 0))
    assert reached == [68, 68]


def test_a_draft_token_whose_logits_are_not_finite_fails_nothing(converted, tmp_path):
    file, drafter = converted("llama"), converted(HYBRID)
    stored = weights_of(file)["token_embd.weight"]
    table = np.where(
        np.arange(VOCAB)[:, None] == (poison := int(step(context_of(drafter), 9).argmax())), np.nan, stored
    )
    tensors = {"token_embd.weight": (table.astype(np.float32), Type.F32), "output.weight": (stored, Type.F32)}
    poisoned = rewrite(file, tmp_path / "poisoned.gguf", tensors=tensors)
    assert poison != 9
    got = step(context_of(poisoned, draft_model=drafter, shortest_draft=2), 9)
    assert np.array_equal(got, step(context_of(poisoned), 9))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spec_type": "ngram-simple,draft-eagle3"}, 'no drafts of the type "draft-eagle3". Give --spec-type'),
        ({"spec_type": ""}, 'no drafts of the type ""'),
        ({"spec_type": "draft-simple"}, "need a draft model. Give its GGUF file with -md"),
        ({"spec_type": "draft-mtp", "draft_model": "any.gguf"}, "Leave one of the two out"),
        ({"spec_type": "draft-mtp"}, "gguf: the engine runs no layer for multi-token prediction of its family"),
        ({"draft_model": "missing.gguf"}, "missing.gguf"),
        ({"longest_draft": 65}, "the longest draft"),
        ({"longest_draft": 3, "shortest_draft": 4}, "the shortest draft is 4; it must be from 0 to 3"),
    ],
)
def test_bad_options_are_refused(converted, options, words):
    with pytest.raises(ggsmith.Error, match=words):
        context_of(converted("llama"), **options)


def test_a_file_without_its_mtp_layer_or_with_a_part_of_it_is_refused_only_for_drafts(converted, with_mtp, tmp_path):
    with pytest.raises(ggsmith.Error, match="gguf: has no layer for multi-token prediction"):
        context_of(converted(HYBRID), spec_type="draft-mtp")
    partial = rewrite(with_mtp(HYBRID)[1], tmp_path / "m.gguf", tensors={"blk.4.nextn.hnorm.weight": None})
    with pytest.raises(ggsmith.Error, match=r"m\.gguf: tensor blk\.4\.nextn\.hnorm\.weight is missing"):
        context_of(partial, spec_type="draft-mtp")
    assert step(context_of(partial), 9).any()


def test_a_draft_model_with_another_tokenizer_is_refused(converted, tmp_path):
    tokens = list(metadata_of(file := converted("llama"))["tokenizer.ggml.tokens"])
    tokens[50:52] = tokens[51], tokens[50]
    other = rewrite(file, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    with pytest.raises(ggsmith.Error, match=r"other\.gguf: cannot draft for .* token 50 differs"):
        context_of(file, draft_model=other)
