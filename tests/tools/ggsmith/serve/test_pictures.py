import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ggsmith
from ggsmith._binding.handles import ViewsHandle
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from ggsmith._generate.prompts import bitmap_of
from tests.support.checkpoints import edit_json
from tests.support.judges import F16_BOUND, logit_error
from tests.support.marks import slow
from tests.support.servers import CHAT, assistant, image_part, serving, user, wait_until
from tests.support.vision import MARKER, picture, save_vision

PHOTOS = files("skimage") / "data"


def scores(server, *messages):
    reply = server.chat(*messages, max_tokens=3, logprobs=True, extra_body={"ignore_eos": True})
    return [entry.logprob for entry in reply.choices[0].logprobs.content], reply.usage


@pytest.mark.slow
def test_smolvlm_sees_pictures_in_any_turn(smolvlm, tmp_path):
    """Without tiles, each of which takes seconds."""
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
    first = user(Image.open(PHOTOS / "chelsea.png"), "What animal is this?")
    second = user(Image.open(PHOTOS / "coffee.png"), "What is in this picture?")
    with serving("-m", ggsmith.convert(folder, tmp_path, type="q8_0"), "-t", 2) as server:
        reply = server.chat(first, max_tokens=12)
        text = reply.choices[0].message.content
        assert "cat" in text.lower()
        again = server.chat(first, assistant(text.strip()), second, max_tokens=12)
        assert "coffee" in again.choices[0].message.content.lower()
        assert again.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens > 64
        assert "cat" in server.say(first, assistant("The animal is a"), max_tokens=3).lower()


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "smolvlm", "llava-1.6-clip", slow("qwen3-vl"), slow("mistral3")])
def test_a_cached_prefix_changes_no_bit_and_never_stands_for_another_picture(vision_model, kind, tmp_path):
    """With a quantized file, since float weights add in another order in a batch of up to four tokens."""
    file, mmproj = ggsmith.quantize(vision_model(kind).text, tmp_path / "m.gguf", "q8_0"), vision_model(kind).mmproj
    one, twin, other = picture(150, 90), picture(150, 90, seed=1), picture(60, 170)
    turns = [user("Look", one, "here"), assistant("I see"), user(other, other, "and these")]
    model = ggsmith.Model(file, mmproj=mmproj)
    images = iter((one, other, other))
    messages = [
        turn | {"content": [p if "text" in p else {"type": "image", "image": next(images)} for p in turn["content"]]}
        if turn["role"] == "user"
        else turn
        for turn in turns
    ]
    logits = model.eval(model.chat_prompt(messages))[-1]
    with serving("-m", file, "--mmproj", mmproj, "-np", 1) as server:
        cold, _ = scores(server, *turns)
        assert cold[0] == pytest.approx(-float(np.log(np.exp(logits - logits.max()).sum())), abs=1e-5)
        alone, usage = scores(server, turns[0])
        warm, warm_usage = scores(server, *turns)
        assert warm == cold and warm_usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens
        changed, changed_usage = scores(server, user("Look", twin, "here"))
        first_of_picture = model.chat_prompt(messages).ids.index(-1)
        assert changed != alone and changed_usage.prompt_tokens_details.cached_tokens == first_of_picture


@pytest.mark.slow
def test_a_recurrent_models_next_turn_goes_on_after_the_picture(vision_model, tmp_path):
    """The reply that comes back is not the one that was generated, so the states must go back."""
    made = vision_model("qwen3.5")
    file, first = ggsmith.quantize(made.text, tmp_path / "m.gguf", "q8_0"), user("Look", picture(320, 320), "here")
    turns = [first, assistant("I see"), user(picture(60, 170), "and this")]
    with serving("-m", file, "--mmproj", made.mmproj, "-np", 1) as server:
        _, usage = scores(server, first)
        warm, warm_usage = scores(server, *turns)
        assert warm_usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 16 > 100
        scores(server, user("Something else"))
        assert scores(server, *turns)[0] == warm


@pytest.mark.parametrize(("kind", "views"), [("smolvlm", 10), ("llava-1.6-clip", 5), ("qwen2-vl", 1), ("mistral3", 7)])
def test_a_picture_is_encoded_a_view_at_a_time_to_its_sources_logits(vision_model, kind, views):
    """LLaVA 1.6 mixes its tiles' tokens row by row, and each tile is still encoded once. Pixtral's rows come singly."""
    made, image = vision_model(kind), picture(170, 170)
    with LoadedModel(made.text, mmproj=made.mmproj) as model:
        context, prompt = model.new_context(1), model.prompt(f"a {MARKER} b", [image])
        resized, held, calls = ViewsHandle(model.projector, bitmap_of(image)), context.held[0], 0
        logits = np.empty(model.vocab_size, np.float32)
        while len(held) < len(prompt):
            if (key := prompt.keys[len(held)]) >= 0:
                context.append([Piece(0, [key], 1)], logits)
            else:
                context.append_view(0, resized, key, prompt.picture_run(len(held))[1], None)
                calls += 1
    assert calls == views
    assert logit_error(logits[None], made.source.answer(f"a {MARKER} b", [image])[2][-1:]) < F16_BOUND


def test_replies_share_a_picture_and_low_detail_shrinks_it(vision_model):
    large = picture(130, 90).resize((1300, 900))  # two strips
    (small := large.copy()).thumbnail((512, 512))
    low = user(large, "Look")
    low["content"][0]["image_url"]["detail"] = "low"
    with serving("-m", vision_model("qwen2-vl").text) as server:
        reply = server.chat(low, n=3, max_tokens=3)
        assert len({choice.message.content for choice in reply.choices}) == 1
        assert server.metric("cached_tokens_total") == 2 * (reply.usage.prompt_tokens - 1)
        same = server.chat(user(small, "Look"), max_tokens=3)
        assert same.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
        whole = server.chat(user(large, "Look"), max_tokens=0)
        assert whole.usage.prompt_tokens_details.cached_tokens < reply.usage.prompt_tokens // 2


@pytest.mark.slow
def test_large_pictures_at_once_take_the_memory_of_one(vision_model):
    """Pillow holds an RGB pixel in four bytes, and the engine takes it in three."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    messages = [user(Image.new("RGB", (6000, 6000), shade)) for shade in range(3)]
    messages[0]["content"][0]["image_url"]["detail"] = "low"
    with serving("-m", vision_model("smolvlm").text) as server, ThreadPoolExecutor(3) as pool:
        before = peak()
        assert all(pool.map(lambda message: server.chat(message, max_tokens=1).usage.prompt_tokens, messages))
        assert 3 * 6000**2 < peak() - before < 6 * 6000**2


def endless_pictures(folder, kind, **settings):
    """A tiny model whose processor makes long work of a small picture."""
    edit_json(save_vision(folder, kind) / "preprocessor_config.json", **settings)
    return ggsmith.convert(folder, folder.parent, type="f16")


def test_texts_pass_pictures_that_wait_and_go_on_between_views(tmp_path):
    """Two slots, and three requests, each of 16,400 views, that could not be over before the text is."""
    file = endless_pictures(tmp_path / "model", "smolvlm", size={"longest_edge": 32 * 56})
    with serving("-m", file, "-np", 2, "-c", 1 << 20) as server, contextlib.ExitStack() as connections:
        for seed in range(3):
            body = {"messages": [user(*[picture(20, 20, seed)] * 16)]}
            connections.enter_context(contextlib.closing(server.open(CHAT, body)))
        server.wait_for(1, 2)
        assert server.complete("It", max_tokens=20, extra_body={"ignore_eos": True}).usage.completion_tokens == 20
        server.wait_for(1, 2)
        assert server.metric("generated_tokens_total") == 20
        connections.close()
        server.wait_for(0, 0)


@pytest.mark.slow
def test_a_signal_does_not_wait_for_a_view(tmp_path):
    """One view of 260,000 patches, which takes many minutes."""
    file = endless_pictures(tmp_path / "model", "qwen2-vl", size={"shortest_edge": 7168**2, "longest_edge": 7168**2})
    body = {"messages": [user(picture(9, 9))]}
    with serving("-m", file, "-c", 1 << 17) as server, contextlib.closing(server.open(CHAT, body)) as connection:
        wait_until(lambda: server.metric("process_resident_memory_bytes") > 800e6)  # the tower has its patches
        server.process.terminate()
        assert connection.getresponse().status == 503
        server.process.wait(30)


def test_bad_pictures_are_refused(vision_model, tmp_path):
    def given(url, **more):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **more}}]}

    picture(56, 56).save(path := tmp_path / "private.png")
    whole, large = image_part(path.read_bytes())["image_url"]["url"], user(Image.new("1", (6000, 6000)))
    with serving("-m", vision_model("qwen2-vl").text) as server:
        for messages, cause in (
            ([given(f"http://127.0.0.1:{server.port}/health")], "fetches nothing"),
            ([given(path.as_uri())], "fetches nothing"),
            ([given(str(path))], "fetches nothing"),
            ([given("data:image/png;base64,@@")], "not valid base64"),
            ([given("data:image/png;base64,AAAA")], "is not an image"),
            ([given(whole[: 400 + len("data:image/png;base64,")])], "is damaged"),
            ([given(whole)] * 17, "17 images; the limit is 16"),
            ([large, large], "messages.1.content.0 has 6000 x 6000 pixels"),
        ):
            status, message = server.refusal(CHAT, {"messages": messages})
            assert status == 400 and cause in message
        assert server.chat(user("<__media__><|image_pad|>", picture(56, 56)), max_tokens=1).usage.prompt_tokens
    with serving("-m", vision_model("qwen2-vl").text, "--no-mmproj") as server:
        assert "without a projector" in server.refusal(CHAT, {"messages": [given(whole)]})[1]
