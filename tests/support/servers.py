"""A real `ggsmith serve` on a free loopback port."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from .commands import GGSMITH

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def user(*parts):
    """A message of one text, or of several texts and Pillow images."""
    listed = [{"type": "text", "text": part} if isinstance(part, str) else image_part(part) for part in parts]
    return {"role": "user", "content": parts[0] if len(parts) == 1 and isinstance(parts[0], str) else listed}


def assistant(text):
    return {"role": "assistant", "content": text}


def image_part(image):
    if not isinstance(image, bytes):
        image.save(file := io.BytesIO(), "PNG")
        image = file.getvalue()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"}}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return result


def logged(log, words):
    """The log's lines that hold these words. It waits for one."""
    return wait_until(lambda: [line for line in log.read_text().split("\n") if words in line])


class Server:
    def __init__(self, process, port, key, log, host="127.0.0.1"):
        self._log, self._host = log, host
        self.process, self.port, self._headers = process, port, {"Authorization": f"Bearer {key}"}
        self.client = openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key=key, max_retries=0, timeout=300)

    def logged(self, words):
        return logged(self._log, words)

    def wait_for(self, running, waiting):
        wait_until(lambda: (self.metric("replies_running"), self.metric("replies_waiting")) == (running, waiting))

    def chat(self, *messages, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)

    def say(self, *messages, **options):
        return self.chat(*messages, **options).choices[0].message.content

    def pieces(self, *messages, **options):
        return [chunk.choices[0].delta.content for chunk in self.chat(*messages, stream=True, **options)]

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | options)

    def connect(self):
        return http.client.HTTPConnection(self._host, self.port, timeout=300)

    def open(self, route, body=None, headers=None):
        """Sends a request, and returns its connection."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", route, data, self._headers if headers is None else headers
        )
        return connection

    def call(self, route, body=None, headers=None):
        with contextlib.closing(self.open(route, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answer(self, route, body=None):
        status, text = self.call(route, body)
        assert status == 200, text
        return json.loads(text)

    def refusal(self, route, body=None, headers=None):
        """The status and the message of an error, which must have OpenAI's shape."""
        status, text = self.call(route, body, headers)
        error = json.loads(text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return status, error["message"]

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples)
        return sum(s.value for s in samples if s.name.removeprefix("ggsmith_") == name and s.labels == labels)


@contextlib.contextmanager
def listening(words, env=None, **options):
    """A server's process, its host and port, and its log. It must log no traceback, and end when it is told to."""
    with tempfile.NamedTemporaryFile() as file:
        environment, log = os.environ | {name: str(value) for name, value in (env or {}).items()}, Path(file.name)
        process = subprocess.Popen(list(map(str, words)), stderr=file, env=environment, **options)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"(127\.[\d.]+):(\d+)\D", log.read_text())

        try:
            yield process, *wait_until(address).groups(), log
            process.terminate()
            process.wait(60)
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in log.read_text()


@contextlib.contextmanager
def serving(*flags, key=None, env=None):
    words = [*GGSMITH, "serve", "--port", 0, "-t", 1, *flags, *(["--api-key", key] if key else [])]
    with listening(words, env) as (process, host, port, log):
        server = Server(process, int(port), key or "none", log, host)
        with server.client:
            yield server
