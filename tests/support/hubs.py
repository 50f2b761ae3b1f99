"""A hub on loopback, with the two routes that huggingface_hub needs to list and download a model's files."""

import contextlib
import hashlib
import http.server
import json
import re
import threading


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.heads = {}, {}
        self.downloads = []  # the names of the files that were fetched whole
        self.failures = {}  # a pattern for "METHOD path": the statuses of its next answers

    def publish(self, repo, files):
        """A new commit on the main branch, from names and bytes."""
        commit = self.heads[repo] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = dict(files)


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        for pattern, statuses in hub.failures.items():
            if statuses and re.search(pattern, f"{self.command} {self.path}"):
                status = statuses.pop(0)
                return status and self._answer(status)  # None hangs up
        if (repo := self.path.removeprefix("/api/models/")) in hub.heads:
            names = [{"rfilename": name} for name in hub.commits[hub.heads[repo]]]
            return self._answer(200, json.dumps({"id": repo, "sha": hub.heads[repo], "siblings": names}).encode())
        if not (found := re.fullmatch(r"/(.+)/resolve/(\w+)/(.+)", self.path)):
            return self._answer(404, X_Error_Code="RepoNotFound")
        commit = hub.heads[found[1]] if found[2] == "main" else found[2]
        if (content := hub.commits[commit].get(found[3])) is None:
            return self._answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._answer(206, content[int(part[1]) : int(part[2]) + 1])
        hub.downloads += [found[3]] * (self.command == "GET")
        return self._answer(200, content, X_Repo_Commit=commit, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
