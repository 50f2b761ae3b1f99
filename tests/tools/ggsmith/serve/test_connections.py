"""Web pages, uploads that do not end, and clients that do not read."""

import contextlib
import http.client
import json
import re
import resource
import socket
import subprocess

import pytest

from tests.support.commands import GGSMITH
from tests.support.servers import CHAT, COMPLETIONS, Server, serving, wait_until

HELLO = {"prompt": "It", "max_tokens": 1}
ENDLESS = {"prompt": "It", "ignore_eos": True, "stream": True, "logprobs": 20}


@pytest.fixture(scope="module")
def guarded(tiny_as):
    origins = ["--allow-origin", "https://App.example:443/", "--allow-origin", "tauri://app"]
    flags = ["-c", 1 << 19, "-np", 1, "--queue", 1, "--send-timeout", 1, *origins]
    with serving("-m", tiny_as("f16"), *flags, key="secret") as server:
        yield server


def as_page(server, origin, key="secret"):
    """What a browser lets the page see: the status of its request, or None."""
    question = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-sdk"}
    with contextlib.closing(server.connect()) as connection:
        connection.request("OPTIONS", COMPLETIONS, None, {"Origin": origin} | question)
        (preflight := connection.getresponse()).read()
        connection.request("POST", COMPLETIONS, json.dumps(HELLO), {"Origin": origin, "Authorization": f"Bearer {key}"})
        response = connection.getresponse()
    allowed = [each.getheader("Access-Control-Allow-Origin") == origin for each in (preflight, response)]
    assert allowed == [preflight.status == 200] * 2
    assert preflight.getheader("Access-Control-Allow-Headers") == "authorization,x-sdk"
    return response.status if all(allowed) else None


def test_pages_on_this_machine_and_listed_ones_may_call(guarded):
    for origin in (
        "http://localhost:5173",
        "https://localhost",
        "http://app.localhost:3000",
        "http://127.0.0.1:8000",
        "http://[::1]:8000",
        "https://app.example",
        "tauri://app",
    ):
        assert (as_page(guarded, origin), as_page(guarded, origin, key="wrong")) == (200, 401)
    for origin in ("http://app.example", "http://localhost.example", "http://127.0.0.1.example", "null"):
        assert as_page(guarded, origin) is None


@pytest.mark.slow
def test_a_star_allows_every_page(tiny_as):
    with serving("-m", tiny_as("f16"), "--allow-origin", "*") as server:
        assert as_page(server, "https://any.example") == 200


def start_upload(server):
    """The server's 100 Continue shows that it has a place."""
    link = socket.create_connection(("127.0.0.1", server.port), 120)
    head = "Host: a\r\nAuthorization: Bearer secret\r\nExpect: 100-continue\r\nContent-Length: 30000000"
    link.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    return link, int(link.recv(4096).split()[1])


def test_a_request_needs_a_place_before_its_body_and_the_body_stays_out_of_memory(guarded):
    before = guarded.metric("process_resident_memory_bytes")
    links, statuses = zip(*(start_upload(guarded) for _ in range(3)), strict=True)
    assert statuses == (100, 100, 429)
    for link in links:
        link.sendall(b" " * 29_000_000)
    assert guarded.metric("process_resident_memory_bytes") - before < 20e6
    headers = {"Authorization": "Bearer secret", "Connection": "close"}
    assert guarded.refusal(CHAT, b" " * 20_000_000, headers)[0] == 429  # and no reset, though it is sent first
    for link in links:
        link.close()
    wait_until(lambda: guarded.call(COMPLETIONS, HELLO)[0] == 200)


def test_a_body_that_the_disk_refuses_gets_a_503(guarded):
    limits = resource.prlimit(guarded.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(guarded.process.pid, resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    status, message = guarded.refusal(CHAT, b" " * 3_000_000)
    resource.prlimit(guarded.process.pid, resource.RLIMIT_FSIZE, limits)
    assert status == 503 and "TMPDIR" in message and "ulimit -f" in message


def test_a_client_that_stops_reading_loses_its_slot(guarded):
    left = guarded.metric("requests_total", status="499")
    with contextlib.closing(guarded.open(COMPLETIONS, ENDLESS)) as stalled:
        response = stalled.getresponse()
        assert guarded.call(COMPLETIONS, HELLO)[0] == 200  # it waits for the only slot
        wait_until(lambda: guarded.metric("requests_total", status="499") > left)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()


def test_a_signal_ends_an_upload_with_a_503(tiny_as):
    with serving("-m", tiny_as("f16")) as server:
        link, _ = start_upload(server)
        with link:
            server.process.terminate()
            assert link.recv(4096).split()[1] == b"503"
            server.process.wait(30)


@pytest.mark.slow
def test_a_log_that_nobody_reads_does_not_stop_the_server(tiny_as):
    command = [*GGSMITH, "serve", "-m", str(tiny_as("f16")), "--port", "0", "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process, int(re.search(r":(\d+)/v1", process.stderr.readline())[1]), "none", None)
            assert all(server.call("/health")[0] == 200 for _ in range(2500))  # a pipe holds 1,500 such lines
            process.terminate()
            process.wait(30)
        finally:
            process.kill()
