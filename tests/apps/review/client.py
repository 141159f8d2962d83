"""A test client for the review API, backed by a real server."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx

from fusekit.apps.review.app import create_app
from fusekit.apps.serve.listener import create_server, get_listener_url, open_listener


class ReviewClient:
    def __init__(self, client):
        self.client, self.url = client, str(client.base_url)

    def post(self, path, status=200, **fields):
        response = self.client.post(f"/api/{path}", json={"limit": 999} | fields)
        assert response.status_code == status, response.text
        return response.json()

    def wait_until_idle(self, **fields):
        """Return the state after all background work has ended."""
        deadline = time.monotonic() + 600
        while (state := self.post("state", limit=1))["behind"] or "step" in state["finishing"]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert state["failure"] is None
        return self.post("state", **fields)

    def label_documents(self, documents, label, status=200, **fields):
        seen = {document["id"]: document["decision"] for document in documents}
        return self.post("place", status, seen=seen, to=label, **fields)

    def list_documents(self, **fields):
        return [
            document for group in self.post("state", **fields)["groups"] for document in group["documents"]
        ]


def create_http_client(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)


@contextmanager
def serve_session(session, token=None):
    """Serve `session` on a free loopback port, and yield its client."""
    with (
        open_listener("127.0.0.1", 0, token) as listener,
        create_http_client(get_listener_url(listener)) as client,
    ):
        server = create_server(create_app(session, token=token))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield ReviewClient(client)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def start_review_process(*arguments, port=0):
    """Run `fusekit review` in a subprocess, yield its client, and kill the process on exit."""
    command = [sys.executable, "-m", "fusekit", "review", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            with create_http_client(url) as client:
                yield ReviewClient(client)
        finally:
            process.kill()
