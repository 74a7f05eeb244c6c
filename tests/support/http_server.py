"""An HTTP server on loopback that records POST requests."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers, body))
        response = (
            self.server.responses.pop(0) if self.server.responses else self.server.default_response
        )
        if callable(response):
            response = response(json.loads(body))
        if response == "slow":
            self.rfile.read(1)  # until the client times out and disconnects
        elif response == "malformed":
            self.wfile.write(self.path.encode() + b"\r\n\r\n")
        elif response != "disconnect":
            self.send_response_only(response)
            self.send_header("Location", "/elsewhere")
            for name, value in getattr(self.server, "headers", {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(getattr(self.server, "body", b""))

    def log_message(self, *_):
        pass


@contextmanager
def run_recording_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.posts, server.responses, server.default_response = [], [], 204
        server.url = f"http://127.0.0.1:{server.server_port}/s3cret?key=s3cret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
