"""A judge on loopback that speaks OpenAI's API, and counts the calls that it has at once."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Judge(ThreadingHTTPServer):
    """It holds its first calls until it has `crowd` at once, so no count depends on timing."""

    request_queue_size = 1024

    def __init__(self, crowd):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.crowd, self.open, self.most, self.calls = crowd, 0, 0, 0
        self.lock, self.crowded = threading.Lock(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        judge = self.server
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with judge.lock:
            judge.open, judge.calls = judge.open + 1, judge.calls + 1
            judge.most = max(judge.most, judge.open)
            if judge.open == judge.crowd:  # Then a little longer, for any that should not come.
                threading.Timer(0.3, judge.crowded.set).start()
        judge.crowded.wait(30)
        judge.crowded.set()
        with judge.lock:
            judge.open -= 1
        verdict = str(len(asked["messages"][-1]["content"]) % 10)
        choice = {"index": 0, "message": {"role": "assistant", "content": verdict}}
        body = json.dumps({"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(monkeypatch, crowd=1):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Judge(crowd) as judge:
        threading.Thread(target=judge.serve_forever, args=(0.01,)).start()
        try:
            yield judge
        finally:
            judge.shutdown()
