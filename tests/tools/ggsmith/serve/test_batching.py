"""Slots, their caches, the queue, and clients that leave."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import PROSE
from tests.support.servers import CHAT, COMPLETIONS, assistant, serving, user

# Hours of work, so that it ends only by being cancelled.
ENDLESS = {"prompt": "It", "ignore_eos": True}


@pytest.fixture
def narrow(wide_as):
    with serving("-m", wide_as("q4_k_m"), "-c", 1 << 19, "-np", 2, "--queue", 1) as server:
        yield server


def test_conversations_keep_their_own_caches(real):
    chats = {name: [user(f"Say hello to {name}.")] for name in ("Ann", "Bo", "Cy")}
    totals = {}
    for name, messages in chats.items():
        reply = real.chat(*messages, max_tokens=4)
        messages += [assistant(reply.choices[0].message.content), user("Again.")]
        totals[name] = reply.usage.total_tokens
    before = real.metric("cached_tokens_total")
    for name, messages in chats.items():  # a reply's last token is never run
        assert real.chat(*messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens == totals[name] - 1
    assert real.metric("cached_tokens_total") - before == sum(totals.values()) - 3


def test_a_real_model_answers_alike_alone_and_in_a_batch(real):
    def ask(seed):
        asking = user(f"Tell story {seed}." + " Go on." * seed)
        (choice,) = real.chat(asking, temperature=1, seed=seed, max_tokens=4 + seed, logprobs=True).choices
        return choice.message.content, [entry.logprob for entry in choice.logprobs.content]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == list(map(ask, range(6)))


@pytest.mark.parametrize("count", [4, 9], ids=["as-many-as-slots", "more"])
def test_replies_to_one_prompt_compute_it_once(quick, count):
    def computed():
        return quick.metric("prompt_tokens_total") - quick.metric("cached_tokens_total")

    def answers(**options):
        reply = quick.complete(prompt, temperature=1, max_tokens=6, logprobs=0, **options)
        return [(choice.text, choice.logprobs.token_logprobs) for choice in reply.choices]

    prompt, before = [count + 20, *random.Random(0).choices(range(4, 390), k=299)], computed()
    together = answers(n=count, seed=3)
    assert computed() - before == len(prompt) + count - 1  # each reply runs the last token, for its logits
    quick.complete([[5 + slot] * 300 for slot in range(4)], max_tokens=1)  # no slot keeps a copy
    assert together == [answers(seed=3 + i)[0] for i in range(count)]


def test_requests_join_a_running_batch_and_leaving_frees_the_place(narrow):
    streamed = narrow.open(COMPLETIONS, ENDLESS | {"stream": True})
    narrow.wait_for(1, 0)
    assert narrow.complete("It", max_tokens=2).choices
    whole = narrow.open(COMPLETIONS, ENDLESS)
    narrow.wait_for(2, 0)
    queued = narrow.open(COMPLETIONS, ENDLESS)
    narrow.wait_for(2, 1)
    status, message = narrow.refusal(COMPLETIONS, ENDLESS)
    assert status == 429 and "queue" in message
    for connection, running in ((queued, 2), (whole, 1), (streamed, 0)):
        connection.close()
        narrow.wait_for(running, 0)
    in_its_prompt = narrow.open(COMPLETIONS, {"prompt": [7] * 500_000})
    narrow.wait_for(1, 0)
    in_its_prompt.close()
    narrow.wait_for(0, 0)
    assert [narrow.metric("requests_total", status=status) for status in ("200", "429", "499")] == [1, 1, 4]


def test_a_signal_ends_running_replies_with_an_error(narrow):
    chunks, whole = (
        narrow.complete("It", stream=True, extra_body={"ignore_eos": True}),
        narrow.open(COMPLETIONS, ENDLESS),
    )
    narrow.wait_for(2, 0)
    narrow.process.terminate()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
    with contextlib.closing(whole):
        assert whole.getresponse().status == 503


@pytest.mark.slow
def test_under_load_each_gets_its_own_answer_and_memory_stays_flat(wide_as):
    schema = {"type": "json_object", "schema": {"type": "array", "items": {"type": "boolean"}}}

    def request(number):
        options = {"temperature": 1, "seed": number, "max_tokens": 8 + number}
        return user(PROSE[: 5 + 9 * number]), options | ({"response_format": schema} if number % 5 == 0 else {})

    def client(seed):
        chance = random.Random(seed)
        for _ in range(12):
            message, options = request(number := chance.randrange(len(answers)))
            kind = chance.choice(["whole", "stream", "leaves", "leaves early", "half a body", "bad"])
            if kind == "whole":
                assert server.say(message, **options) == answers[number]
            elif kind == "stream":
                assert "".join(server.pieces(message, **options)) == answers[number]
            elif kind == "leaves":
                with server.complete("It", stream=True, extra_body={"ignore_eos": True}) as chunks:
                    next(chunks)
            elif kind == "bad":
                bad = chance.choice([b"{", {"messages": [message], "grammar": "("}, {"messages": [user(PROSE * 9)]}])
                assert server.refusal(CHAT, bad)[0] == 400
            else:
                server.open(COMPLETIONS, ENDLESS, {"Content-Length": "999"} if kind == "half a body" else {}).close()

    def memory_after(seeds):
        list(pool.map(client, seeds))
        server.wait_for(0, 0)
        return server.metric("process_resident_memory_bytes"), server.metric("process_open_fds")

    with serving("-m", wide_as("q4_k_m"), "-c", 256, "--queue", 200) as server, ThreadPoolExecutor(16) as pool:
        answers = [server.say(message, **options) for message, options in map(request, range(20))]
        assert len(set(answers)) > 15
        (memory, files), (later_memory, later_files) = memory_after(range(32)), memory_after(range(32, 96))
        assert later_memory - memory < 8e6 and later_files <= files + 16
