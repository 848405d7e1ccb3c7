"""A mirror of the hub on loopback, for the real client. Like some others, it lists no trees."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

NAME = "org/model"
COMMIT = "c" * 40


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.refusal = None  # A status and the hub's code for it, to give to every request.
        self.downloaded = []

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, path = self.server, self.path.partition("?")[0]
        file = path.removeprefix(f"/{NAME}/resolve/").partition("/")[2]
        if mirror.refusal:
            status, code = mirror.refusal
            self.answer(status, b"", {"X-Error-Code": code})
        elif path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/main"):
            siblings = [{"rfilename": name} for name in mirror.files]
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif file in mirror.files:
            if self.command == "GET":
                mirror.downloaded.append(file)
            tag = hashlib.sha256(mirror.files[file]).hexdigest()
            self.answer(200, mirror.files[file], {"X-Repo-Commit": COMMIT, "ETag": tag})
        else:
            self.answer(404, b"")

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(monkeypatch, cache):
    with Mirror() as mirror:
        url = f"http://127.0.0.1:{mirror.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=mirror.serve_forever, args=(0.01,)).start()
        try:
            yield mirror
        finally:
            mirror.shutdown()
