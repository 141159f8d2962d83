"""A mock Hugging Face Hub on the loopback interface, with injectable failures."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants, hf_api

ROUTE = re.compile(
    r"/(?:api/models/)?(?P<repo>[^/]+/[^/?]+)(?:/(?P<action>\w+)/(?P<revision>[^/?]+))?/?(?P<filename>[^?]*)"
)


class HubServer(ThreadingHTTPServer):
    """Responds with 503 to every request whose path contains `failing_path`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits, self.requests, self.downloads, self.failing_path = {}, [], [], None

    def add_commit(self, repo, commit, files):
        """Add `files`, a dict from filename to bytes, as the new head of `main`."""
        self.commits[repo, commit] = self.commits[repo, "main"] = commit, files


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        route = ROUTE.match(unquote(self.path))
        if self.server.failing_path and self.server.failing_path in self.path:
            return self.send_reply(503)
        if not route or (key := (route["repo"], route["revision"] or "main")) not in self.server.commits:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.commits[key]
        if route["action"] == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
            return self.send_reply(200, json.dumps(tree).encode())
        if route["action"] != "resolve":
            return self.send_reply(200, json.dumps({"id": route["repo"], "sha": commit}).encode())
        if (content := files.get(route["filename"])) is None:
            return self.send_reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(route["filename"])
        return self.send_reply(
            200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        )

    do_HEAD = do_GET

    def send_reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(monkeypatch, cache_directory):
    """Point the Hub client at a new `HubServer` and an empty cache, with no delay between retries."""
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(sleep=lambda seconds: None))
        try:
            yield server
        finally:
            server.shutdown()
