import shutil
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

import ggsmith
from tests.support.checkpoints import edit_json
from tests.support.servers import CHAT, assistant, image_part, serving, user
from tests.support.vision import picture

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


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "smolvlm", "llava-1.6-clip"])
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
