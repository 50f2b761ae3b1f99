"""Recurrent layers: a token's result does not depend on its batch, and a chat's next turn reuses the state."""

import shutil

import numpy as np
import pytest

import ggsmith
from ggsmith._generate.context import Context, Piece
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE, VOCAB, edit_json
from tests.support.marks import slow
from tests.support.servers import assistant, serving, user

# As in Qwen3.5's, a prompt opens the reply's reasoning, and only the replies after the user's last message keep theirs.
TEMPLATE = """
{%- set last = namespace(query=0) %}
{%- for m in messages %}
    {%- if m.role == "user" and "<tool_response>" not in m.content %}{% set last.query = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {{- "<|turn|>" + m.role + "\\n" }}
    {%- if m.role == "assistant" and loop.index > last.query %}{{ "<think>\\n" + m.content }}
    {%- else %}{{ m.content.split("</think>")[-1] }}{% endif %}
    {{- "<|end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|turn|>assistant\\n<think>\\n" }}{% endif %}"""
OPENING = "\n<|turn|>assistant\n<think>\n"
REASONED = assistant("The keeper counts storms.</think>She counted 1,204.")


@pytest.fixture(scope="module")
def hybrid(family, tmp_path_factory):
    """Quantized, so that its products have the same bits in any batch."""
    folder = shutil.copytree(family("qwen3_5_moe_text"), tmp_path_factory.mktemp("hybrid") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return ggsmith.convert(folder, folder.parent, type="q8_0")


def logits_of(context, pieces):
    logits = np.empty((sum(piece.wanted for piece in pieces), VOCAB), np.float32)
    context.append(pieces, logits)
    return logits


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", slow("nemotron_h"), slow("lfm2_moe")])
def test_a_token_has_the_same_bits_in_any_batch_and_after_any_cut(family, tmp_path, model_type):
    hybrid = ggsmith.convert(family(model_type), tmp_path, type="q8_0")
    ids, others = np.random.default_rng(0).integers(4, 390, (2, 600)).tolist()
    context = LoadedModel(hybrid, context=1024, threads=3).new_context(sequences=3)
    whole = logits_of(context, [Piece(0, ids, len(ids))])
    start = 0
    for count in (1, 1, 3, 70, 1, 33, 491):
        own = Piece(1, ids[start : start + count], count)
        got = logits_of(context, [Piece(2, others[start : start + count], 0), own])
        assert (got == whole[start : start + count]).all()
        start += count
    for length in (599, 590, 300, 1):
        context.copy(1, 2, length)
        assert (logits_of(context, [Piece(2, ids[length : length + 1], 1)]) == whole[length]).all()


def test_a_models_next_turn_computes_from_the_end_of_the_last_message(hybrid, monkeypatch):
    reused, append = [], Context.append

    def noting(context, pieces, logits):
        reused.append(context.reused(0, len(pieces[0].ids)))
        append(context, pieces, logits)

    monkeypatch.setattr(Context, "append", noting)
    model, greedy = ggsmith.Model(hybrid), {"max_tokens": 12, "sampling": ggsmith.Sampling(temperature=0)}
    messages, expected = [user("Hi")], 0
    for question in (PROSE, "Why?", "And then?"):
        prompt = model.chat_prompt(messages)
        want = ggsmith.Model(hybrid).generate(prompt, **greedy)
        reused.clear()
        assert (model.generate(prompt, **greedy), reused[0]) == (want, expected)
        messages += [REASONED, user(question)]
        expected = len(prompt) - len(model.tokenize(OPENING, add_special=False))


@pytest.mark.slow
def test_the_servers_next_turn_is_cached_up_to_the_end_of_the_last_message(hybrid):
    model = ggsmith.Model(hybrid)
    opening = len(model.tokenize(OPENING, add_special=False))
    letters = {"max_tokens": 80, "extra_body": {"grammar": 'root ::= "~"{70}'}}  # which tokenize as they were drawn
    with serving("-m", hybrid, "-c", 1024) as server:

        def ask(messages):
            reply = server.chat(*messages, logprobs=True, **letters)
            cached = reply.usage.prompt_tokens_details.cached_tokens
            return reply.usage.prompt_tokens, cached, assistant(reply.choices[0].message.content), reply.choices[0]

        messages, first_length = [user("Hi")], opening
        for question in ("Why?", "And then?"):
            length, cached, reply, _ = ask(messages)
            assert cached == first_length - opening
            first_length = length
            for _ in range(2):  # the replies that call tools keep their reasoning, until the next question
                messages += [reply, user("<tool_response>calm")]
                before, (length, cached, reply, _) = length, ask(messages)
                assert cached > before
            messages += [reply, user(question)]
        *_, last = ask(messages)
    with serving("-m", hybrid, "-c", 1024) as server:
        assert ask(messages)[-1] == last
