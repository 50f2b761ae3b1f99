"""The flags that no other test of the server needs, and the commands of its two pages in docs/."""

import re
import shlex
import signal
import socket
from pathlib import Path

import pytest
import torch

import ggsmith
from tests.support.commands import CHECKOUT, GGSMITH, assert_refused, output_of, run
from tests.support.files import rewrite
from tests.support.hub_caches import cache_repository
from tests.support.servers import COMPLETIONS, serving, user
from tests.support.vision import picture


def example_in(page, language):
    return re.search(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)[1]


def offline_hub(folder, repository, source):
    """The environment of a hub cache that holds a tiny checkpoint under this id."""
    cache_repository(folder / "hub", repository, main=source)
    return {"HF_HUB_CACHE": folder / "hub", "HF_HUB_OFFLINE": 1, "GGSMITH_CACHE": folder / "converted"}


def test_the_python_example_gets_a_reply_under_the_files_name(quick):
    exec(example_in("serving.md", "python").replace("8080", str(quick.port)), names := {})
    assert names["reply"].choices[0].message.role == "assistant" and names["reply"].model == "q4_k_m.gguf"
    names["client"].close()


def test_the_address_the_key_the_threads_and_the_caches_types(tiny_as):
    def threads_of(server):
        return len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))

    def logprob_with(keys, values):
        logits = ggsmith.Model(tiny_as("f32"), cache_type_k=keys, cache_type_v=values).eval(ids)[-1]
        return float(torch.tensor(logits).log_softmax(-1).max())

    ids = list(range(10, 40))
    with socket.create_server(("127.0.0.2", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.2", "--port", port, "-t", 3, "-ctk", "q8_0", "-ctv", "f32", "-a", "mine"]
    with (
        serving("-m", tiny_as("f32"), *flags, env={"GGSMITH_API_KEY": "none"}) as server,
        serving("-m", tiny_as("f32")) as usual,
    ):
        assert server.logged(f"serving mine at http://127.0.0.2:{port}/v1")
        assert threads_of(server) == threads_of(usual) + 2
        assert server.refusal(COMPLETIONS, {}, headers={})[0] == 401
        (got,) = server.complete(ids, max_tokens=1, logprobs=0).choices[0].logprobs.token_logprobs
        errors = [abs(got - logprob_with(*types)) for types in (("q8_0", "f32"), ("q8_0", "f16"), ("f16", "f32"))]
        assert errors[0] < 1e-6 < min(errors[1:])
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == -signal.SIGINT


@pytest.mark.slow
def test_the_slots_share_the_default_context(tiny_as, tmp_path):
    file = rewrite(tiny_as("f16"), tmp_path / "m.gguf", {"llama.context_length": 100_000})
    for slots, length in ((4, 8192), (32, 2048)):
        with serving("-m", file, "-np", slots) as server:
            assert server.client.models.retrieve("m.gguf").context_length == length


@pytest.mark.slow
def test_each_gpu_flag_demands_its_device(tiny_as):
    for demand in (["-dev", "CUDA77"], ["-ot", "ffn=CUDA77"]):
        assert_refused(run(*GGSMITH, "serve", "-m", tiny_as("f16"), "--port", 0, *demand), "CUDA77")
    assert_refused(run(*GGSMITH, "serve", "-m", tiny_as("f16"), "--port", 0, "-ngl", 1), "GPU")
    with serving("-m", tiny_as("f16"), "-ngl", 1, "-dev", "CPU") as server:
        assert server.logged("on CPU)")


@pytest.mark.slow
def test_a_hub_model_is_served_with_its_projector(vision_model, tmp_path):
    made, asking = vision_model("smolvlm"), user(picture(60, 40), "What is it?")
    with (
        serving("-hf", "owner/model:f16", env=offline_hub(tmp_path, "owner/model", made.folder)) as server,
        serving("-m", made.text) as local,
    ):
        reply = server.chat(asking, max_tokens=5)
        assert (reply.model, reply.choices[0].message.content) == ("owner/model:f16", local.say(asking, max_tokens=5))


@pytest.mark.slow
def test_the_vision_example_converts_and_sees_its_picture(vision_model, tmp_path):
    env = offline_hub(tmp_path, "HuggingFaceTB/SmolVLM-256M-Instruct", vision_model("smolvlm").folder)
    picture(60, 40).save(tmp_path / "cat.jpg")
    converting, running = (shlex.split(line, comments=True)[1:] for line in example_in("vision.md", "sh").splitlines())
    output_of(*GGSMITH, *converting, env=env, cwd=tmp_path)
    printed = output_of(*GGSMITH, *running, "--temp", 0, "-n", 8, cwd=tmp_path, encoding=None, errors=None)
    model = ggsmith.Model(tmp_path / "smolvlm.gguf", mmproj=tmp_path / "mmproj-smolvlm.gguf")
    parts = [{"type": "image", "image": tmp_path / "cat.jpg"}, {"type": "text", "text": running[-1]}]
    prompt = model.chat_prompt([{"role": "user", "content": parts}])
    assert printed.decode() == model.generate(prompt, max_tokens=8, sampling=ggsmith.Sampling(temperature=0)) + "\n"


@pytest.mark.slow
def test_surgery_takes_a_revision_and_replaces_its_files_only_by_force(vision_model, tmp_path):
    made = vision_model("llava-clip")
    env = offline_hub(tmp_path, "owner/model", made.folder)
    refs = env["HF_HUB_CACHE"] / "models--owner--model/refs"
    (refs / "main").rename(refs / "v1")
    (tmp_path / "parts").mkdir()
    (projector := tmp_path / "parts/llava.projector").write_text("old")
    command = [*GGSMITH, "surgery", "owner/model", "-o", projector.parent, "--revision", "v1"]
    assert_refused(run(*command, env=env), "--force")
    output_of(*command, "--force", env=env)
    want = made.source.model.model.multi_modal_projector.linear_1.weight
    assert any(torch.equal(tensor, want) for tensor in torch.load(projector, weights_only=True).values())
