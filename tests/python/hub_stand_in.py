"""The part of the hub that takes uploads, on loopback, for the real client."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

USER, TOKEN = "someone", "a token that may write"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}
        self.has_lfs = True
        self.refuses_commits = False


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = self.path.partition("?")[0]
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path.endswith("/commit/main"):
            return self.commit([json.loads(line) for line in body.splitlines()])
        asked = json.loads(body)
        if path == "/api/repos/create":
            self.create(asked)
        elif path.endswith("/preupload/main"):
            self.answer({"files": [self.how_to_send(file["path"]) for file in asked["files"]]})
        elif path.endswith("/info/lfs/objects/batch"):
            where = {x["oid"]: {"href": f"{self.server.url}/{x['oid']}"} for x in asked["objects"]}
            objects = [x | {"actions": {"upload": where[x["oid"]]}} for x in asked["objects"]]
            self.answer({"transfer": "basic", "objects": objects})
        else:
            self.answer({}, 200 if path == "/api/validate-yaml" else 404)

    def do_PUT(self):
        blob = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.blobs[hashlib.sha256(blob).hexdigest()] = blob
        self.answer({})

    def do_GET(self):
        if "/tree/main" in self.path:
            about = {"type": "file", "size": 1, "oid": "0" * 40}
            return self.answer([about | {"path": name} for name in self.server.files])
        self.answer({"error": "Not here"}, 404)

    def create(self, asked):
        hub, name = self.server, f"{asked.get('organization') or USER}/{asked['name']}"
        status = 409 if name in hub.private else 200
        hub.private.setdefault(name, asked.get("visibility") == "private" or asked.get("private"))
        self.answer({"url": f"{hub.url}/{name}"}, status)

    def how_to_send(self, path):
        is_large = self.server.has_lfs and path.endswith(".safetensors")
        return {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}

    def commit(self, lines):
        hub = self.server
        if hub.refuses_commits:
            return self.answer({"error": "Storage limit reached"}, 400)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                hub.files[value["path"]] = hub.blobs[value["oid"]]
            elif kind == "deletedFile":
                del hub.files[value["path"]]
        repo = self.path.removeprefix("/api/models/").partition("/commit/")[0]
        self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{'c' * 40}", "commitOid": "c" * 40})

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(monkeypatch, has_lfs=True):
    """Without LFS, the client takes its usual way, which is made for Xet, and sends files whole."""
    with Hub() as hub:
        hub.has_lfs = has_lfs
        settings = {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": has_lfs}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
