"""Answers from stock llama.cpp's server.

Its other programs print their results from a thread, and exit without waiting for it. On a busy machine their output is
then cut short, or garbled where the exit flushes it a second time. A reply over a socket is always whole.
"""

import base64
import contextlib
import http.client
import io
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from .judges import stock_tool


@contextlib.contextmanager
def stock_server(*flags):
    """Gives a function from a route, and for a POST its body, to the reply."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        address = f"{folder}/server.sock"
        command = [stock_tool("llama-server"), *flags, "--host", address, "-np", 1, "-fa", "off", "--no-warmup"]
        command += ["--no-webui", "--chat-template", "chatml", "--no-jinja"]
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

        def call(route, body=None):
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(address)
                connection.request("POST" if body else "GET", route, body and json.dumps(body))
                return json.load(connection.getresponse())

        def ready():
            assert server.poll() is None, Path(log.name).read_text()
            with contextlib.suppress(OSError):
                return call("/health").get("status") == "ok"

        try:
            while not ready():
                time.sleep(0.02)
            yield call
        finally:
            server.kill()
            server.wait()


def stock_greedy_reply(prompt, max_tokens, *flags):
    with stock_server(*flags, "-c", 256, "-t", 1) as call:
        return call("/completion", {"prompt": prompt, "n_predict": max_tokens, "temperature": 0})["content"].strip()


@contextlib.contextmanager
def stock_vision_model(text, mmproj):
    """Gives a function from a prompt and pictures to the next token's log probabilities."""
    with stock_server("-m", text, "--mmproj", mmproj, "-c", 2048) as call:
        marker = call("/props")["media_marker"]

        def next_token(prompt, pictures):
            files = [io.BytesIO() for _ in pictures]
            for file, picture in zip(files, pictures, strict=True):
                picture.save(file, "PNG")
            data = [base64.b64encode(file.getvalue()).decode() for file in files]
            given = {"prompt_string": prompt.replace("<__media__>", marker), "multimodal_data": data}
            answer = call(
                "/completion",
                {
                    "prompt": given,
                    "n_predict": 1,
                    "n_probs": 1 << 20,
                    "cache_prompt": False,
                    "temperature": 0,
                    "grammar": "root ::= [a-z]",
                },
            )
            found = answer["completion_probabilities"][0]["top_logprobs"]
            return np.array([each["logprob"] for each in sorted(found, key=lambda each: each["id"])])

        yield next_token
