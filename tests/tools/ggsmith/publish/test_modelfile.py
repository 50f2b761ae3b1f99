"""With our Modelfile, Ollama's prompts are those that transformers renders. It runs on loopback."""

import base64
import contextlib
import http.client
import io
import json
import logging
import os
import socket
import subprocess
import time

import pytest
import transformers

import ggsmith
from tests.support.checkpoints import edit_json
from tests.support.commands import find_tool, output_of
from tests.support.vision import picture

TURNS = "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
SYSTEM = "{{ messages[0].content if messages[0].role == 'system' else 'Keep the light.' }}"
TEMPLATES = {
    "a default system message and the date": f"{{{{ strftime_now('%d %b %Y') }}}}: {SYSTEM}<|end|>{TURNS}{OPENING}",
    "a switch for thinking": f"{SYSTEM}{TURNS}{OPENING}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
    "{% if not add_generation_prompt %}<think>{{ messages[-1].reasoning_content }}</think>{% endif %}",
    "text that looks like code": f"""{{{{ '{{{{ .System }}}}\"\"\"\\nFROM /x «\\\\»' }}}}{SYSTEM}{TURNS}{OPENING}""",
}
QUESTION, REPLY = {"role": "user", "content": "{{ . }} Ships?"}, {"role": "assistant", "content": "None."}
CHATS = [
    [QUESTION],
    [QUESTION, REPLY, QUESTION],
    [{"role": "system", "content": "Be brief."}, QUESTION, REPLY, QUESTION],
]


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program = find_tool("ollama", os.environ.get("OLLAMA_BIN"))
        self.env = {"HOME": str(home), "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}
        self.env |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_CONTEXT_LENGTH": "1024"}

    def call(self, route, **body):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request("POST" if body else "GET", f"/api/{route}", json.dumps(body) if body else None)
            answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer

    def is_up(self):
        with contextlib.suppress(ConnectionError):
            return self.call("version")

    def create(self, folder):
        output_of(self.program, "create", "mine", "-f", folder / "Modelfile", env=self.env)

    def chat(self, messages, tokens=1, **fields):
        options = {"num_predict": tokens, "temperature": 0, "num_thread": 1}
        return self.call("chat", model="mine", messages=messages, stream=False, options=options, **fields)

    def prompt(self, messages, **fields):
        return self.chat(messages, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def running_ollama(home):
    ollama = Ollama(home)
    with (home / "log").open("w") as log:
        server = subprocess.Popen([ollama.program, "serve"], env=os.environ | ollama.env, stdout=log, stderr=log)
    try:
        while not ollama.is_up():
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.05)
        yield ollama
    finally:
        server.terminate()  # so that it ends its runners
        server.wait()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def with_template(checkpoint, template):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    return ggsmith.convert(checkpoint, checkpoint.parent / "out", type="f16", extras="modelfile").parent


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_keeps_the_format_the_stops_and_the_sampling(ollama, checkpoint, name):
    edit_json(checkpoint / "generation_config.json", temperature=0.25, top_k=7)
    ollama.create(with_template(checkpoint, TEMPLATES[name]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for chat in CHATS:
        for thinks in (True, False) if "thinking" in name else (False,):
            wanted = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
            )
            assert ollama.prompt(chat, think=thinks) == wanted
    assert ollama.chat(chat, think=False)["prompt_eval_count"] == len(
        tokenizer.encode(wanted, add_special_tokens=False)
    )
    parameters = sorted(map(str.split, ollama.call("show", model="mine")["parameters"].splitlines()))
    assert parameters == [["stop", '"<|end|>"'], ["temperature", "0.25"], ["top_k", "7"]]


@pytest.mark.slow
def test_ollama_keeps_the_projector(ollama, vision_model, tmp_path):
    ggsmith.convert(vision_model("llava-clip").folder, tmp_path, type="f16,q8_0", extras="modelfile")
    ollama.create(tmp_path)
    picture(60, 40).save(file := io.BytesIO(), "PNG")
    with_picture = QUESTION | {"images": [base64.b64encode(file.getvalue()).decode()]}
    assert "vision" in ollama.call("show", model="mine")["capabilities"]
    assert ollama.chat([with_picture])["prompt_eval_count"] > ollama.chat([QUESTION])["prompt_eval_count"] + 3


def test_a_checkpoints_text_adds_no_line_to_a_modelfile(checkpoint):
    text = (with_template(checkpoint, TEMPLATES["text that looks like code"]) / "Modelfile").read_text()
    before, template, after = text.split('"""')
    assert (before, after) == ('FROM "./model-f16.gguf"\nTEMPLATE ', '\nPARAMETER stop "<|end|>"\n')
    assert "FROM /x" in template


def test_a_template_that_is_more_than_a_format_is_left_out_with_a_warning(checkpoint, caplog):
    with caplog.at_level(logging.WARNING):
        folder = with_template(checkpoint, "{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}")
    text = (folder / "Modelfile").read_text()
    assert "\nTEMPLATE" not in text and all("there is no TEMPLATE" in each for each in (text, caplog.text))
